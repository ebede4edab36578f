"""The outcomes of this program's earlier calls, with which a replica that runs it again passes them."""

import os
import shutil
import struct
import sys
import tempfile
import traceback
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import IO, NamedTuple

import cloudpickle
import torch

from lightning_ft.attributes.walk import FRAMEWORK
from lightning_ft.errors import ReplicaFailed
from lightning_ft.supervisor.starting.program import Program
from lightning_ft.supervisor.starting.script import Rerun

_LENGTH = struct.Struct("!q")
_END = -1
_MOST_OF_THE_FREE_SPACE = 0.5
_NOT_THE_PROGRAMS = (*FRAMEWORK, "contextlib")


class Call(NamedTuple):
    """It is known by where it is made, since a replica leaves out those that only rank zero makes."""

    function: str
    file: str
    line: int
    repeats: int

    def __str__(self) -> str:
        place = f"{self.function} in line {self.line} of {self.file}"
        return f"{place} (call {self.repeats + 1})" if self.repeats else place


@dataclass
class Outcome:
    offset: int | None = None
    """Of the result in the archive. None if it was not kept."""
    error: bytes | None = None


class History:
    """Results lie in the archive, a temporary file without a name. It is emptied for each job of a Hydra sweep."""

    def __init__(self) -> None:
        self.program: Program | None = None
        self.outcomes: dict[Call, Outcome] = {}
        self.broadcasts: dict[Call, bytes] = {}
        self.seed = 0
        """Torch's, at the first call."""
        self._repeats: Counter[tuple[str, str, int]] = Counter()
        self._archive: IO[bytes] | None = None

    @property
    def archive(self) -> IO[bytes]:
        self._archive = self._archive or tempfile.TemporaryFile()  # noqa: SIM115
        return self._archive

    def next_call(self, function: str) -> Call:
        program = None if Rerun.current else Program.of_this_process()
        if program != self.program or not self._repeats:
            self.broadcasts = {}
            if self._archive is not None:
                self.cut(0)
            self.program, self.seed, self.outcomes, self._repeats = program, torch.initial_seed(), {}, Counter()
        frames = traceback.walk_stack(sys._getframe())
        frame, line = next(
            f for f in frames if f[0].f_globals.get("__name__", "").partition(".")[0] not in _NOT_THE_PROGRAMS
        )
        place = function, os.path.basename(frame.f_code.co_filename), line
        self._repeats[place] += 1
        return Call(*place, self._repeats[place] - 1)

    def keep_broadcast(self, value: object) -> None:
        call = self.next_call("broadcast")
        with suppress(Exception):  # No replica may ever need it.
            self.broadcasts[call] = cloudpickle.dumps(value)

    def can_be_repeated(self, call: Call) -> bool:
        """Whether a replica would get as far as this call."""
        earlier = (outcome for each, outcome in self.outcomes.items() if each != call)
        return self.program is not None and all(each.offset is not None or each.error for each in earlier)

    @contextmanager
    def noting_failure(self, call: Call) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self.outcomes[call].error = cloudpickle.dumps(ReplicaFailed(repr(error)))
            with suppress(Exception):
                self.outcomes[call].error = cloudpickle.dumps(error)
            raise

    def keep(self, call: Call, result: Collection[bytes]) -> None:
        """Only while there is ample room, since most programs never need it."""
        with suppress(OSError):
            room = shutil.disk_usage(tempfile.gettempdir()).free * _MOST_OF_THE_FREE_SPACE
            if self.program is not None and self.archive.tell() + sum(map(len, result)) <= room:
                self.outcomes[call].offset = self.append(result)

    def append(self, parts: Iterable[bytes]) -> int:
        """Returns the offset for `read`."""
        file = self.archive
        offset = file.tell()
        for part in parts:
            file.write(_LENGTH.pack(len(part)))
            file.write(part)
        file.write(_LENGTH.pack(_END))
        file.flush()
        return offset

    def cut(self, offset: int) -> None:
        self.archive.seek(offset)
        self.archive.truncate()


HISTORY = History()


def read(archive_fd: int, offset: int) -> Iterator[bytes]:
    while (length := _LENGTH.unpack(os.pread(archive_fd, _LENGTH.size, offset))[0]) != _END:
        yield os.pread(archive_fd, length, offset + _LENGTH.size)
        offset += _LENGTH.size + length
