"""What the caller has of a sharded model after a call: a checkpoint on the disk, for as long as the program runs.

The workers end with the call, and no one process may hold what they did. The caller's module stays as it was before
`configure_model`, and only the weights that it has in its own memory anyway are given their trained values.
"""

import atexit
import os
import shutil
import socket
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypedDict

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_ft.codec.shards import MARK, is_packed, map_tensors, shard_like
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.sharding import saving, state
from lightning_ft.snapshots.parts_reader import LAYOUT
from lightning_ft.transport.digests import digest

NOTE = "_lightning_ft_kept"
FOLDER = "ft_state"
"""In `default_root_dir`."""

_MOST_NAMED = 5


class Note(TypedDict):
    """On the caller's module."""

    path: str
    digests: dict[str, str]
    """Of the weights that the module has itself, as the call has left them."""


def dump(trainer: Trainer) -> Checkpoint:
    """In a worker, at the end of a call. No hook runs, since one may leave weights out."""
    module = trainer.lightning_module
    checkpoint = {
        "state_dict": module.state_dict(),
        "buffers": {state.plain_name(name): buffer.detach() for name, buffer in module.named_buffers()},
        "optimizer_states": [trainer.strategy.optimizer_state(each) for each in trainer.optimizers],
        "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
    }
    return state.pack(trainer, checkpoint)


def hold(path: Path) -> tuple[str, str]:
    """In a worker, for its supervisor. No machine ends the call before all have their results, and so their holds."""
    holder = path / f"held-by-{socket.gethostname()}-{os.getppid()}"
    with suppress(OSError):
        holder.touch()
    return str(path), str(holder)


def take(module: LightningModule, path: str, holder: str, *, is_caller: bool) -> None:
    """Without `is_caller`, this is a worker that passes an earlier call of the script."""
    if is_caller:
        atexit.register(_let_go, Path(holder), os.getpid())
    held, lacking = _held_by(module), []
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
    vars(module)[NOTE] = Note(path=path, digests={name: digest([weight]) for name, weight in held.items()})
    if lacking and is_caller:
        warnings.warn(
            f"After configure_model the workers had no {', '.join(lacking[:_MOST_NAMED])}, so in this process those "
            "are as before the call. trainer.save_checkpoint writes the trained model.",
            stacklevel=1,
        )


@contextmanager
def restoring(trainer: Trainer) -> Iterator[None]:
    """Around a founder's `configure_model`. The weights are then the last call's, but for the caller's own edits."""
    module = trainer.lightning_module
    note: Note | None = vars(module).get(NOTE)
    edited = {name: weight.detach().clone() for name, weight in _edited_in(module).items()}
    yield
    if note is None:
        return
    checkpoint = state.read(trainer, _path_of(note), saving.TRUSTING, parts=("state_dict",))
    own = state.weights_by_name(module)
    weights = {name: edited.get(name, value) for name, value in checkpoint["state_dict"].items()}
    module.load_state_dict(state.fit_weights(module, weights), strict=False)
    with torch.no_grad():
        for name, value in (checkpoint["buffers"] | edited).items():
            if name in own and own[name].shape == value.shape:
                own[name].copy_(shard_like(own[name], value))


def references(module: LightningModule) -> dict[str, Any]:
    """What stands for the weights in the caller's checkpoint, so that `on_save_checkpoint` can leave some out."""
    return saving.open_own(_path_of(_note_for_saving(module))).checkpoint()["state_dict"]


def save(module: LightningModule, checkpoint: Checkpoint, path: Path, as_one_file: saving.SaveFile | None) -> None:
    """The caller's checkpoint, with the workers' tensors. It holds one worker's at a time."""
    reader = saving.open_own(_path_of(_note_for_saving(module)))

    def fill(_: object, value: Any) -> Any:
        if not is_packed(value) or "key" not in value:
            return value
        part, like = value[MARK], value["like"]
        return {MARK: part, "like": like, "local": reader.read(value["key"], part["offsets"], part["sizes"])}

    def of_worker(index: int) -> Checkpoint:
        kept = reader.checkpoint(index)
        by_key = {value["key"]: value for value in kept["state_dict"].values() if is_packed(value)}
        weights = {
            name: by_key[value["key"]] if is_packed(value) else kept["state_dict"].get(name, value) if index else value
            for name, value in checkpoint["state_dict"].items()
        }
        trained = {key: kept[key] for key in ("optimizer_states", "lr_schedulers") if key in checkpoint}
        return map_tensors(checkpoint | trained | {"state_dict": weights, LAYOUT: kept[LAYOUT]}, fill)

    saving.save_alone(map(of_worker, range(reader.workers)), reader.workers, path, as_one_file)


def _held_by(module: nn.Module) -> dict[str, Tensor]:
    weights = state.weights_by_name(module).items()
    return {name: weight for name, weight in weights if not (nn.parameter.is_lazy(weight) or weight.is_meta)}


def _edited_in(module: nn.Module) -> dict[str, Tensor]:
    note: Note | None = vars(module).get(NOTE)
    if note is None:
        return {}
    return {name: own for name, own in _held_by(module).items() if note["digests"].get(name) != digest([own.cpu()])}


def _note_for_saving(module: nn.Module) -> Note:
    if NOTE not in vars(module):
        raise ConfigurationError(
            "There is nothing to save yet: a sharded model exists only in the workers, and no call has trained or "
            "loaded it. Call fit first."
        )
    if edited := _edited_in(module):
        raise ConfigurationError(
            f"{min(edited)} was changed after the last call, and save_checkpoint writes what the workers had. Save "
            "before the change, or use torch.save on the module's state_dict."
        )
    return vars(module)[NOTE]


def _path_of(note: Note) -> str:
    if not os.path.isdir(note["path"]):
        raise ConfigurationError(
            f"This module's trained weights were kept in {note['path']}, which is gone: it lasts only as long as the "
            "program that trained it. Build the module anew, and pass a checkpoint as ckpt_path."
        )
    return note["path"]


def _let_go(holder: Path, pid: int) -> None:
    if os.getpid() != pid:
        return
    with suppress(OSError):
        holder.unlink(missing_ok=True)
        if not any(holder.parent.glob("held-by-*")):
            shutil.rmtree(holder.parent)
            holder.parent.parent.rmdir()
