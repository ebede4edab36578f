"""A folder of snapshots: which is the newest, how one is added, and which may then go.

No writer can know that it still leads, since it may be frozen between any two system calls. So each action is safe
however late it comes: a writer touches no name but its own, and deletes only what its own whole file supersedes.
"""

import errno
import os
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from lightning_ft.deadlines import LONGEST_SLEEP_S
from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots import lease, manifest
from lightning_ft.snapshots.format import FORMAT_VERSION, MAX_DIGITS, MAX_RUN_LENGTH, Entry, Label, is_newer_format
from lightning_ft.snapshots.holders import Job
from lightning_ft.snapshots.stores import Location, Store, store_at

T = TypeVar("T")

_MAX_LISTINGS = 100


class Finding(NamedTuple):
    """What a survey learnt of one snapshot."""

    entry: Entry
    size: int
    damage: str | None
    """`None` if the file is whole, or was not read."""


class SnapshotFolder:
    """The snapshots in one folder, on a disk or in a bucket. Files with other names are never read or touched."""

    job: Job = ()
    """Whose lease `check_lease` asks for, if anyone's. It travels to the replicas with the callback."""
    _was_refused = False

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = store_at(path)
        self.path = self._store.path
        self._known_whole: set[str] = set()  # spares pruning from reading the kept files again at each write

    @property
    def store(self) -> Store:
        return self._store

    def names(self) -> list[str]:
        with self._reading():
            return self._store.names()

    def check_lease(self) -> None:
        """If this returns, no other job has written a snapshot since this one took the folder."""
        if not self.job:
            return
        # A lease that was merely deleted comes back with its next renewal, and a new leader's comes with its folder.
        deadline = time.monotonic() + (0 if self._was_refused else 2 * lease.RENEW_S)
        while not lease.is_held_by(self.job, names := self.names()):
            rivals = [rival for rival in lease.rivals_of(self.job, names) if rival.held in names]
            if rivals or time.monotonic() >= deadline:
                self._was_refused = True
                cause = f"another job has it: {rivals[0]}" if rivals else "another job may have written there since"
                raise SnapshotError(
                    f"This job has lost its lease on the snapshot folder {self.path}, and {cause}. It neither writes "
                    "there nor restarts from there. Give each job a folder of its own, and start this one again."
                )
            if not names:
                self.probe()
            time.sleep(LONGEST_SLEEP_S)
        self._was_refused = False

    def latest(self, run: str | None = None, min_generation: int = 0) -> Entry | None:
        """Returns the newest whole snapshot, by step and then generation; of any run, unless `run` names one."""
        return self._newest(lambda entry: run in (None, entry.run) and entry.generation >= min_generation)

    def latest_of_each_run(self, *, besides: str | None = None) -> list[Entry]:
        """Newest first."""
        found: list[Entry] = []
        while entry := self._newest(lambda entry: entry.run not in (besides, *(each.run for each in found))):
            found.append(entry)
        return found

    def survey(self, *, verify: bool) -> list[Finding]:
        """Every snapshot, newest first."""

        def examine(entries: list[Entry]) -> list[Finding]:
            for entry in entries:
                if entry not in seen:
                    damage = _damage_to(self._store, entry) if verify else None
                    seen[entry] = Finding(entry, _size_of(self._store, entry), damage)
            return [seen[entry] for entry in entries]

        seen: dict[Entry, Finding] = {}
        return self._read(examine)

    def highest_generation(self) -> int:
        """Damaged and unfinished files count too, as their writers may still be alive. 0 for an empty folder."""
        with self._reading():
            return max((label.generation for label in self._labels_in_use()), default=0)

    def probe(self) -> None:
        """Creates the folder and really writes to it."""
        try:
            self._store.remove_leftovers(lambda label: False)
            self._store.probe()
        except OSError as error:
            raise self.unwritable(error) from error

    def unwritable(self, error: OSError) -> SnapshotError:
        return SnapshotError(
            f"Cannot write to the snapshot folder {self.path}: {error}. Make it writable, or choose another folder."
        )

    def write(
        self, checkpoint: dict[str, Any], *, run: str, generation: int, step: int, keep: int | None, revision: int = 0
    ) -> Location:
        """Adds a snapshot, then prunes the run's older ones so that `keep` steps remain, counting this one.

        At one step and generation, a higher `revision` supersedes a lower one whenever either is written. Among equal
        revisions, the write that began last wins. With `keep=None` nothing is deleted, not even an abandoned draft.
        """
        with self._writing(step):
            self.check_lease()
            label = self._unused_label(Label(step, generation, revision, 0, run))
            if keep is not None:
                self._store.remove_leftovers(label.supersedes)  # first, since they may hold the space that we need
            name = self._store.publish(checkpoint, label)
        self._known_whole.add(name)
        if keep is not None:
            self._prune(label, keep)
        return self._store.path_of(name)

    def make_room(self, name: str, workers: int) -> None:
        """Before its parts are written, as failed snapshots may hold the space. One with all its parts has to stay:
        a slow leader may yet publish it, and prune the others.
        """
        entry = _entry_of(name)
        with self._writing(entry.step):
            self.check_lease()
            for folder in self._unpublished(entry.label):
                if len(self.written_parts(folder, workers)) < workers:
                    self._store.remove_folder(folder)

    def write_part(self, name: str, checkpoint: dict[str, Any], index: int, workers: int) -> None:
        """One worker's share of a snapshot in format 2, which is none until `publish_parts`."""
        from lightning_ft.snapshots import parts_writer  # here, so that listing and verifying need no torch

        with self._writing(_entry_of(name).step):
            parts_writer.write_part(self._store, name, checkpoint, index, workers)

    def publish_parts(self, name: str, workers: int, keep: int | None) -> Location:
        """Then it prunes, as `write` does."""
        from lightning_ft.snapshots import parts_writer

        entry = _entry_of(name)
        with self._writing(entry.step):
            self.check_lease()
            parts_writer.finish(self._store, name, workers)
            with self._store.filling("") as path:
                (path / entry.name).touch()
        self._known_whole.add(entry.name)
        if keep is not None:
            self._prune(entry.label, keep)
        return self._store.path_of(name)

    def written_parts(self, name: str, workers: int) -> set[int]:
        from lightning_ft.snapshots import parts_writer

        with self._reading():
            return parts_writer.written_parts(self._store, name, workers)

    @contextmanager
    def _writing(self, step: int) -> Iterator[None]:
        try:
            yield
        except SnapshotError:
            raise
        except Exception as error:
            raise SnapshotError(
                f"Cannot write the snapshot of step {step} to {self.path}: {type(error).__name__}: {error}. "
                "The earlier snapshots are untouched; remove the cause, and resume from the newest."
            ) from error

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise SnapshotError(
                f"Cannot read the snapshot folder {self.path}: {error}. Make it readable, or choose another folder."
            ) from error

    def _newest(self, wanted: Callable[[Entry], bool]) -> Entry | None:
        return self._read(lambda entries: next((e for e in entries if wanted(e) and _is_whole(self._store, e)), None))

    def _read(self, look: Callable[[list[Entry]], T]) -> T:
        with self._reading():
            for _ in range(_MAX_LISTINGS):
                names = self._store.names()
                self._refuse_newer_formats(names)
                try:
                    return look(self._newest_first(names))
                except FileNotFoundError:
                    continue  # pruned since we listed it, so there is a newer one that we have not seen
        raise SnapshotError(f"The snapshots in {self.path} keep vanishing as they are read. Stop whatever writes them.")

    def _unused_label(self, first: Label) -> Label:
        same = (first.step, first.generation, first.revision)
        used = [old.attempt for old in self._labels_in_use() if (old.step, old.generation, old.revision) == same]
        label = Label(*same, max(used, default=-1) + 1, first.run)
        if Label.parse(label.stem) != label:  # such a file would never be found again
            raise SnapshotError(
                f"Cannot name a snapshot {label.stem!r:.200}: expected counts from 0 with at most {MAX_DIGITS} digits, "
                f"and a run of at most {MAX_RUN_LENGTH} letters and digits."
            )
        return label

    def _prune(self, written: Label, keep: int) -> None:
        kept_steps = {written.step}
        try:
            self.check_lease()  # The write may have been long.
            for entry in self._newest_first(self._store.names()):
                if not written.supersedes(entry.label):
                    continue
                if entry.step in kept_steps or len(kept_steps) >= keep:
                    self._store.remove(entry.name)
                    self._known_whole.discard(entry.name)
                elif self._is_worth_keeping(entry):
                    kept_steps.add(entry.step)
            for folder in self._unpublished(written):
                self._store.remove_folder(folder)
        except (OSError, SnapshotError) as error:  # the new snapshot is safe, so training need not stop
            warnings.warn(f"Cannot prune the old snapshots in {self.path}: {error}", stacklevel=1)

    def _unpublished(self, newer: Label) -> list[str]:
        """Folders that have ceased to be snapshots, and those that never became any."""
        folders, names = self._folders(), set(self._store.names())
        return [name for name, entry in folders.items() if newer.supersedes(entry.label) and entry.name not in names]

    def _is_worth_keeping(self, entry: Entry) -> bool:
        try:
            if entry.name not in self._known_whole and not _is_whole(self._store, entry):
                return False
        except FileNotFoundError:
            return False
        self._known_whole.add(entry.name)
        return True

    def _folders(self) -> dict[str, Entry]:
        return {name: entry for name in self._store.folders() if (entry := Entry.of_folder(name))}

    def _labels_in_use(self) -> list[Label]:
        unfinished = self._store.unfinished()  # first, or one that is finished in between would be in neither list
        unfinished += [entry.label for entry in self._folders().values()]
        return unfinished + [entry.label for entry in self._newest_first(self._store.names())]

    def _newest_first(self, names: list[str]) -> list[Entry]:
        return sorted(filter(None, (Entry.parse(name, self._store.path_of(name)) for name in names)), reverse=True)

    def _refuse_newer_formats(self, names: list[str]) -> None:
        for name in filter(is_newer_format, names):  # passing over it would quietly throw training away
            raise SnapshotError(
                f"{self._store.path_of(name)} has a newer snapshot format than this version of lightning-ft reads "
                f"({FORMAT_VERSION}). Upgrade lightning-ft, or choose another folder."
            )


