"""Turns a folder of event logs into checked events. The files may be growing, torn or damaged."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import FORMAT_VERSION, say

MAX_FOLDER_BYTES = 1 << 30
MAX_LINE_BYTES = 4 << 20
MAX_DAMAGED_LINES = 100_000
_HEARTBEATS_KEPT = 1000
_YEAR_3000 = 32_503_680_000
_ONLY_UTF_8 = "A log that was saved as UTF-16 or UTF-32 must be saved as UTF-8 again."

_Count = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]
_Seconds = Annotated[float, msgspec.Meta(ge=-_YEAR_3000, le=_YEAR_3000)]


class Event(msgspec.Struct, frozen=True, gc=False):
    """The fields that we use, of all kinds of event. docs/monitoring.md says which kind has which."""

    time: Annotated[float, msgspec.Meta(ge=0, le=_YEAR_3000)]
    event: str
    # A supervisor that has no replica yet may write -1 for these.
    replica: Annotated[int, msgspec.Meta(ge=-1, lt=1 << 62)] = 0
    incarnation: int = 0
    step: _Count = 0
    lineage: str | int | None = None
    host: str | None = None
    function: str | None = None
    size: _Count | None = None
    workers: Annotated[int, msgspec.Meta(ge=1, lt=1 << 62)] = 1
    dismissed: str | None = None
    number: _Count | None = None
    members: tuple[_Count, ...] = ()
    joiners: tuple[_Count, ...] = ()
    hosts: tuple[str, ...] = ()
    leader: _Count | None = None
    cause: str | None = None
    reason: str | None = None
    traceback: str | None = None
    stacks: str | None = None
    seconds: _Seconds | None = None
    stall_seconds: _Seconds | None = None
    step_seconds: _Seconds | None = None
    lost_steps: Annotated[int, msgspec.Meta(gt=-(1 << 62), lt=1 << 62)] = 0
    batches: _Count | None = None
    path: str | None = None
    ratio: float | None = None
    reachable: bool | None = None
    outcome: str | None = None
    resumes: bool | None = None
    checkpoint: str | None = None
    policy: str | None = None
    exact: bool | None = None
    since: _Count | None = None
    place: str | None = None
    culprit: _Count | None = None
    device: str | None = None
    shard: _Count | None = None


_KNOWN_EVENTS = frozenset(
    {"launch", "started", "init_sync", "view", "progress", "lost", "recovered", "healed", "generation", "finished"}
    | {"snapshot", "snapshot_failed", "dropped", "diverged", "slow", "coordinator"}
    | {"policy", "inexact", "verdict", "abandoned", "miscomputed", "overdue", "no_spare", "spare"}
)


@dataclass
class LogFile:
    """What has been read so far of one supervisor's file."""

    path: Path
    damaged_lines: int = 0
    _events: list[Event] = field(default_factory=list)
    _heartbeats: list[Event] = field(default_factory=list)
    _unterminated: Event | None = None
    offset: int = 0

    @property
    def events(self) -> list[Event]:
        return self._events + self._heartbeats + ([self._unterminated] if self._unterminated else [])

    def catch_up(self) -> None:
        self._unterminated = None
        with open(self.path, "rb") as file:
            file.seek(self.offset)
            for line, terminated in _lines(file):
                try:
                    event = _parse(line, self.path)
                except ConfigurationError:
                    raise
                except (ValueError, RecursionError, msgspec.ValidationError):
                    event = None
                    self.damaged_lines += terminated
                if self.damaged_lines > MAX_DAMAGED_LINES:
                    raise ConfigurationError(
                        f"{self.path} is no event log: more than {MAX_DAMAGED_LINES:,} of its lines are not events. "
                        + _ONLY_UTF_8
                    )
                if not terminated:  # It is being written, was torn by a crash, or an editor saved it so.
                    self._unterminated = event  # Stop here: its rest must not pass for a line of its own.
                    return
                self.offset = file.tell()
                if event:
                    self._keep(event)

    def _keep(self, event: Event) -> None:
        if event.event != "progress":
            self._events.append(event)
            return
        if len(self._heartbeats) >= 2 * _HEARTBEATS_KEPT:
            self._heartbeats = _spread_out(self._heartbeats)
        self._heartbeats.append(event)


