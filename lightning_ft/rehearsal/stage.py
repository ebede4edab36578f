"""The folder of one run of a rehearsal. The command and the program's processes tell each other all through it."""

import os
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NoReturn, TypeVar

import msgspec

from lightning_ft.events import flush_console

T = TypeVar("T")
Role = Literal["follower", "leader"]

VARIABLE = "LIGHTNING_FT_REHEARSAL"
ENDED_WITHIN_S = 120.0
"""How long a process that has finished its part waits for the command to end it."""


class Plan(msgspec.Struct, frozen=True):
    """Counts of steps are from the start of this `fit`, in which one update of several optimizers is one step."""

    steps: int
    kills: dict[Role, int] = {}
    """After how many steps each is due, in order."""


class Start(msgspec.Struct, frozen=True):
    steps_before: int
    size: int
    workers: int = 1
    """Of each replica."""


class Record(msgspec.Struct, frozen=True):
    """The digests of one replica's tensors between two steps, or of one worker's parts of them."""

    count: int
    global_step: int
    slot: int
    incarnation: int
    weights: dict[str, str]
    others: dict[str, str]
    """Buffers, learning rates and the optimizers' state."""
    caches: dict[str, str]
    """Buffers that are not persistent, by name and shape. Such a table may have grown on one replica alone."""


class Kill(msgspec.Struct, frozen=True):
    role: Role
    count: int
    global_step: int
    slot: int
    incarnation: int


class Ending(msgspec.Struct, frozen=True):
    """Why the program has not got to the last step."""

    message: str
    diverged: bool = False


@dataclass(frozen=True)
class Stage:
    folder: Path

    @classmethod
    def of_this_process(cls) -> "Stage | None":
        """None unless the program is being rehearsed."""
        folder = os.environ.get(VARIABLE)
        return cls(Path(folder)) if folder else None

    @property
    def root_dir(self) -> Path:
        """Stands in for the trainer's `default_root_dir`."""
        return self.folder / "root"

    @property
    def files(self) -> Path:
        """Takes what loggers and checkpoints write."""
        return self.folder / "files"

    def write(self, name: str, value: object) -> None:
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_bytes(msgspec.json.encode(value))
        draft.replace(self.folder / f"{name}.json")

    def read(self, name: str, kind: type[T]) -> T | None:
        try:
            return msgspec.json.decode((self.folder / f"{name}.json").read_bytes(), type=kind)
        except FileNotFoundError:
            return None

    def add(self, record: Record) -> None:
        with open(self.folder / f"{record.slot}.{record.incarnation}.records", "ab") as file:
            file.write(msgspec.json.encode(record) + b"\n")

    def records(self) -> list[Record]:
        """In order of steps. The last line of a file is torn if its replica was ended while writing."""
        lines = (line for path in self.folder.glob("*.records") for line in path.read_bytes().split(b"\n")[:-1])
        records = (msgspec.json.decode(line, type=Record) for line in lines)
        return sorted(records, key=lambda record: (record.count, record.slot, record.incarnation))

    def bytes_recorded(self) -> int:
        return sum(path.stat().st_size for path in self.folder.glob("*.records"))

    def kills(self) -> list[Kill]:
        return [kill for role in ("follower", "leader") if (kill := self.read(role, Kill))]

    def mark_finished(self, slot: int) -> None:
        (self.folder / f"{slot}.finished").touch()

    def finished(self) -> int:
        """How many slots have recorded the last step."""
        return len(list(self.folder.glob("*.finished")))

    def give_up(self, message: str, *, diverged: bool = False) -> NoReturn:
        """Raises nothing, since the program's handlers may save or upload. Nor does a shell get to its next line."""
        flush_console()
        self.write("ending", Ending(message.encode(errors="backslashreplace").decode(), diverged))
        time.sleep(ENDED_WITHIN_S)
        os._exit(1)
