"""A sharded model's gradients: as the plain tensors that the engine sums, and clipped whatever their meshes."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer

from lightning_ft.codec.shards import is_sharded, local_of, with_local
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.sharding import fsdp


class _Part:
    """Passes for a parameter that is this worker's part of a sharded one, and whose `grad` is that part of its own."""

    def __init__(self, whole: Tensor) -> None:
        self.whole = whole
        self._like = torch.empty(local_of(whole).shape, dtype=whole.dtype, device="meta")

    @property
    def grad(self) -> Tensor | None:
        return local_of(self.whole.grad)

    @grad.setter
    def grad(self, local: Tensor | None) -> None:
        self.whole.grad = None if local is None else with_local(self.whole, local)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._like, name)


class Parts:
    """Keeps each parameter's part, by whose identity the engine knows its buckets."""

    def __init__(self) -> None:
        self._parts: dict[str, _Part] = {}

    def of(self, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self._part(name, each) if is_sharded(each) else each for name, each in parameters.items()}

    def _part(self, name: str, whole: Tensor) -> Tensor:
        part = self._parts.get(name)
        if part is None or part.whole is not whole or part.dtype != whole.dtype:
            part = self._parts[name] = _Part(whole)
        return cast(Tensor, part)


def settle(trainer: Trainer) -> None:
    """After a step's last backward pass. A gradient that is still a sum over siblings gets its parameter's layout."""
    fsdp.reshard(trainer)
    for parameter in cast(list[Any], trainer.lightning_module.parameters()):
        if is_sharded(parameter.grad) and parameter.grad.placements != parameter.placements:
            parameter.grad = with_local(
                parameter, local_of(parameter.grad.redistribute(placements=parameter.placements))
            )


def clip_over_meshes(trainer: Trainer) -> None:
    """Torch's own functions refuse gradients of different meshes, or sharded ones beside plain ones."""
    by_norm = functools.partial(_clip_by_norm, trainer.lightning_module)
    Patch.CLIPPING.replace(by_norm, on=trainer.precision_plugin, name="clip_grad_by_norm")
    Patch.CLIPPING.replace(_clip_by_value, on=trainer.precision_plugin, name="clip_grad_by_value")


def _gradients_of(optimizer: Optimizer) -> list[Any]:
    return [p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None]


@torch.no_grad()
def _clip_by_value(optimizer: Optimizer, clip_val: float) -> None:
    for gradient in _gradients_of(optimizer):
        local_of(gradient).clamp_(-clip_val, clip_val)


@torch.no_grad()
def _clip_by_norm(module: Module, optimizer: Optimizer, clip_val: float) -> None:
    parts_by_groups: dict[tuple[Any, ...], list[Tensor]] = defaultdict(list)
    # In the module's order, as an optimizer's may differ between processes.
    places = {
        id(parameter.grad): place for place, parameter in enumerate(module.parameters()) if parameter.grad is not None
    }
    for gradient in sorted(_gradients_of(optimizer), key=lambda each: places.get(id(each), len(places))):
        placements = enumerate(gradient.placements if is_sharded(gradient) else ())
        groups = (gradient.device_mesh.get_group(dim) for dim, placement in placements if not placement.is_replicate())
        parts_by_groups[tuple(groups)].append(local_of(gradient))
    squares = []
    for over, parts in parts_by_groups.items():
        dtype = torch.promote_types(parts[0].real.dtype, torch.float32)
        squares.append(torch.stack([norm.to(dtype) for norm in torch._foreach_norm(parts)]).square().sum())
        for group in over:
            torch.distributed.all_reduce(squares[-1], group=group)
    if squares:
        factor = (clip_val / (torch.stack(squares).sum().sqrt() + 1e-6)).clamp(max=1)
        torch._foreach_mul_([part for parts in parts_by_groups.values() for part in parts], factor)
