"""What happens between two steps: audits, snapshots, stopping, leaving, and the admission of joiners."""

import functools
import operator
from dataclasses import dataclass

from lightning_ft.engine.audit import Auditor
from lightning_ft.engine.exits import Left, Stopped
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION
from lightning_ft.engine.member import Flag, Member
from lightning_ft.engine.snapshot_writer import SnapshotWriter


@dataclass(frozen=True)
class Boundary:
    """Does what the members' flags ask for, in an order on which all agree."""

    member: Member
    auditor: Auditor
    healer: Healer
    snapshots: SnapshotWriter | None
    health: Health
    min_replicas: int

    def cross(self) -> None:
        """Each pass depends only on the last round's outcome, so a joiner can enter the loop after its admission."""
        member, snapshots = self.member, self.snapshots
        while True:
            flags = functools.reduce(operator.or_, set(member.flags.values()))
            leaving = [slot for slot, own in member.flags.items() if Flag.LEAVE in own]
            staying = len(member.flags) - len(leaving)
            if Flag.STOP in flags or not staying:
                if snapshots and (snapshots.unconfirmed or not snapshots.is_current):
                    self.audit_and_snapshot(wait=True)
                raise Stopped
            too_few = staying < self.min_replicas
            if snapshots and (snapshots.is_due(flags) or (leaving and too_few and not snapshots.is_current)):
                self.audit_and_snapshot(wait=False)
            elif self.auditor.is_due:
                self.auditor.audit()
            elif member.slot in leaving:
                if snapshots:
                    snapshots.finish_writing()
                raise Left("left on SIGTERM")
            elif leaving or too_few or Flag.ADMIT in flags:
                with self.health.admitting():
                    self.healer.admit(snapshot_unconfirmed=bool(snapshots and snapshots.unconfirmed))
            else:
                return

    def enter(self) -> None:
        """For a joiner, which is healed, and then knows all that `cross` goes by."""
        section = self.healer.join()[SECTION]
        self.auditor.last_step = self.member.vitals.step
        if self.snapshots:
            self.snapshots.unconfirmed = section["snapshot_unconfirmed"]

    def audit_and_snapshot(self, *, wait: bool, final: bool = False) -> None:
        self.auditor.audit()  # A leader that has drifted must not save its weights.
        if self.snapshots:
            self.snapshots.take(wait=wait, final=final)
