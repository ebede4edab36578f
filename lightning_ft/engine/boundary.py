"""What happens between two steps: audits, snapshots, stopping, leaving, and the admission of joiners."""

import functools
import operator
import socket
import time
from typing import NamedTuple

from lightning_ft.data.streams import Bookmark
from lightning_ft.engine.audit import odd_ones_out
from lightning_ft.engine.healing import hand_over
from lightning_ft.engine.health import Health
from lightning_ft.engine.member import Flag
from lightning_ft.engine.snapshotting import Snapshots
from lightning_ft.engine.step import Steps
from lightning_ft.events import describe_bytes, say
from lightning_ft.membership.views import ReplicaId
from lightning_ft.plugin.context import Context
from lightning_ft.plugin.state.checkpoint import SECTION, Checkpoint
from lightning_ft.plugin.state.restoring import Restorer
from lightning_ft.plugin.state.start_edits import StartEdits
from lightning_ft.transport.digests import digest

AUDIT_EVERY_N_STEPS = 20


class Stopped(BaseException):
    """The whole run stops here, with a snapshot of this step if it keeps any."""


class Left(BaseException):
    """This replica goes, and the others carry on."""


class JoinedAtTheEnd(BaseException):
    """Training was over when this replica was healed. All that is left is to give its supervisor the result."""


class _Statement(NamedTuple):
    """A member's part of an audit."""

    replica_id: ReplicaId
    fingerprint: str
    bookmarks: list[Bookmark | None]
    pace: tuple[float | None, str]


class Boundary:
    def __init__(self, context: Context, restorer: Restorer, steps: Steps, snapshots: Snapshots | None) -> None:
        self._context = context
        self._member = context.member
        self._restorer = restorer
        self._steps = steps
        self._snapshots = snapshots
        self._audited_step = 0
        self.health = Health(context)
        self.start_edits = StartEdits(context)
        self._member.own_flags = self._own_flags

    def cross(self) -> None:
        """Each pass depends only on the last round's outcome, so a joiner can enter the loop after its admission."""
        member, settings, snapshots = self._member, self._context.settings, self._snapshots
        self.health.step_has_ended()
        while True:
            step = self._context.trainer.global_step
            flags = functools.reduce(operator.or_, member.flags.values())
            leaving = [slot for slot, flag in member.flags.items() if Flag.LEAVE in flag]
            staying = len(member.flags) - len(leaving)
            if Flag.STOP in flags or not staying:
                if snapshots and (snapshots.unconfirmed or not snapshots.is_current):
                    self._snapshot(snapshots, wait=True)
                raise Stopped
            too_few = staying < settings.min_replicas
            if snapshots and (snapshots.is_due(flags) or (leaving and too_few and not snapshots.is_current)):
                self._snapshot(snapshots, wait=False)
            elif step // AUDIT_EVERY_N_STEPS > self._audited_step // AUDIT_EVERY_N_STEPS:
                self._audit()
            elif member.replica_id.slot in leaving:
                if snapshots:
                    snapshots.finish_writing()
                raise Left("left on SIGTERM")
            elif leaving or too_few or Flag.ADMIT in flags:
                with self.health.admitting():
                    self._admit(self._state_for_joiners())
            else:
                break
        self._steps.feed.keep_shards(member.view.shards_of(member.replica_id.slot))
        self.health.step_begins()

    def join(self) -> None:
        """Waits to be admitted, and returns healed."""
        self._restorer.destinations()
        self._admit(None)

    def heal_at_the_end(self) -> None:
        checkpoint = self._state_for_joiners() if self._member.leads else {SECTION: {}}
        checkpoint[SECTION]["run_is_over"] = True
        hand_over(self._member, checkpoint, self._restorer.destinations())

    def finish(self) -> None:
        self.health.step_has_ended()
        if self._snapshots:
            self._snapshot(self._snapshots, wait=True, final=True)
        else:
            self._audit()

    def _own_flags(self) -> Flag:
        leave = Flag.LEAVE if self._member._link.asked_to_leave else Flag.NONE
        return leave | (self._snapshots.own_flags() if self._snapshots else Flag.NONE)

    def _snapshot(self, snapshots: Snapshots, *, wait: bool, final: bool = False) -> None:
        self._audit()  # A leader that has drifted must not save its weights.
        snapshots.callback.mark_saved(self._context.trainer.global_step)
        checkpoint = self._restorer.for_file(final=final)
        checkpoint[SECTION].update(health=self.health.state_dict(), start_edits=self.start_edits.edits)
        snapshots.take(checkpoint, wait=wait)

    def _audit(self) -> None:
        trainer, step = self._context.trainer, self._context.trainer.global_step
        rates = [repr(group.get("lr")) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        weights, pace = digest(self._context.module.parameters()), (self.health.own_pace(), socket.gethostname())
        own = _Statement(self._member.replica_id, f"{weights}{rates}", self._steps.feed.bookmarks, pace)
        outcome = self._member.gather(f"the audit of step {step}", lambda: own)
        self._audited_step = step
        self._restorer.bookmarks |= {slot: each.bookmarks for slot, each in outcome.items() if any(each.bookmarks)}
        self.health.compare_paces({each.replica_id: each.pace for each in outcome.values()})
        if self._context.slot in odd_ones_out({slot: each.fingerprint for slot, each in outcome.items()}, step):
            self._context.event("diverged")
            raise Left("its weights or learning rates differed from the majority's")

    def _state_for_joiners(self) -> Checkpoint:
        checkpoint = self._restorer.for_peer()
        checkpoint[SECTION]["snapshot_unconfirmed"] = bool(self._snapshots and self._snapshots.unconfirmed)
        checkpoint[SECTION].update(health=self.health.state_dict(), start_edits=self.start_edits.edits)
        return checkpoint

    def _admit(self, checkpoint: Checkpoint | None) -> None:
        member = self._member

        def heal() -> None:
            nonlocal checkpoint
            started = time.monotonic()
            received = hand_over(member, checkpoint, self._restorer.destinations())
            if received is None:
                return
            # Kept, because this replica may be the only one left to heal others before the round is over.
            checkpoint = received.state
            self._restore(received.state)
            member.mark_healed()
            seconds, view = time.monotonic() - started, member.view
            self._context.event("healed", donor=received.donor, bytes=received.bytes, seconds=seconds)
            say(
                f"step {self._context.trainer.global_step}: replica {member.replica_id.slot} healed from replica "
                f"{received.donor} ({describe_bytes(received.bytes)} in {seconds:.2f} s); "
                f"{len(view.members)} of {self._context.size}"
            )
            if checkpoint[SECTION].get("run_is_over"):
                # Restoring has reopened an epoch that `max_steps` had cut short, as a resume needs.
                self._context.trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
                raise JoinedAtTheEnd

        member.gather("the admission of joiners", heal, admitting=True)

    def _restore(self, checkpoint: Checkpoint) -> None:
        self._restorer.restore(checkpoint)
        self._context.trainer.should_stop = checkpoint[SECTION]["should_stop"]
        self._audited_step = self._context.trainer.global_step
        self.health.load_state_dict(checkpoint[SECTION]["health"])
        self.start_edits.edits = checkpoint[SECTION]["start_edits"]
        if self._snapshots:
            self._snapshots.unconfirmed = checkpoint[SECTION]["snapshot_unconfirmed"]
