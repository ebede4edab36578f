"""How a replica saves the last committed step on its own, wherever it stands, when no view is coming."""

from dataclasses import dataclass

from lightning_ft.engine.audit import Auditor
from lightning_ft.engine.interfaces import SECTION, Phase, Place
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.policy import Trait
from lightning_ft.engine.snapshot_writer import SnapshotWriter
from lightning_ft.engine.state import ReplicaState
from lightning_ft.engine.step import Step
from lightning_ft.errors import SnapshotError
from lightning_ft.ipc.messages import Abandon
from lightning_ft.membership.records import Saved

CUT_SHORT = "cut_short"
"""In a snapshot: whether it was saved from a place that a resume does not return to exactly."""

_CHANGES_IN_A_STEP = {Trait.CHANGES, Trait.OWN_STATE, Trait.RANKED}


@dataclass(frozen=True)
class Abandonment:
    """The replica cannot train on afterwards."""

    step: Step
    state: ReplicaState
    snapshots: SnapshotWriter
    auditor: Auditor
    log: ReplicaLog

    def save(self, request: Abandon, committed_step: int, *, at_boundary: bool) -> Saved:
        snapshots, state = self.snapshots, self.state
        try:
            snapshots.settle_alone()
            with state.model.alone():
                flaw = state.policy.flaw
                place = self._go_to_a_boundary(at_boundary)
                if place and (snapshots.is_saved or state.global_step <= request.saved_step):
                    return Saved(state.global_step)
                if request.only_if_exact and not (place and place.is_exact and state.policy.flaw == flaw):
                    return Saved(-1)
                self.auditor.judge(state.model.non_finite())
                if place and not self.auditor.flaw:
                    return self._write(place, request.sibling_wait_s)
            cause: object = self.auditor.flaw or "the replicas stand in the middle of an update"
        except Exception as error:
            cause = error if isinstance(error, SnapshotError) else f"saving it raised {error!r}"
        self.log.event("snapshot_failed", step=committed_step, cause=str(cause))
        return Saved(-1, snapshots.describe_loss(committed_step, cause))

    def _go_to_a_boundary(self, at_boundary: bool) -> Place | None:
        phases, policy = self.step.phases, self.state.policy
        place = phases.go_back()
        is_exact = place is None or place.is_exact
        if phases.current is not None and (phases.is_undoable or phases.is_watched):
            place = Place(phases.current, is_exact or phases.current is not Phase.STEP)
            self.step.take_back()
        elif at_boundary:
            place = Place(self.state.phase, True)
        elif place is None or phases.current is Phase.STEP:
            if phases.current is Phase.STEP:
                is_exact &= not (phases.was_paused or _CHANGES_IN_A_STEP & (policy.traits | policy.news).keys())
            place = self.state.model.leave_step()
            place = place and Place(place.phase, place.is_exact and is_exact)
            if place is None or policy.is_about_to_wait:
                return place  # Within a step that changes attributes, the last census is right.
        self.state.census.hold_alone()  # Hooks may have run since the last.
        return place

    def _write(self, place: Place, sibling_wait_s: float) -> Saved:
        step, self.state.phase = self.state.global_step, place.phase
        self.snapshots.schedule.mark_saved(step)
        checkpoint = self.state.save()
        checkpoint[SECTION][CUT_SHORT] = not place.is_exact
        where = f"{self.step.model.epoch} {place.phase.value}"
        if self.snapshots.write_alone(checkpoint, step, where, sibling_wait_s):
            return Saved(step)
        cause = "the workers of no replica have all written their parts of it, from the same place"
        return Saved(-1, self.snapshots.describe_loss(step, cause), is_partial=True)
