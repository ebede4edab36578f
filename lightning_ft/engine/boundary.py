"""What happens between two steps: audits, snapshots, stopping, leaving, and the wait for and admission of joiners."""

import functools
import operator
from dataclasses import dataclass

from lightning_ft.engine.audit import Auditor
from lightning_ft.engine.exits import Left, Stopped
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Flag, Member
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.snapshot_writer import SnapshotWriter


@dataclass(frozen=True)
class Boundary:
    """Does what the members' flags ask for, in an order on which all agree."""

    member: Member
    policy: Policy
    auditor: Auditor
    healer: Healer
    snapshots: SnapshotWriter | None
    health: Health
    log: ReplicaLog
    min_replicas: int

    def cross(self) -> None:
        """Each pass depends only on the last round's outcome, so a joiner can enter the loop after its admission."""
        member, snapshots = self.member, self.snapshots
        while True:
            flags = functools.reduce(operator.or_, set(member.flags.values()))
            leaving = [slot for slot, own in member.flags.items() if Flag.LEAVE in own]
            staying = len(member.flags) - len(leaving)
            if Flag.STOP in flags or not staying:
                self._stop()
            too_few = staying < self.min_replicas
            admits = bool(leaving) or too_few or Flag.ADMIT in flags or self._awaits_anyone
            if snapshots and (snapshots.is_due(flags) or (leaving and too_few and not snapshots.is_current)):
                self.audit_and_snapshot(wait=False)
            elif self.auditor.is_due or (admits and not self.auditor.is_current):
                self.auditor.audit()  # A donor that has drifted would outvote the healthy with its joiners.
            elif member.slot in leaving:
                if snapshots:
                    snapshots.finish_writing()
                raise Left("left on SIGTERM")
            elif admits:
                self._admit()
            else:
                return

    def fill_up(self) -> None:
        """Before a phase that is not a step. All but the wait for replacements is left for the next step."""
        while self._awaits_anyone:
            if any(Flag.STOP in flags for flags in self.member.flags.values()):
                self._stop()
            if self.auditor.is_current:
                self._admit()
            else:
                self.auditor.audit()

    def enter(self) -> None:
        """For a joiner, which is healed, and then knows all that `cross` goes by."""
        section = self.healer.join()[SECTION]
        self.auditor.last_step, self.auditor.is_current = self.member.vitals.step, True
        if self.snapshots:
            self.snapshots.unconfirmed = section["snapshot_unconfirmed"]
        self._count_members()

    @property
    def _awaits_anyone(self) -> bool:
        return len(self.member.live) < self.member.size and self.policy.patience != "none"

    def _admit(self) -> None:
        with self.health.admitting():
            self.healer.admit(snapshot_unconfirmed=bool(self.snapshots and self.snapshots.unconfirmed))
        self._count_members()

    def _count_members(self) -> None:
        """A view that the members were patient for is short only if the controller has given the rest up."""
        member, policy = self.member, self.policy
        missing = [slot for slot in range(member.size) if slot not in member.live]
        if missing and policy.patience == "replacements" and not any(Flag.STOP in f for f in member.flags.values()):
            self.log.announce(f"no replacement has come for replicas {missing}, so the run goes on without them")
            policy.goes_without = True
        elif not missing:
            policy.goes_without = False

    def _stop(self) -> None:
        snapshots = self.snapshots
        if snapshots and (snapshots.unconfirmed or not snapshots.is_current):
            self.audit_and_snapshot(wait=True)
        raise Stopped

    def audit_and_snapshot(self, *, wait: bool, final: bool = False) -> None:
        self.auditor.audit()  # A leader that has drifted must not save its weights.
        if self.snapshots:
            self.snapshots.take(wait=wait, final=final)
