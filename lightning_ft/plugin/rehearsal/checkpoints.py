"""Keeps a rehearsal out of the user's checkpoints and snapshots. They are still made, since their hooks may matter."""

import hashlib
import os
import tempfile
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import CheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.failover.checkpoints import WholeFileIO
from lightning_ft.plugin.rehearsal.loggers import users_path
from lightning_ft.rehearsal.stage import Stage
from lightning_ft.snapshots import SnapshotFolder


def find(trainer: Trainer, ckpt_path: Any) -> Any:
    """The file that `ckpt_path` means. Call it before `divert`, after which "last" and "hpc" would find nothing."""
    if ckpt_path == "last":
        for callback in callbacks_of(trainer):
            if isinstance(callback, ModelCheckpoint):
                folder = callback._ModelCheckpoint__resolve_ckpt_dir(trainer)  # type: ignore[attr-defined]
                callback.dirpath = users_path(str(folder))
                callback._fs = get_filesystem(callback.dirpath)
    if ckpt_path in ("last", "hpc") or (ckpt_path is None and trainer.state.fn == TrainerFn.FITTING):
        return trainer._checkpoint_connector._parse_ckpt_path(TrainerFn.FITTING, ckpt_path, True, True)
    return ckpt_path and users_path(str(ckpt_path))


def divert(trainer: Trainer, stage: Stage) -> None:
    for callback in callbacks_of(trainer):
        if isinstance(callback, Snapshot):
            callback.folder = SnapshotFolder(tempfile.mkdtemp(dir=stage.files))
        elif isinstance(callback, ModelCheckpoint):
            callback.dirpath = tempfile.mkdtemp(dir=stage.files)
    if not isinstance(trainer.strategy.checkpoint_io, _DivertedIO):
        trainer.strategy.checkpoint_io = _DivertedIO(trainer.strategy.checkpoint_io, stage)


def diverted_path(stage: Stage, path: Any) -> Path:
    """What a rehearsal writes or removes in place of `path`."""
    if (resolved := Path(os.path.realpath(path))).is_relative_to(stage.files):
        return resolved
    return stage.files / f"{hashlib.sha256(os.fsencode(resolved)).hexdigest()[:16]}.ckpt"


class _DivertedIO(WholeFileIO):
    """For a hook's own `save_checkpoint`, and for a resumed ModelCheckpoint that prunes what it saved before."""

    def __init__(self, users: CheckpointIO, stage: Stage) -> None:
        self._users = users
        self._stage = stage

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        self._ours(path).parent.mkdir(parents=True, exist_ok=True)
        super().save_checkpoint(checkpoint, self._ours(path))

    @override
    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self._ours(path).exists():
            return super().load_checkpoint(self._ours(path), *args, **kwargs)
        return self._users.load_checkpoint(path, *args, **kwargs)

    @override
    def remove_checkpoint(self, path: Any) -> None:
        self._ours(path).unlink(missing_ok=True)

    def _ours(self, path: Any) -> Path:
        return diverted_path(self._stage, path)
