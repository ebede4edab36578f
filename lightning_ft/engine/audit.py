"""Catches replicas that have drifted apart without any error."""

import socket
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lightning_ft.engine.census import Statement
from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.exits import Left
from lightning_ft.engine.health import Health
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Trait
from lightning_ft.engine.state import ReplicaState
from lightning_ft.errors import ReplicasDiverged
from lightning_ft.membership.replicas import name_of
from lightning_ft.membership.views import ReplicaId
from lightning_ft.transport.roll_call import format_ranks

AUDIT_EVERY_N_STEPS = 20


class _Entry(NamedTuple):
    """A member's part of an audit."""

    id: ReplicaId
    fingerprint: str
    statement: Statement
    pace: tuple[float | None, str]
    non_finite: str | None


class Auditor:
    """Compares the members' weights in one round, which also carries their paces and a census."""

    def __init__(
        self, member: Member, state: ReplicaState, gradients: Gradients, health: Health, log: ReplicaLog
    ) -> None:
        self.last_step = 0
        self.flaw: str | None = None
        """Why the weights were not worth a snapshot at the last audit."""
        self.is_current = False
        """Whether one has been held at this boundary."""
        self._member = member
        self._state = state
        self._gradients = gradients
        self._health = health
        self._log = log

    @property
    def is_due(self) -> bool:
        # A scaler or a hook may have dealt with such a gradient, which must then not be blamed for a later accident.
        if self._gradients.first_non_finite and not (self.flaw or self.is_current):
            return True
        return self._state.global_step // AUDIT_EVERY_N_STEPS > self.last_step // AUDIT_EVERY_N_STEPS

    def audit(self) -> None:
        """A replica that the majority contradicts leaves."""
        member, state, step = self._member, self._state, self._state.global_step
        pace, census = (self._health.own_pace(), socket.gethostname()), state.census
        statement = census.statement(looks=True, thorough=True)
        own = _Entry(member.id, state.model.fingerprint(), statement, pace, state.model.non_finite())
        outcome = member.gather(f"the audit of step {step}", lambda: own)
        self.last_step, self.is_current, census.is_current = step, True, True
        self._health.compare_paces({each.id: each.pace for each in outcome.values()}, step)
        parts: dict[int, dict[int, str]] = {}
        for slot, each in outcome.items():
            parts.setdefault(slot % member.workers, {})[slot] = each.fingerprint
        odd = [slot for twins in parts.values() for slot in odd_ones_out(twins, step)]
        if odd:
            state.policy.agree(
                {Trait.INEXACT: f"{name_of(odd[0], member.workers)} has diverged, and its gradients were used"}
            )
        census.take_in({slot: each.statement for slot, each in outcome.items() if slot not in odd})
        if member.slot in odd:
            self._log.event("diverged")
            raise Left("its weights or learning rates differed from the majority's")
        self.judge(next(filter(None, (each.non_finite for slot, each in outcome.items() if slot not in odd)), None))

    def judge(self, non_finite: str | None) -> None:
        """The run goes on, as it would under ddp: the program may notice too, and stop or roll back."""
        first = self._gradients.first_non_finite
        if non_finite is None:
            self.flaw = self._gradients.first_non_finite = None
        elif self.flaw is None:
            self.flaw = f"the weights are not finite ({non_finite}); {_describe_origin(first, self._member)}"
            if self._member.leads:
                since, culprits = first or (None, [])
                self._log.say(self.flaw)
                self._log.event("non_finite", weight=non_finite, since=since, culprits=culprits)


def _describe_origin(first: tuple[int, list[int]] | None, member: Member) -> str:
    if first is None:
        return "all gradients were, so look at the optimizer and at hooks that change weights"
    step, slots = first
    if len(slots) == member.size > 1:
        return f"all replicas' gradients ceased to be at once, at step {step}, so look at the learning rate"
    who = f"{'worker' if member.workers > 1 else 'replica'}{'s' * (len(slots) > 1)} {format_ranks(slots)}"
    return f"the first such gradient came from {who} at step {step}, so check that batch and that device"


def odd_ones_out(digests: Mapping[int, object], step: int) -> list[int]:
    """The slots that disagree with the majority. Raises if there is none."""
    winner, votes = Counter(digests.values()).most_common(1)[0]
    if 2 * votes <= len(digests):
        camps = [[slot for slot, own in digests.items() if own == value] for value in dict.fromkeys(digests.values())]
        raise ReplicasDiverged(
            f"At step {step} the replicas hold different weights or learning rates, and no majority agrees: "
            f"{' against '.join(map(str, camps))}. Look for code that changes them on some ranks only, or from a "
            "replica's own batch; then resume from the last snapshot."
        )
    return [slot for slot, own in digests.items() if own != winner]
