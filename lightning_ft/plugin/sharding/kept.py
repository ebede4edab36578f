"""What the caller has of a sharded model after a call: a checkpoint on the disk, for as long as the module needs it.

The workers end with the call, and no one process may hold what they did. The caller's module stays as it was before
`configure_model`, and only the weights that it has in its own memory anyway are given their trained values.
"""

import copy
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn

from lightning_ft.codec.shards import is_packed, is_sharded, local_of, map_tensors, shard_like
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.sharding import holds, marks, saving, state
from lightning_ft.plugin.sharding.sizes import shards_its_model
from lightning_ft.transport.digests import digest

NOTE = "_lightning_ft_kept"
FOLDER = "ft_state"
"""In `default_root_dir`."""

_AS_IT_IS = "lightning_ft.the weight of this name"
_MOST_NAMED = 5


class Note(TypedDict):
    """On the caller's module."""

    path: str
    fitted: str | None
    """The last fit's folder, for its optimizers. It is an earlier one once an evaluation has loaded a checkpoint."""
    digests: dict[str, str]
    """Of the weights that the module has itself, as the call has left them."""


class Receipt(NamedTuple):
    """From a worker to its supervisor."""

    holder: str
    weights: list[str]
    """The names of the parameters and the persistent buffers."""


def dump(trainer: Trainer) -> Checkpoint:
    """In a worker, at the end of a call. It has every weight, whatever a hook or `state_dict` would leave out."""
    module = trainer.lightning_module
    weights = {name: weight.detach() for name, weight in state.weights_by_name(module).items()}
    parameters = {state.plain_name(name): each for name, each in module.named_parameters(remove_duplicate=False)}
    own = module.state_dict()
    exported = copy.copy(own)  # with the versions of the layers
    exported.clear()
    for name, value in zip(map(state.plain_name, own), own.values(), strict=True):
        exported[name] = _AS_IT_IS if _is_alias(value, weights.get(name)) else value
    checkpoint = {
        "state_dict": {name: weights[name] for name in parameters},
        "buffers": {name: weight for name, weight in weights.items() if name not in parameters},
        "exported": exported,
        "trainable": [name for name, parameter in parameters.items() if parameter.requires_grad],
        "callbacks": _sharded_states_of_callbacks(trainer),
        "optimizer_states": [trainer.strategy.optimizer_state(each) for each in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }
    return state.pack(trainer, checkpoint)


def exported_by(dumped: Checkpoint) -> dict[str, Any]:
    """What the module's `state_dict` has returned."""
    exported, weights = copy.copy(dumped["exported"]), dumped["buffers"] | dumped["state_dict"]
    exported.update({name: weights[name] for name, v in exported.items() if isinstance(v, str) and v == _AS_IT_IS})
    return exported


def receipt(module: nn.Module, path: Path) -> Receipt:
    layers = module.named_modules(remove_duplicate=False)
    passing = {f"{name}.{key}".lstrip(".") for name, layer in layers for key in layer._non_persistent_buffers_set}
    return Receipt(holds.hold(path), sorted(state.weights_by_name(module).keys() - map(state.plain_name, passing)))


def take(trainer: Trainer, receipt: Receipt, *, is_caller: bool, is_repeated: bool) -> None:
    """Without `is_caller`, this is a worker that passes an earlier call of the script. `is_repeated`: some may."""
    module = trainer.lightning_module
    held, lacking, path = marks.held_by(module), [], os.path.dirname(receipt.holder)
    if is_caller:
        path = holds.adopt(receipt.holder, until_exit=is_repeated and bool(held))
    if held:
        reader = saving.open_own(path)
        checkpoint = reader.checkpoint()
        saved = checkpoint["buffers"] | checkpoint["state_dict"]
        for name, weight in held.items():
            value = saved.get(name)
            value = reader.read_whole(value["key"]) if is_packed(value) else value
            if isinstance(value, Tensor) and value.shape == weight.shape:
                weight.data = value
            else:
                lacking.append(name)
    fitted = path if trainer.state.fn == TrainerFn.FITTING else vars(module).get(NOTE, {}).get("fitted")
    vars(module)[NOTE] = Note(path=path, fitted=fitted, digests={name: digest([each]) for name, each in held.items()})
    marks.put(module, str(path), (name for name in receipt.weights if name not in held))
    if lacking and is_caller:
        warnings.warn(
            f"After configure_model the workers had no {', '.join(lacking[:_MOST_NAMED])}, so in this process those "
            "are as before the call. trainer.save_checkpoint writes the trained model.",
            stacklevel=1,
        )


def check_within_reach(trainer: Trainer, ckpt_path: object) -> None:
    """Before a call of either strategy, which would otherwise take fresh weights for trained ones."""
    module = trainer.lightning_module
    if ckpt_path and ckpt_path not in ("last", "hpc") and module.strict_loading:  # Those two may name no file.
        return
    note: Note | None = vars(module).get(NOTE) if shards_its_model(trainer) else None
    if strays := marks.Changes(module, note["path"] if note else None).strays:
        raise ConfigurationError(
            f"{strays[0]} was trained under FaultTolerantModelParallelStrategy, and this process does not have its "
            "values. Only that strategy finds them again, in the same LightningModule and under the same name. Write "
            "them with the first trainer's save_checkpoint, and load that into a module that is built anew, as with "
            "ckpt_path."
        )


class Restoration:
    """Gives a founder the last call's weights, but for the caller's own changes. Make it before any hook runs."""

    def __init__(self, trainer: Trainer) -> None:
        module = trainer.lightning_module
        self._trainer = trainer
        self._note: Note | None = vars(module).get(NOTE)
        self._edited = {name: weight.detach().clone() for name, weight in edited_in(module).items()}
        self._changes = marks.Changes(module, self._note["path"] if self._note else None)

    def apply(self) -> None:
        """Once the weights have their memory."""
        if self._note is None:
            return
        module, edited, is_new = self._trainer.lightning_module, self._edited, self._changes.is_new
        dumped = state.read(self._trainer, existing(self._note["path"]), saving.TRUSTING, ("state_dict", "exported"))
        weights = {name: each for name, each in (dumped["buffers"] | dumped["state_dict"]).items() if not is_new(name)}
        # Extra state, and layers that resize themselves, need `load_state_dict`.
        exported = exported_by(dumped)
        for name in [name for name, value in exported.items() if is_new(name) or name in edited or is_sharded(value)]:
            del exported[name]
        module.load_state_dict(state.fit_weights(module, exported), strict=False)
        own = state.weights_by_name(module)
        with torch.no_grad():
            for name, value in (weights | edited).items():
                if name in own and own[name].shape == value.shape:
                    own[name].copy_(shard_like(own[name], value))
                elif isinstance(own.get(name), nn.Parameter):
                    raise ConfigurationError(
                        f"{name} had the shape {tuple(value.shape)} before this call, and its hooks have made it "
                        f"{tuple(own[name].shape)}. Give the new layer another name, or build the module anew."
                    )


def edited_in(module: nn.Module) -> dict[str, Tensor]:
    note: Note | None = vars(module).get(NOTE)
    if note is None:
        return {}
    return {n: own for n, own in marks.held_by(module).items() if note["digests"].get(n) != digest([own.cpu()])}


def existing(path: str) -> str:
    if not os.path.isdir(path):
        raise ConfigurationError(
            f"This module's trained weights were kept in {path}, which is gone: it lasts only until the program that "
            "trained the module ends, drops it or trains it again. Build the module anew, and pass a checkpoint as "
            "ckpt_path."
        )
    return path


def _is_alias(value: object, weight: Tensor | None) -> bool:
    if not isinstance(value, Tensor) or weight is None or type(value) is not type(weight):
        return False
    ours, theirs = local_of(value), local_of(weight)
    is_plain = type(ours) is Tensor and ours.layout == theirs.layout == torch.strided and ours.dtype == theirs.dtype
    return is_plain and (ours.data_ptr(), ours.shape, ours.stride()) == (
        theirs.data_ptr(),
        theirs.shape,
        theirs.stride(),
    )


def _sharded_states_of_callbacks(trainer: Trainer) -> dict[str, Any]:
    """Those cannot be handed back."""
    states = {}
    for callback in callbacks_of(trainer):
        with suppress(Exception):  # The handback reports it.
            own = callback.state_dict()
            if map_tensors(own, lambda _, value: None if is_sharded(value) else value) is not own:
                states[callback.state_key] = own
    return states
