"""A folder of snapshots: which is the newest, how one is added, and which may then go.

No writer can know that it still leads, since it may be frozen between any two system calls. So each action is safe
however late it comes: a writer touches no name but its own, and deletes only what its own whole file supersedes.
"""

import errno
import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.snapshots import drafts
from lightning_ft.snapshots.format import FORMAT_VERSION, Entry, Label, checksum_of, file_name, is_newer_format, save

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")  # one slash, because `Path` collapses the two
_MAX_LISTINGS = 100
_MAX_DRAFTS = 3


class SnapshotFolder:
    """The snapshots in one local or mounted folder. Files with other names are never read or touched."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = _resolve(path)
        self._known_whole: set[Path] = set()  # spares pruning from reading the kept files again at each write

    def latest(self, run: str | None = None, min_generation: int = 0) -> Entry | None:
        """Returns the newest whole snapshot, by step and then generation; of any run, unless `run` names one."""
        return self._newest(lambda entry: run in (None, entry.run) and entry.generation >= min_generation)

    def latest_of_another_run(self, run: str | None) -> Entry | None:
        return self._newest(lambda entry: entry.run != run)

    def highest_generation(self) -> int:
        """Damaged and unfinished files count too, as their writers may still be alive. 0 for an empty folder."""
        return max((label.generation for label in self._labels_in_use()), default=0)

    def probe(self) -> None:
        """Creates the folder and really writes to it: permission bits say nothing of root, quotas or mounts."""
        self._remove_abandoned_drafts()
        try:
            with drafts.open_draft(self.path, "probe") as draft:
                draft.file.write(bytes(4096))
                draft.sync()
        except OSError as error:
            raise SnapshotError(
                f"Cannot write to the snapshot folder {self.path}: {error}. Make it writable, or choose another folder."
            ) from error

    def write(
        self, checkpoint: dict[str, Any], *, run: str, generation: int, step: int, keep: int | None, revision: int = 0
    ) -> Path:
        """Adds a snapshot, then prunes the run's older ones so that `keep` steps remain, counting this one.

        At one step and generation, a higher `revision` supersedes a lower one whenever either is written. Among equal
        revisions, the write that began last wins. With `keep=None` nothing is deleted, not even an abandoned draft.
        """
        label = self._unused_label(Label(step, generation, revision, 0, run))
        if keep is not None:
            self._remove_abandoned_drafts()  # first, since they may hold the space that we need
        try:
            path = self._publish(checkpoint, label)
        except Exception as error:
            raise SnapshotError(
                f"Cannot write the snapshot of step {step} to {self.path}: {type(error).__name__}: {error}. "
                "The earlier snapshots are untouched; remove the cause, and resume from the newest."
            ) from error
        self._known_whole.add(path)
        if keep is not None:
            self._prune(label, keep)
        return path

    def _newest(self, wanted: Callable[[Entry], bool]) -> Entry | None:
        for _ in range(_MAX_LISTINGS):
            files = self._files()
            _refuse_newer_formats(files)
            try:
                return next((entry for entry in _newest_first(files) if wanted(entry) and _is_whole(entry)), None)
            except FileNotFoundError:
                continue  # pruned since we listed it, so there is a newer one that we have not seen
        raise SnapshotError(f"The snapshots in {self.path} keep vanishing as they are read. Stop whatever writes them.")

    def _unused_label(self, first: Label) -> Label:
        if Label.parse(first.stem) != first:  # such a file would never be found again
            raise SnapshotError(
                f"Cannot name a snapshot {first.stem!r}: expected counts from 0 and an alphanumeric run."
            )
        same = (first.step, first.generation, first.revision)
        used = [old.attempt for old in self._labels_in_use() if (old.step, old.generation, old.revision) == same]
        return Label(*same, max(used, default=-1) + 1, first.run)

    def _publish(self, checkpoint: dict[str, Any], label: Label) -> Path:
        # A live writer's draft can be taken for abandoned: in the instant before it is locked, or where locks do not
        # reach across machines. That costs one more write.
        for _ in range(_MAX_DRAFTS):
            with drafts.open_draft(self.path, label.stem) as draft:
                try:
                    return draft.publish(file_name(label, save(checkpoint, draft.file)))
                except OSError as error:
                    if error.errno not in (errno.ENOENT, errno.ESTALE):
                        raise
        raise FileNotFoundError(f"something removed the unfinished file {_MAX_DRAFTS} times")

    def _prune(self, written: Label, keep: int) -> None:
        kept_steps = {written.step}
        try:
            for entry in _newest_first(self._files()):
                # A later generation may have fallen back to a lower step. Its files are not ours to judge.
                if entry.run != written.run or entry.label >= written or entry.generation > written.generation:
                    continue
                if entry.step in kept_steps or len(kept_steps) >= keep:
                    entry.path.unlink(missing_ok=True)
                    self._known_whole.discard(entry.path)
                elif self._is_worth_keeping(entry):
                    kept_steps.add(entry.step)
        except (OSError, SnapshotError) as error:  # the new snapshot is safe, so training need not stop
            warnings.warn(f"Cannot prune the old snapshots in {self.path}: {error}", stacklevel=1)

    def _is_worth_keeping(self, entry: Entry) -> bool:
        try:
            if entry.path not in self._known_whole and not _is_whole(entry):
                return False
        except FileNotFoundError:
            return False
        self._known_whole.add(entry.path)
        return True

    def _remove_abandoned_drafts(self) -> None:
        for path in self._files():
            if drafts.stem_of(path.name) is not None:
                drafts.remove_if_abandoned(path)

    def _labels_in_use(self) -> list[Label]:
        files = self._files()
        unfinished = (Label.parse(drafts.stem_of(path.name) or "") for path in files)
        return [entry.label for entry in _newest_first(files)] + [label for label in unfinished if label is not None]

    def _files(self) -> list[Path]:
        try:
            with os.scandir(self.path) as listing:
                return [Path(item.path) for item in listing if _is_file(item)]
        except FileNotFoundError:
            return []
        except OSError as error:
            raise SnapshotError(
                f"Cannot read the snapshot folder {self.path}: {error}. Make it readable, or choose another folder."
            ) from error


def _resolve(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text:
        raise ConfigurationError(f"dirpath={path!r}: expected the path of a folder.")
    if _URL.match(text):
        raise ConfigurationError(
            f"dirpath={text!r}: snapshots cannot be kept at a URL, because they rely on an atomic rename. "
            "Use a local folder or a mounted, shared file system."
        )
    return Path(os.path.realpath(os.path.expanduser(text)))


def _is_file(item: os.DirEntry[str]) -> bool:
    # A file that has just been pruned must stay in the listing, so that the reader notices and lists again.
    return os.path.isfile(item) if item.is_symlink() else not item.is_dir()


def _newest_first(files: list[Path]) -> list[Entry]:
    return sorted(filter(None, map(Entry.parse, files)), reverse=True)


def _refuse_newer_formats(files: list[Path]) -> None:
    for path in files:
        if is_newer_format(path.name):  # passing over it would quietly throw training away
            raise SnapshotError(
                f"{path} has a newer snapshot format than this version of lightning-ft reads ({FORMAT_VERSION}). "
                "Upgrade lightning-ft, or choose another folder."
            )


def _is_whole(entry: Entry) -> bool:
    """Warns if it is not. Raises `FileNotFoundError` if the file is gone."""
    try:
        if checksum_of(entry.path) == entry.checksum:
            return True
        reason = "its checksum does not match"
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):  # ESTALE is NFS's word for "deleted while open"
            raise FileNotFoundError(entry.path) from error
        if error.errno != errno.EIO:  # a wrong permission is no reason to fall back, or to start afresh
            raise SnapshotError(f"Cannot read the snapshot {entry.path}: {error}. Make it readable.") from error
        reason = str(error)
    warnings.warn(f"Passing over the torn or corrupt snapshot {entry.path}: {reason}.", stacklevel=1)
    return False
