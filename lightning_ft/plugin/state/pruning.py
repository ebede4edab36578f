"""Layers that `torch.nn.utils.prune` has rebuilt, as under `ModelPruning`. A joiner's and a resume's have not been."""

import copy
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelPruning
from torch import Tensor, nn
from torch.nn.utils import prune

from lightning_ft.plugin.accessors import callbacks_of

Pruned = dict[str, tuple[Tensor, Tensor, Tensor]]
"""By name: the weight, its mask, and their product as of the last forward pass, by which the next pruning goes."""


def export_pruned(model: nn.Module) -> Pruned:
    pruned = {}
    for prefix, layer in model.named_modules():
        for name in (key.removesuffix("_orig") for key in layer._parameters if key.endswith("_orig")):
            if f"{name}_mask" in layer._buffers:
                parts = (getattr(layer, name + suffix).detach() for suffix in ("_orig", "_mask", ""))
                pruned[f"{prefix}.{name}".lstrip(".")] = next(parts), next(parts), next(parts)
    return pruned


def prune_like(model: nn.Module, state: dict[str, Any], pruned: Pruned) -> dict[str, Any]:
    """Returns the state dict that the model then takes. `ModelPruning` saves the products alone, by default."""
    masked = [key.removesuffix("_orig") for key in state if key.endswith("_orig") and f"{key[:-5]}_mask" in state]
    for full_name in (*pruned, *masked):
        prefix, _, name = full_name.rpartition(".")
        if name in (layer := model.get_submodule(prefix))._parameters:
            prune.identity(layer, name)
    state = copy.copy(state)
    for full_name, (weight, mask, product) in pruned.items():
        prefix, _, name = full_name.rpartition(".")
        layer = model.get_submodule(prefix)
        setattr(layer, name, product.to(getattr(layer, name).device, copy=True))
        state.pop(full_name, None)
        state.update({f"{full_name}_orig": weight, f"{full_name}_mask": mask})
    return state


def export_tickets(trainer: Trainer) -> list[Tensor | None]:
    """The first weights, which `ModelPruning` goes back to. None for one that has become the weight's own memory."""
    return [None if first.data_ptr() == weight.data_ptr() else first.detach() for first, weight in _tickets(trainer)]


def restore_tickets(trainer: Trainer, tickets: list[Tensor | None]) -> None:
    for (first, weight), values in zip(_tickets(trainer), tickets, strict=False):
        first.data = weight.data if values is None else values.to(first.device, copy=True)


def _tickets(trainer: Trainer) -> Iterator[tuple[Tensor, Tensor]]:
    for callback in callbacks_of(trainer):
        if isinstance(callback, ModelPruning):
            for original in (callback._original_layers or {}).values():
                for index, name in original["names"]:
                    layer = callback._parameters_to_prune[index][0]
                    yield getattr(original["data"], name), getattr(layer, f"{name}_orig", getattr(layer, name))
