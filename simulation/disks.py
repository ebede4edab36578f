"""A folder in memory, under the production code that names, finds and prunes snapshots."""

import copy
import errno
import zlib
from collections.abc import Callable
from typing import Any

from lightning_ft.engine.interfaces import SECTION
from lightning_ft.snapshots.folder import SnapshotFolder
from lightning_ft.snapshots.format import Label, file_name
from simulation.model import version_of


class Disk(SnapshotFolder):
    def __init__(self, files: "Files") -> None:
        self.files = self._store = files
        self.path = files.path
        self._known_whole = set()

    def read(self, name: str) -> dict[str, Any]:
        if name not in self.files.contents:
            raise FileNotFoundError(name)
        return copy.deepcopy(self.files.contents[name])


class Files:
    """A `Store` in memory."""

    path = "snapshots"

    def __init__(self, dawdle: Callable[[], None], is_full: Callable[[], bool]) -> None:
        """`dawdle` lets time pass, and faults strike, between a writer's system calls."""
        self.contents: dict[str, dict[str, Any]] = {}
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
        return len(self.contents[name])

    def checksum_of(self, name: str) -> str:
        if name not in self.contents:
            raise FileNotFoundError(name)
        return _checksum(self.contents[name])

    def publish(self, checkpoint: dict[str, Any], label: Label) -> str:
        self._drafts.append(label)
        self._dawdle()
        if label not in self._drafts:
            raise FileNotFoundError("the draft was removed")
        self._drafts.remove(label)
        if self._is_full():
            raise OSError(errno.ENOSPC, "No space left on device")
        name = file_name(label, _checksum(checkpoint))
        self.contents[name], self.labels[name] = copy.deepcopy(checkpoint), label
        self.on_change(self, name)
        return name

    def folders(self) -> list[str]:
        return []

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


def _checksum(checkpoint: dict[str, Any]) -> str:
    """Two snapshots of one step may be from different places after it."""
    section = checkpoint[SECTION]
    place = checkpoint["counters"].epoch, section["phase"], section["attributes"], section["inexact"]
    return f"{version_of(checkpoint).digest:08x}{zlib.crc32(repr(place).encode()):08x}"
