"""Where a snapshot is written: the leader copies the state between two steps, and a thread saves the copy."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from enum import Enum, auto

from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Flag, Member
from lightning_ft.engine.state import ReplicaState
from lightning_ft.errors import SnapshotError
from lightning_ft.events import say
from lightning_ft.snapshots.last_write import describe_loss, insist
from lightning_ft.snapshots.schedule import SnapshotSchedule
from lightning_ft.transport.memory import HostCopier

InBackground = Callable[[Callable[[], None]], Future[None]]


class Fate(Enum):
    """Of the last snapshot that was due."""

    WRITTEN = auto()
    UNCONFIRMED = auto()
    """It may still fail, or be lost with its writer."""
    FAILED = auto()
    IN_PARTS = auto()
    """Workers are writing their parts of it, and nobody has been asked to publish it."""


class SnapshotWriter:
    """Every member keeps the schedule and saves the state, so that the next leader can write what a lost one owed."""

    def __init__(
        self,
        schedule: SnapshotSchedule,
        member: Member,
        state: ReplicaState,
        log: ReplicaLog,
        start: InBackground,
        sleep: Callable[[float], object],
    ) -> None:
        self.schedule = schedule
        self.fate = Fate.WRITTEN
        """The same on every member."""
        self._member = member
        self._state = state
        self._log = log
        self._in_background = start
        self._sleep = sleep
        self._copier = HostCopier()
        self._writing: Future[None] | None = None
        self._problem: str | None = None
        """Of this member's last write."""
        member.own_flags = self._own_flags

    def begin(self) -> None:
        """Checks the folder and names the run, before any step."""

        def on_leader() -> dict[str, object]:
            self.schedule.begin(self._state.global_step)
            return self.schedule.state_dict()

        self.schedule.load_state_dict(self._member.ask_leader("the snapshot folder's check", on_leader))

    def is_due(self, flags: Flag) -> bool:
        """Depends only on what all members know."""
        if self.fate is Fate.UNCONFIRMED and flags & (Flag.SAVED | Flag.UNSAVED):
            self.fate = Fate.WRITTEN if Flag.SAVED in flags else Fate.FAILED
        writer_was_lost = self.fate is Fate.UNCONFIRMED and Flag.SAVING not in flags
        timed = Flag.SNAPSHOT in flags and Flag.SAVING not in flags and not self.is_current
        return writer_was_lost or timed or self.schedule.due_by_step(self._state.global_step)

    def has_parts_to_publish(self, flags: Flag) -> bool:
        return self.fate is Fate.IN_PARTS and Flag.SAVING not in flags

    def publish(self) -> None:
        """A snapshot of one file needs no such second act."""

    @property
    def is_current(self) -> bool:
        """Whether this step has had its turn, however that went."""
        return self.schedule.last_step == self._state.global_step

    @property
    def is_saved(self) -> bool:
        return self.is_current and self.fate is Fate.WRITTEN

    @property
    def nears_a_wreck(self) -> bool:
        """Whether all replicas were lost in this step or just after it. What ended them may do so again."""
        return not self.is_current and self._member.view.lost_at_step - self._state.global_step in (0, 1)

    def take(self, *, wait: bool, flaw: str | None) -> None:
        """The run goes on whatever becomes of it. `flaw`: why the state is not worth a snapshot."""
        self._take(wait=wait, flaw=flaw, final=False, insists=False)

    def take_last(self, *, flaw: str | None, final: bool) -> None:
        if problem := self._take(wait=True, flaw=flaw, final=final, insists=True):
            raise SnapshotError(problem)

    def write_alone(self, checkpoint: Checkpoint, step: int, place: str, sibling_wait_s: float) -> bool:
        """Returns whether the snapshot is whole. It prunes nothing, since the others may be training on."""
        path = insist(lambda: self.schedule.write(checkpoint, step, prune=False), self._sleep)
        self._log.event("snapshot", step=step, path=str(path), out_of_quorum=True)
        return True

    def settle_alone(self) -> None:
        """Finds out what no round will tell any more."""
        self.finish_writing()
        if self.fate is Fate.UNCONFIRMED and Flag.SAVED in self._own_flags():
            self.fate = Fate.WRITTEN

    def finish_writing(self) -> None:
        # The deadline is the supervisor's: a leader that hangs here is dropped after stall_timeout.
        if self._writing is not None:
            self._writing.result()

    def describe_loss(self, step: int, cause: object) -> str:
        return describe_loss(self.schedule.folder, step, cause)

    def _take(self, *, wait: bool, flaw: str | None, final: bool, insists: bool) -> str | None:
        step = self._state.global_step
        self.finish_writing()
        self.fate, self._writing = Fate.UNCONFIRMED, None
        self.schedule.mark_saved(step)
        checkpoint = {} if flaw else self._state.save(final=final)

        def start() -> Future[None]:
            frozen, copy_s = self._freeze(checkpoint, wait=wait)
            write = functools.partial(self.schedule.write, frozen, step)
            return self._in_background(lambda: self._write(write, step, copy_s, flaw, insists))

        return self._have_leader_write(start, step, wait=wait)

    def _freeze(self, checkpoint: Checkpoint, *, wait: bool) -> tuple[Checkpoint, float]:
        """With the seconds that it took."""
        started = time.monotonic()
        return checkpoint if wait else self._copier.copy(checkpoint), time.monotonic() - started

    def _have_leader_write(self, start: Callable[[], Future[None]], step: int, *, wait: bool) -> str | None:
        def write() -> str | None:
            if self._writing is None:
                self._writing = start()
            if not wait:
                return None
            self.finish_writing()
            return self._problem and self.describe_loss(step, self._problem)

        problem = self._member.ask_leader(f"the snapshot of step {step}", write)
        if wait:
            self.fate = Fate.FAILED if problem else Fate.WRITTEN
        return problem

    def _own_flags(self) -> Flag:
        if self._writing is not None and not self._writing.done():
            return Flag.SAVING
        outcome = Flag.NONE if self._writing is None else Flag.UNSAVED if self._problem else Flag.SAVED
        return outcome | (Flag.SNAPSHOT if self.schedule.due_by_time() else Flag.NONE)

    def _write(
        self, write: Callable[[], object], step: int, copy_s: float, flaw: str | None, insists: bool, spent_s: float = 0
    ) -> None:
        started, self._problem = time.monotonic() - spent_s, flaw
        try:
            path = None if flaw else insist(write, self._sleep) if insists else write()
        except Exception as error:
            self._problem = str(error) or repr(error)
        if self._problem is None:
            seconds = time.monotonic() - started
            self._log.event("snapshot", step=step, path=str(path), seconds=seconds, copy_seconds=copy_s)
            return
        self._log.event("snapshot_failed", step=step, cause=self._problem)
        if not insists:
            # The live replicas still hold everything, so ending the run would lose more than going on.
            say(f"step {step}: SNAPSHOT FAILED; older snapshots are kept, and the run goes on: {self._problem}")