def _lines(file: BinaryIO) -> Iterator[tuple[bytes, bool]]:
    """Each line, and whether it has its end. One that is too long is cut short, and so is no longer JSON."""
    while start := file.readline(MAX_LINE_BYTES):
        end = start
        while len(end) == MAX_LINE_BYTES and not end.endswith(b"\n"):
            end = file.readline(MAX_LINE_BYTES)
        yield start, end.endswith(b"\n")


def _spread_out(heartbeats: list[Event]) -> list[Event]:
    """Months of heartbeats say no more than a thousand that are evenly spaced."""
    first, last = min(beat.time for beat in heartbeats), max(beat.time for beat in heartbeats)
    spacing = max((last - first) / _HEARTBEATS_KEPT, 1e-3)
    return list({math.floor((beat.time - first) / spacing): beat for beat in heartbeats}.values())


def _parse(line: bytes, path: Path) -> Event | None:
    """None for a blank line or a kind of event that we do not know. Raises ValueError for a damaged line."""
    if not (text := line.decode("utf-8-sig", errors="replace").strip()):
        return None
    record = json.loads(text)
    if not isinstance(record, dict) or type(record.get("v")) is not int or record["v"] < 1:
        raise ValueError("not an event")
    if record["v"] > FORMAT_VERSION:
        raise ConfigurationError(
            f"{path} has events of format {record['v']}, and this lightning-ft reads formats up to {FORMAT_VERSION}. "
            "Upgrade lightning-ft."
        )
    if not isinstance(record.get("event"), str):
        raise ValueError("not an event")
    return msgspec.convert(record, Event) if record["event"] in _KNOWN_EVENTS else None


class LogFolder:
    """The event logs of a run. Each `read` takes in only what was appended since the last."""

    def __init__(self, run_dir: Path) -> None:
        """`run_dir` is a trainer's `default_root_dir`, its `ft_events` folder, or one file in that."""
        self._run_dir = run_dir
        self._files: dict[Path, LogFile] = {}

    def read(self) -> list[LogFile]:
        try:
            sizes = {path: path.stat().st_size for path in self._paths()}
            if (total := sum(sizes.values())) > MAX_FOLDER_BYTES:
                raise ConfigurationError(
                    f"The event logs in {self._run_dir} hold {total:,} bytes, and the limit is "
                    f"{MAX_FOLDER_BYTES:,}. Move the files of older launches away, or name one file."
                )
            grown = {path: file for path, file in self._files.items() if sizes.get(path, 0) >= file.offset}
            self._files = {path: grown.get(path) or LogFile(path) for path in sorted(sizes)}
            unread = [file for file in self._files.values() if not file.offset]
            for file in self._files.values():
                file.catch_up()
        except OSError as error:
            raise ConfigurationError(f"Cannot read {error.filename or self._run_dir}: {error.strerror}.") from None
        unreadable = [file for file in unread if file.damaged_lines and not file.events]
        if not any(file.events for file in self._files.values()):
            advice = f" {_ONLY_UTF_8}" if unreadable else ""
            raise ConfigurationError(f"The event log in {self._run_dir} holds no event.{advice}")
        for file in unreadable:  # A stray file must not hide the others.
            say(f"{file.path} is left out: none of its lines is an event. {_ONLY_UTF_8}")
        return list(self._files.values())

    def _paths(self) -> list[Path]:
        if self._run_dir.is_file():
            return [self._run_dir]
        folder = self._run_dir / "ft_events" if (self._run_dir / "ft_events").is_dir() else self._run_dir
        paths = [path for path in folder.iterdir() if path.suffix.lower() == ".jsonl" and path.is_file()]
        if not paths:
            raise ConfigurationError(
                f"{self._run_dir} holds no event log. Name the default_root_dir of a Trainer that ran with "
                "FaultTolerantStrategy: it has a folder called ft_events."
            )
        return paths
