"""The file through which every system's replicas tell the benchmark of each step that they commit."""

import os
import struct
import time
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("dqqqq")


class Commit(NamedTuple):
    time: float
    """By the monotonic clock, which the processes of a machine share."""
    pid: int
    slot: int
    step: int
    batches: int
    """How many replicas' batches went into the step."""


class CommitLog:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        path.touch()

    def append(self, slot: int, step: int, batches: int) -> None:
        with open(self._path, "ab", buffering=0) as file:
            file.write(_RECORD.pack(time.monotonic(), os.getpid(), slot, step, batches))

    def read_new(self) -> list[Commit]:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            data = file.read()
        whole = len(data) - len(data) % _RECORD.size
        self._offset += whole
        return [Commit(*fields) for fields in _RECORD.iter_unpack(data[:whole])]