def _entry_of(folder: str) -> Entry:
    if (entry := Entry.of_folder(folder)) is None:  # It would never be found again.
        raise SnapshotError(f"Cannot name a snapshot {folder!r:.200}.")
    return entry


def _size_of(store: Store, entry: Entry) -> int:
    return store.size_of(entry.name) + (manifest.size_of(store, entry.folder) if entry.folder else 0)


def _is_whole(store: Store, entry: Entry) -> bool:
    """Warns if it is not."""
    if damage := _damage_to(store, entry):
        warnings.warn(f"Passing over the torn or corrupt snapshot {entry.path}: {damage}.", stacklevel=1)
    return damage is None


def _damage_to(store: Store, entry: Entry) -> str | None:
    """Raises `FileNotFoundError` if the file is gone."""
    try:
        if entry.folder:
            damage = manifest.damage_to(store, entry.folder)
            store.size_of(entry.name)  # Pruning removes this first.
            return damage
        return None if store.checksum_of(entry.name) == entry.checksum else "its checksum does not match"
    except FileNotFoundError:
        raise
    except OSError as error:
        if error.errno == errno.ESTALE:  # NFS's word for "deleted while open"
            raise FileNotFoundError(entry.path) from error
        if error.errno != errno.EIO:  # a wrong permission or an outage is no reason to fall back, or to start afresh
            raise SnapshotError(f"Cannot read the snapshot {entry.path}: {error}. Make it readable.") from error
        return str(error)
