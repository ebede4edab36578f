"""Where a snapshot is written: the leader copies the state between two steps, and a thread saves the copy."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Flag, Member
from lightning_ft.engine.state import ReplicaState
from lightning_ft.events import say
from lightning_ft.snapshots.schedule import SnapshotSchedule
from lightning_ft.transport.memory import HostCopier

CUT_SHORT = "cut_short"
"""In a snapshot: whether it was saved from a place that a resume does not return to exactly."""

InBackground = Callable[[Callable[[], None]], Future[None]]


class SnapshotWriter:
    """Every member keeps the schedule and saves the state, so that the next leader can write what a lost one owed."""

    def __init__(
        self, schedule: SnapshotSchedule, member: Member, state: ReplicaState, log: ReplicaLog, start: InBackground
    ) -> None:
        self.schedule = schedule
        self.unconfirmed = False
        """Whether the last snapshot may still be lost with its writer. The same on every member."""
        self._member = member
        self._state = state
        self._log = log
        self._in_background = start
        self._copier = HostCopier()
        self._writing: Future[None] | None = None
        member.own_flags = self._own_flags

    def begin(self) -> None:
        """Checks the folder and names the run, before any step."""

        def on_leader() -> dict[str, object]:
            self.schedule.begin(self._state.global_step)
            return self.schedule.state_dict()

        self.schedule.load_state_dict(self._member.ask_leader("the snapshot folder's check", on_leader))

    def is_due(self, flags: Flag) -> bool:
        """Depends only on what all members know."""
        if Flag.SAVED in flags:
            self.unconfirmed = False
        writer_was_lost = self.unconfirmed and Flag.SAVING not in flags
        timed = Flag.SNAPSHOT in flags and Flag.SAVING not in flags and not self.is_current
        return writer_was_lost or timed or self.schedule.due_by_step(self._state.global_step)

    @property
    def is_current(self) -> bool:
        return self.schedule.last_step == self._state.global_step

    def take(self, *, wait: bool, final: bool = False) -> None:
        step = self._state.global_step
        self.schedule.mark_saved(step)
        checkpoint = self._state.save(final=final)

        def start_writing() -> None:
            self.finish_writing()
            started = time.monotonic()
            frozen = checkpoint if wait else self._copier.copy(checkpoint)
            copy_s = time.monotonic() - started
            self._writing = self._in_background(lambda: self._write(frozen, step, copy_s))
            if wait:
                self.finish_writing()

        self._member.leader_does(f"the snapshot of step {step}", start_writing)
        self.unconfirmed = not wait

    def take_alone(self, *, at_boundary: bool) -> bool:
        """Saves the last committed step when no view is coming, and returns whether it could."""
        model, step = self._state.model, self._member.vitals.step
        if self._state.global_step != step:
            say(f"step {step}: no snapshot is written, because the replicas stand in the middle of an update")
            return False
        self.finish_writing()
        self.schedule.mark_saved(step)
        with model.alone(), model.at_last_commit() as is_exact:
            checkpoint = self._state.save()
            checkpoint[SECTION][CUT_SHORT] = not (at_boundary or is_exact)
            path = self.schedule.write(checkpoint, step, prune=False)  # The others may be training on.
        self._log.event("snapshot", step=step, path=str(path), out_of_quorum=True)
        return True

    def finish_writing(self) -> None:
        # The deadline is the supervisor's: a leader that hangs here is dropped after stall_timeout.
        if self._writing is not None:
            self._writing.result()

    def _own_flags(self) -> Flag:
        if self._writing is not None and not self._writing.done():
            return Flag.SAVING
        saved = Flag.NONE if self._writing is None else Flag.SAVED
        return saved | (Flag.SNAPSHOT if self.schedule.due_by_time() else Flag.NONE)

    def _write(self, checkpoint: Checkpoint, step: int, copy_s: float) -> None:
        started = time.monotonic()
        try:
            path = self.schedule.write(checkpoint, step)
        except Exception as error:
            # The live replicas still hold everything, so ending the run would lose more than going on.
            say(f"step {step}: SNAPSHOT FAILED; older snapshots are kept, and the run goes on: {error}")
            self._log.event("snapshot_failed", step=step, cause=str(error))
        else:
            seconds = time.monotonic() - started
            self._log.event("snapshot", step=step, path=str(path), seconds=seconds, copy_seconds=copy_s)
