"""The engine as a training loop sees it: how a replica starts or joins, passes from step to step, and ends."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning_ft.deadlines import BackgroundCall
from lightning_ft.engine.abandonment import CUT_SHORT, Abandonment
from lightning_ft.engine.absence import Absence
from lightning_ft.engine.audit import Auditor
from lightning_ft.engine.boundary import Boundary
from lightning_ft.engine.claim import Claim
from lightning_ft.engine.exits import CutShort, Stopped
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION, Checkpoint, Checkpointable, Phase
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.parted_snapshot_writer import PartedSnapshotWriter
from lightning_ft.engine.policy import Trait
from lightning_ft.engine.snapshot_writer import InBackground, SnapshotWriter
from lightning_ft.engine.state import ReplicaState
from lightning_ft.engine.step import Step
from lightning_ft.errors import InitMismatch
from lightning_ft.events import say
from lightning_ft.ipc.messages import Abandon
from lightning_ft.membership.records import Saved
from lightning_ft.snapshots.schedule import SnapshotSchedule


class Training:
    """A loop calls `found` or `join`; then `begin` before each phase; and `finish` after the last.

    If a phase raises while `is_lost`, the loop calls `take_back`, and begins the same phase again.
    """

    def __init__(
        self,
        step: Step,
        model: Checkpointable,
        member: Member,
        log: ReplicaLog,
        schedule: SnapshotSchedule | None,
        *,
        min_replicas: int,
        now: Callable[[], float] = time.monotonic,
        in_background: InBackground = BackgroundCall,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        self.has_started = False
        self.health = health = Health(member, log, now)
        self._step = step
        self._member = member
        self._log = log
        self._claim = Claim(step.policy, member, log)
        self._absence = Absence(member, step.policy, step.takeover, log, now)
        self._state = state = ReplicaState(model, step, health, self._claim)
        self.healer = Healer(member, state, log, now)
        writer = PartedSnapshotWriter if step.model.is_sharded else SnapshotWriter
        self._snapshots = writer(schedule, member, state, log, in_background, sleep) if schedule else None
        self._auditor = auditor = Auditor(member, state, step.gradients, health, log)
        self._boundary = Boundary(member, step.policy, auditor, self.healer, self._snapshots, health, log, min_replicas)
        member.patience = lambda: step.policy.patience
        self._resumes = self._at_boundary = self._hooks_have_run = False

    def resume(self, checkpoint: Checkpoint, *, after_losing_all: bool) -> None:
        """Before `found`."""
        self._resumes, section = True, checkpoint.get(SECTION, {})
        self._state.load(checkpoint, from_peer=False)
        self._member.vitals.step = self._state.global_step
        if after_losing_all and "health" in section:
            self.health.load_state_dict(section["health"], lost=self._member.size // self._member.workers)
        if section.get(CUT_SHORT):
            self._step.policy.note(Trait.INEXACT, "the snapshot was written in the middle of a step or a hook")
            self._log.announce(
                "the snapshot was written in the middle of a step or a hook, as the run ended. Some hooks of that step "
                "run twice or not at all, so what depends on those may differ from an uninterrupted run's"
            )

    def found(self) -> None:
        """Starts training, with the other members of the first view."""
        member, state = self._member, self._state
        if self._snapshots:
            self._snapshots.begin()
        if member.codec.runs_no_code:
            with state.model.alone():  # Now, rather than when the first replica is lost.
                member.codec.check(state.save(for_peer=True), name="checkpoint")
        # Each has loaded its own machine's file, over whatever the initial sync had sent.
        own = (state.global_step, self._step.model.epoch, state.model.fingerprint() if self._resumes else None)
        starts = member.gather("the start of training", lambda: own)
        first, twins = starts[min(starts)], {slot % member.workers: starts[slot] for slot in reversed(starts)}
        if others := [s for s, start in starts.items() if start[:2] != first[:2] or start != twins[s % member.workers]]:
            raise InitMismatch(
                f"Replicas {others} have resumed from another checkpoint than replica {min(starts)}. Give every "
                "machine the same file, or resume from a snapshot, of which the newest is taken."
            )
        if member.leads and 1 < member.workers == member.size:
            fate = "resumes from the newest snapshot" if self._snapshots else "ends: add a Snapshot callback"
            say(f"with a single replica no worker has a twin to be healed from, so after a loss the run {fate}")
        elif member.leads and not self._snapshots:
            say("there is no Snapshot callback, so the run cannot survive the loss of all its replicas")
        member.vitals.step = state.global_step
        state.census.hold(thorough=False)
        state.census.is_current = False  # An epoch's start hooks may come before the first boundary.
        self.has_started = True

    def join(self) -> None:
        """Waits to be admitted to a run that is under way, and returns healed."""
        self.has_started = self._at_boundary = True
        self._boundary.enter()
        self._state.census.is_current = True

    def begin(self, phase: Phase, *, watched: bool = False) -> None:
        """Other phases than steps count only while the run waits for replacements. `watched`: alike on all members."""
        phases, state, is_step = self._step.phases, self._state, phase is Phase.STEP
        phases.remember(None)
        if not (is_step or state.policy.waits):
            self._at_boundary = False
            self._remember(phase)
            self._hooks_have_run = True  # What they change has to be seen on all members, to be known as common.
            return
        self._at_boundary, state.phase = True, phase
        if is_step and not phases.was_lost:
            self.health.step_has_ended()
        thorough, self._hooks_have_run = phases.is_young or self._hooks_have_run, False
        if not state.census.is_current and (state.policy.waits or phases.was_lost or thorough):
            state.census.hold(thorough=thorough)
        if phases.was_lost and self._member.leads:
            self._log.event("abandoned", place=phase.value)
        if phases.steps:
            self._claim.state()
        with self._giving_the_verdict_on_a_stop():
            self._boundary.cross() if is_step else self._boundary.fill_up()
        self._remember(phase)
        if is_step:
            self._step.close_unused_shards()
            self.health.step_begins()
            self._absence.step_begins()
        self._at_boundary = self._auditor.is_current = False
        phases.open(phase, watched=watched or self._step.verifier.is_due)

    @contextmanager
    def validating(self) -> Iterator[None]:
        """After its `begin`, or between a step's accumulated batches. A stop does not wait for its end."""
        phases = self._step.phases
        if is_within_step := phases.current is Phase.STEP:
            phases.remember(Phase.VALIDATION)
        try:
            yield
        except CutShort:
            place = phases.go_back()
            if place and not place.is_exact:
                self._step.policy.note(Trait.INEXACT, "a validation was stopped, and its steps had changed weights")
            if phases.current is not None:
                self.take_back()
            self._at_boundary, self._state.phase = True, Phase.STEP if is_within_step else Phase.VALIDATION
            with self._giving_the_verdict_on_a_stop():
                self._boundary.stop()
        if is_within_step:
            phases.remember(None)

    @property
    def is_lost(self) -> bool:
        return self._member.in_phase and self._member.phase_is_lost

    def take_back(self) -> None:
        self._step.phases.remember(None)
        self._step.take_back()

    def begin_last_hooks(self) -> None:
        self._member.vitals.is_past_training = True

    def finish(self) -> None:
        self._at_boundary, self._state.phase = True, Phase.STEP
        self._step.phases.remember(None)
        self.health.step_has_ended()
        self._boundary.take_last(final=True)
        if self._step.dropped and self._member.leads:
            say(f"{self._step.dropped} batches of lost replicas were dropped; see the event log")
        self._claim.conclude()

    def abandon(self, request: Abandon) -> Saved:
        """No view is coming. Saves the last committed step, wherever this replica stands, if it has all of that."""
        if not (self._snapshots and self.has_started) or (request.only_if_exact and self._member.workers > 1):
            return Saved(-1)
        self._member.is_on_its_own = True
        abandonment = Abandonment(self._step, self._state, self._snapshots, self._auditor, self._log)
        return abandonment.save(request, self._member.vitals.step, at_boundary=self._at_boundary)

    def _remember(self, phase: Phase) -> None:
        if phase is Phase.VALIDATION or (self._snapshots and phase is not Phase.STEP):
            self._step.phases.remember(phase)

    @contextmanager
    def _giving_the_verdict_on_a_stop(self) -> Iterator[None]:
        try:
            yield
        except Stopped:
            self._claim.conclude()
            raise
