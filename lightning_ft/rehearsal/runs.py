"""One run of the program: follows it to the last step of its plan, and collects what it has recorded."""

import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from lightning_ft.errors import ConfigurationError
from lightning_ft.membership.replicas import name_of
from lightning_ft.rehearsal import program
from lightning_ft.rehearsal.stage import Ending, Kill, Plan, Record, Stage, Start
from lightning_ft.report.reader import Event, LogFolder

_POLL_EVERY_S = 0.05


@dataclass(frozen=True)
class Run:
    records: list[Record]
    kills: list[Kill]
    events: list[Event]
    ending: Ending | None
    """None if every replica got to the last step."""
    workers: int = 1
    """Of each replica."""

    @property
    def steps(self) -> int:
        return self.records[-1].count if self.records else 0

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.workers)

    def logged(self, name: str) -> list[Event]:
        return [event for event in self.events if event.event == name]

    def of_replacement(self, kill: Kill) -> list[Record]:
        return [record for record in self.records if record.slot == kill.slot and record.incarnation > kill.incarnation]


def perform(command: Sequence[str], plan: Plan, folder: Path, timeout_s: float) -> Run:
    """`folder` is made and removed. `timeout_s` bounds the time to the first step, and from each to the next."""
    stage = Stage(folder)
    stage.files.mkdir(parents=True)
    stage.write("plan", plan)
    log = LogFolder(stage.root_dir)
    with program.running(command, stage) as process:
        ending = _follow(stage, log, process.poll, timeout_s)
    start = stage.read("start", Start)
    run = Run(stage.records(), stage.kills(), _events(log), ending, start.workers if start else 1)
    shutil.rmtree(folder, ignore_errors=True)  # The next run may need the space.
    return run


def _follow(stage: Stage, log: LogFolder, poll: Callable[[], int | None], timeout_s: float) -> Ending | None:
    recorded, deadline = 0, time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        status = poll()  # First: whatever a program that has ended wrote is then sure to be read.
        start = stage.read("start", Start)
        if start and stage.finished() == start.size:
            return None
        if ending := stage.read("ending", Ending) or _lost_replacement(stage, log):
            return ending
        if status is not None:
            return _exited(status, has_trained=start is not None)
        if (now_recorded := stage.bytes_recorded()) > recorded:
            recorded, deadline = now_recorded, time.monotonic() + timeout_s
        time.sleep(_POLL_EVERY_S)
    return Ending(f"The program has made no step for {timeout_s:g} s. If it is merely slow, raise --timeout.")


def _lost_replacement(stage: Stage, log: LogFolder) -> Ending | None:
    """The others are being held for it, and the next would fare no better."""
    for kill in stage.kills():
        events = [e for e in _events(log) if e.replica == kill.slot and e.incarnation == kill.incarnation + 1]
        if any(event.event == "healed" for event in events):
            continue
        for event in events:
            if event.event == "lost" and not event.dismissed:
                return Ending(
                    f"The replacement of the {kill.role} was lost before it was healed: {event.cause}. A replacement "
                    f"runs the set-up hooks again, and loads a checkpoint; make the program allow that.\n"
                    f"{event.traceback or ''}".rstrip()
                )
    return None


def _exited(status: int, *, has_trained: bool) -> Ending:
    if status == 0 and not has_trained:
        return Ending(
            "The program ended without calling Trainer.fit with FaultTolerantStrategy. Give a command that trains, "
            "and that passes its environment on to Python."
        )
    how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
    return Ending(f"The program {how} before the last step. See its output above, and make it run on its own first.")


def _events(log: LogFolder) -> list[Event]:
    with suppress(ConfigurationError):  # No launch has got as far as writing one.
        return sorted((event for file in log.read() for event in file.events), key=lambda event: event.time)
    return []
