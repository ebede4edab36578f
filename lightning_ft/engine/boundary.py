"""What happens between two steps: audits, snapshots, stopping, leaving, and the wait for and admission of joiners."""

import functools
import operator
from dataclasses import dataclass
from typing import NoReturn

from lightning_ft.engine.audit import Auditor
from lightning_ft.engine.exits import Left, Stopped
from lightning_ft.engine.healing import Healer
from lightning_ft.engine.health import Health
from lightning_ft.engine.interfaces import SECTION
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Flag, Member
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.snapshot_writer import Fate, SnapshotWriter
from lightning_ft.membership.replicas import hold_every_part, in_whole_replicas


@dataclass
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
    _has_saved_for_leavers: bool = False
    """A joiner need not be told: once it is there, they are no longer the last."""

    def cross(self) -> None:
        """Each pass depends only on the last round's outcome, so a joiner can enter the loop after its admission."""
        member, snapshots = self.member, self.snapshots
        while True:
            flags = functools.reduce(operator.or_, set(member.flags.values()))
            leaving = [slot for slot, own in member.flags.items() if Flag.LEAVE in own]
            staying = member.flags.keys() - leaving
            if is_last := not hold_every_part(staying, member.workers):
                leaving = []  # They would take the state with them, so they train on until a replacement has it.
            if Flag.STOP in flags or (is_last and Flag.HEIRS not in flags):
                self.stop()
            self._has_saved_for_leavers &= is_last
            whole = in_whole_replicas(staying if leaving else member.flags, member.workers)
            too_few = len(whole) < self.min_replicas * member.workers
            admits = bool(leaving) or too_few or Flag.ADMIT in flags or self._awaits_anyone
            at_risk = (is_last and not self._has_saved_for_leavers) or (bool(leaving) and too_few)
            if snapshots and snapshots.has_parts_to_publish(flags):
                snapshots.publish()
            elif snapshots and snapshots.nears_a_wreck:
                self._take(snapshots, wait=True)  # The copy for the background may be what memory was short for.
            elif snapshots and (snapshots.is_due(flags) or (at_risk and not snapshots.is_current)):
                self._take(snapshots, wait=False)
                self._has_saved_for_leavers = is_last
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
            if self.member.is_stopping:
                self.stop()
            if self.auditor.is_current:
                self._admit()
            else:
                self.auditor.audit()

    def enter(self) -> None:
        """For a joiner, which is healed, and then knows all that `cross` goes by."""
        section = self.healer.join()[SECTION]
        self.auditor.last_step, self.auditor.is_current = self.member.vitals.step, True
        self.auditor.flaw = section["weights_flaw"]
        if self.snapshots:
            self.snapshots.fate = Fate[section["snapshot_fate"]]
        self._count_members()

    def stop(self) -> NoReturn:
        if self.snapshots and not self.snapshots.is_saved:
            self.take_last(final=False)
        raise Stopped

    def take_last(self, *, final: bool) -> None:
        self.auditor.audit()
        if self.snapshots:
            self.snapshots.take_last(flaw=self.auditor.flaw, final=final)

    @property
    def _awaits_anyone(self) -> bool:
        member, policy = self.member, self.policy
        is_patient = policy.waits and (policy.patience == "all" or not policy.goes_without)
        return len(member.live) < member.size and (is_patient or member.sees_broken_replica)

    def _admit(self) -> None:
        with self.health.admitting():
            self.healer.admit(snapshot_fate=self.snapshots and self.snapshots.fate.name, weights_flaw=self.auditor.flaw)
        self._count_members()

    def _count_members(self) -> None:
        """A view that the members were patient for is short only if the controller has given the rest up."""
        member, policy = self.member, self.policy
        missing = sorted({slot // member.workers for slot in range(member.size) if slot not in member.flags})
        may_go_on = policy.waits and policy.patience != "all" and not (member.is_stopping or member.sees_broken_replica)
        if missing and may_go_on:
            if policy.patience == "replacements":
                self.log.announce(f"no replacement has come for replicas {missing}, so the run goes on without them")
            policy.goes_without = True
        elif not missing:
            policy.goes_without = False

    def _take(self, snapshots: SnapshotWriter, *, wait: bool) -> None:
        self.auditor.audit()  # A leader that has drifted must not save its weights.
        snapshots.take(wait=wait, flaw=self.auditor.flaw)
