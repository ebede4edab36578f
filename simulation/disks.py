"""A folder in memory, under the production code that names, finds and prunes snapshots."""

import copy
import errno
import zlib
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec

from lightning_ft.engine.interfaces import SECTION
from lightning_ft.snapshots.folder import SnapshotFolder, _entry_of
from lightning_ft.snapshots.format import Entry, Label, file_name
from lightning_ft.snapshots.manifest import MANIFEST, META, METADATA, Manifest, worker_file
from simulation.model import version_of

_OF_A_PART = "intact"
"""The checksum of each file in a folder."""


class Disk(SnapshotFolder):
    def __init__(self, files: "Files") -> None:
        self.files = self._store = files
        self.path = files.path
        self._known_whole = set()

    def read(self, path: str, part: int) -> dict[str, Any]:
        entry = Entry.at(path)
        if entry is None or entry.name not in self.files.contents:
            raise FileNotFoundError(path)
        return copy.deepcopy(self.files.contents[entry.name][part])

    def write_part(self, name: str, checkpoint: dict[str, Any], index: int, workers: int) -> None:
        with self._writing(_entry_of(name).step):
            self.files.add_part(name, checkpoint, index)

    def written_parts(self, name: str, workers: int) -> set[int]:
        return self.files.parts_in(name)

    def publish_parts(self, name: str, workers: int, keep: int | None) -> str:
        entry = _entry_of(name)
        with self._writing(entry.step):
            self.files.publish_parts(name, workers)
        if keep is not None:
            self._prune(entry.label, keep)
        return name


class Files:
    """A `Store` in memory."""

    path = "snapshots"

    def __init__(self, dawdle: Callable[[], None], is_full: Callable[[], bool]) -> None:
        """`dawdle` lets time pass, and faults strike, between a writer's system calls."""
        self.contents: dict[str, list[dict[str, Any]]] = {}
        """Each snapshot's checkpoints, by part."""
        self._folders: dict[str, dict[int, dict[str, Any]]] = {}
        self.labels: dict[str, Label] = {}
        self._drafts: list[Label] = []
        self._dawdle = dawdle
        self._is_full = is_full
        self.on_change: Callable[[Files, str], None] = lambda files, name: None

    @property
    def newest_step(self) -> int:
        return max((label.step for label in self.labels.values()), default=0)

    def path_of(self, name: str) -> str:
        return name

    def names(self) -> list[str]:
        return list(self.contents)

    def unfinished(self) -> list[Label]:
        return list(self._drafts)

    def size_of(self, name: str) -> int:
        return len(self._checkpoints_in(name))

    def checksum_of(self, name: str) -> str:
        first = self._checkpoints_in(name)[0]
        return _OF_A_PART if "/" in name else _checksum(first)

    def read(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if not name.endswith(MANIFEST):
            raise NotImplementedError("the other files never become bytes")
        workers = len(self._checkpoints_in(name))
        files = dict.fromkeys((METADATA, META, *map(worker_file, range(workers))), _OF_A_PART)
        return msgspec.json.encode(Manifest(2, workers, files))

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        self._drafts.append(label)
        self._dawdle()
        if label not in self._drafts:
            raise FileNotFoundError("the draft was removed")
        self._drafts.remove(label)
        self._need_room()
        name = file_name(label, _checksum(checkpoint))
        self.contents[name], self.labels[name] = [copy.deepcopy(checkpoint)], label
        self.on_change(self, name)
        return name

    def add_part(self, folder: str, checkpoint: dict[str, Any], index: int) -> None:
        self._folders.setdefault(folder, {})
        self._dawdle()
        self._need_room()
        if folder not in self._folders:
            raise FileNotFoundError("the draft was removed")
        self._folders[folder][index] = copy.deepcopy(checkpoint)

    def publish_parts(self, folder: str, workers: int) -> None:
        self._dawdle()
        self._need_room()
        if folder not in self._folders:
            raise FileNotFoundError("the draft was removed")
        entry, parts = _entry_of(folder), self._folders[folder]
        self.contents[entry.name], self.labels[entry.name] = [parts[index] for index in range(workers)], entry.label
        self.on_change(self, entry.name)

    def parts_in(self, folder: str) -> set[int]:
        return set(self._folders.get(folder, ()))

    def folders(self) -> list[str]:
        return list(self._folders)

    def filling(self, folder: str) -> NoReturn:
        raise NotImplementedError("`Disk` adds parts as they are")

    def remove_folder(self, folder: str) -> None:
        self._dawdle()
        self._folders.pop(folder, None)

    def touch(self, name: str) -> None:
        raise NotImplementedError("a simulated job takes no lease")

    def stamp_of(self, name: str) -> object:
        raise FileNotFoundError(name)

    def remove(self, name: str) -> None:
        self._dawdle()
        if self.contents.pop(name, None) is not None:
            del self.labels[name]
            self.on_change(self, name)

    def remove_leftovers(self, is_superseded: Callable[[Label], bool]) -> None:
        self._drafts = [label for label in self._drafts if not is_superseded(label)]

    def probe(self) -> None:
        pass

    def _checkpoints_in(self, name: str) -> list[dict[str, Any]]:
        """Of the snapshot that this file belongs to."""
        folder, is_within, _ = name.partition("/")
        name = _entry_of(folder).name if is_within else name
        if name not in self.contents or (is_within and folder not in self._folders):
            raise FileNotFoundError(name)
        return self.contents[name]

    def _need_room(self) -> None:
        if self._is_full():
            raise OSError(errno.ENOSPC, "No space left on device")


def _checksum(checkpoint: dict[str, Any]) -> str:
    """Two snapshots of one step may be from different places after it."""
    section = checkpoint[SECTION]
    place = checkpoint["counters"].epoch, section["phase"], section["attributes"], section["inexact"]
    return f"{version_of(checkpoint).digest:08x}{zlib.crc32(repr(place).encode()):08x}"
