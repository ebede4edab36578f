"""Makes each thing that ModelCheckpoint does on rank zero an action that the next leader does if this one is lost."""

import functools
import os
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import _is_local_file_protocol
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from typing_extensions import override

from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.failover.background import BackgroundCheckpoints, layers_of
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.state.pickle_needs import outline_of
from lightning_ft.snapshots.drafts import open_draft, remove_if_abandoned, stem_of
from lightning_ft.snapshots.format import save
from lightning_ft.snapshots.manifest import META

_DRAFT_STEM = "checkpoint"


class WholeFileIO(TorchCheckpointIO):
    """Lightning moves the file from the temporary folder, which between file systems is a copy that a kill can tear."""

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is not None or "://" in str(path) or not _is_local_file_protocol(path):
            return super().save_checkpoint(checkpoint, path, storage_options)
        target = Path(path).expanduser()
        for other in target.parent.glob(f".{_DRAFT_STEM}.*"):
            if stem_of(other.name) == _DRAFT_STEM:
                remove_if_abandoned(other)
        with open_draft(target.parent, _DRAFT_STEM) as draft:
            save(checkpoint, draft.file)  # Unlike `torch.save`, it raises a full disk's own error.
            draft.publish(target.name)


def write_whole_files(strategy: Any) -> None:
    """Unless the program has a way of its own to write them."""
    *wrappers, base = strategy, *layers_of(strategy.checkpoint_io)
    if type(base) is TorchCheckpointIO:
        wrappers[-1]._checkpoint_io = WholeFileIO()


class CheckpointFailover:
    """Turns one ModelCheckpoint's looks, links and removals into rounds."""

    def __init__(
        self,
        callback: ModelCheckpoint,
        collectives: Collectives,
        background: BackgroundCheckpoints | None,
        launched_at: float,
    ) -> None:
        self._background = background
        self._callback = callback
        self._collectives = collectives
        self._launched_at, self._started_at = launched_at, time.time()

    def install(self) -> None:
        callback = self._callback
        for patch, replacement in ((Patch.FILE_EXISTS, self._file_exists), (Patch.LINK, self._link)):
            if getattr(type(callback), patch.names[0]) is getattr(ModelCheckpoint, patch.names[0]):
                patch.replace(replacement, on=callback)
        should_remove = functools.partial(self._should_remove, callback._should_remove_checkpoint)
        Patch.SHOULD_REMOVE.replace(should_remove, on=callback)

    def _file_exists(self, filepath: Any, trainer: Trainer) -> bool:
        """Lightning looks before the round, so the loss of the leader would read as "no", and a file be overwritten."""

        def look() -> tuple[bool, bool]:
            """Whether a write or removal is still to come, which counts for more than the disk; and the answer."""
            if self._background and (will_exist := self._background.will_exist(filepath)) is not None:
                return True, will_exist
            exists = trainer.is_global_zero and self._callback._fs.exists(filepath)
            return False, exists and not self._redoes(filepath, trainer)

        return max(self._collectives.gather("looking for a checkpoint", look).values())[1]

    def _redoes(self, filepath: Any, trainer: Trainer) -> bool:
        """Whether replicas that were all lost wrote the file, at a step that is being trained again."""
        if not self._collectives.member.view.generation or filepath in self._callback.best_k_models:
            return False
        with suppress(Exception):  # A remote file, or another format: it keeps its name.
            if self._launched_at <= os.path.getmtime(filepath) < self._started_at:
                file = os.path.join(filepath, META) if os.path.isdir(filepath) else str(filepath)
                return bool(outline_of(file)["global_step"] >= trainer.global_step)
        return False

    def _should_remove(self, stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Lightning spares the file that the run was resumed from, which a joiner does not know."""
        return all(self._collectives.gather("choosing a checkpoint to remove", lambda: stock(*args, **kwargs)).values())

    def _link(self, trainer: Trainer, filepath: str, linkpath: str) -> None:
        link = functools.partial(_replace_link, filepath, linkpath)
        if self._background:
            self._background.link(linkpath, link)
        else:
            self._collectives.leader_does("linking a checkpoint", link)


def _replace_link(filepath: str, linkpath: str) -> None:
    if os.path.abspath(filepath) == os.path.abspath(linkpath):
        return
    if not os.path.exists(filepath):
        return  # The leader that wrote it had another disk. The link that is here, if any, still works.
    link = Path(linkpath)
    draft = link.with_name(f".{link.name}.draft")
    draft.unlink(missing_ok=True)
    try:
        draft.symlink_to(os.path.relpath(filepath, link.parent))
    except OSError:  # The file system has no links.
        shutil.copy(filepath, draft)
    if link.is_dir() and not link.is_symlink():
        shutil.rmtree(link)
    draft.replace(link)
