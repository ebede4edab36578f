"""The large tensors of a replica's state by name, so that a joiner can have a destination ready for each."""

from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LearningRateMonitor, ProgressBar
from torch import Tensor, nn
from torch.optim import SGD, Adam, Optimizer

from lightning_ft.codec import is_plain_tensor
from lightning_ft.codec.shards import local_of
from lightning_ft.plugin.accessors import callbacks_of, is_stock
from lightning_ft.plugin.state.linear_loads import converts_its_state
from lightning_ft.transport import packing
from lightning_ft.transport.memory import is_dense

_HOOKS = ("on_train_epoch_start", "on_save_checkpoint", "on_load_checkpoint")
_LEAVE_WEIGHTS_ALONE = (ProgressBar, LearningRateMonitor, GradientAccumulationScheduler)


def donors_tensors(trainer: Trainer) -> dict[str, Tensor]:
    module, states = trainer.lightning_module, [optimizer.state for optimizer in trainer.optimizers]
    tensors: dict[str, Tensor] = {name: p for name, p in module.named_parameters() if _needs_a_place(local_of(p))}
    for name, parameter in list(tensors.items()):
        for number, state in enumerate(states):
            own = {key: local_of(value) for key, value in state.get(parameter, {}).items()}
            tensors |= {f"{name} {number} {key}": value for key, value in own.items() if _is_large(value)}
        tensors[name] = local_of(parameter)
    return tensors | {name: buffer for name, buffer in module.named_buffers() if _needs_a_place(buffer)}


def joiners_destinations(trainer: Trainer) -> dict[str, Tensor]:
    """Writes to all of them, since faulting pages in takes longer than receiving, and survivors would wait for it."""
    in_place = _nothing_writes_weights(trainer)
    if trainer.strategy.root_device.type == "cuda":
        return _sparing_the_gpu(trainer.lightning_module, in_place=in_place)
    moments = {
        (number, id(parameter)): _moments(optimizer, group)
        for number, optimizer in enumerate(trainer.optimizers)
        for group in optimizer.param_groups
        for parameter in group["params"]
    }
    destinations = {}
    for name, parameter in trainer.lightning_module.named_parameters():
        if not _is_large(weight := local_of(parameter).detach()):
            continue
        destinations[name] = weight.clone()
        if in_place and is_dense(weight):
            # A forked replica shares its weights' pages with its template until it writes to them.
            destinations[name] = weight.copy_(destinations[name])
        for number in range(len(trainer.optimizers) if parameter.requires_grad else 0):
            keys = moments.get((number, id(parameter)), ())
            destinations |= {f"{name} {number} {key}": torch.zeros_like(weight) for key in keys}
    return destinations


def _is_large(value: Any) -> bool:
    """Others arrive packed together."""
    return is_plain_tensor(value) and value.nbytes > packing.SMALL_BYTES


def _needs_a_place(weight: Tensor) -> bool:
    """Even a small one must not arrive on a GPU, only to be copied."""
    return is_plain_tensor(weight) and (weight.is_cuda or weight.nbytes > packing.SMALL_BYTES)


def _sparing_the_gpu(module: nn.Module, *, in_place: bool) -> dict[str, Tensor]:
    """What loading would only copy arrives on the host. An optimizer keeps the very tensors that it is sent."""
    weights = {name: local_of(p).detach() for name, p in module.named_parameters() if is_plain_tensor(local_of(p))}
    direct = {name: weight for name, weight in weights.items() if in_place and is_dense(weight)}
    copied = weights | {name: buffer for name, buffer in module.named_buffers() if is_plain_tensor(buffer)}
    return direct | {name: torch.zeros_like(own, device="cpu") for name, own in copied.items() if name not in direct}


def _moments(optimizer: Optimizer, group: dict[str, object]) -> tuple[str, ...]:
    """A guess at the state of a parameter's size. What it misses is allocated when it arrives."""
    if isinstance(optimizer, Adam):
        return "exp_avg", "exp_avg_sq"
    return ("momentum_buffer",) if isinstance(optimizer, SGD) and group["momentum"] else ()


def _nothing_writes_weights(trainer: Trainer) -> bool:
    """While a state is restored, that is. If it had arrived in the weights, such a write would change it unloaded."""
    module = trainer.lightning_module
    return not (
        _overrides(module, LightningModule, _HOOKS)
        or any(_overrides(c, Callback, _HOOKS) and not _is_harmless(c) for c in callbacks_of(trainer))
        or converts_its_state(module)
    )


def _is_harmless(callback: Callback) -> bool:
    return isinstance(callback, _LEAVE_WEIGHTS_ALONE) and is_stock(type(callback))


def _overrides(instance: object, base: type, names: tuple[str, ...]) -> bool:
    return any(getattr(getattr(instance, name), "__func__", None) is not getattr(base, name) for name in names)
