"""Finds hardware that computes wrongly without any error, by computing each shard on a second replica."""

import socket
from collections.abc import Sequence
from typing import NamedTuple

from lightning_ft.engine.exits import Left
from lightning_ft.engine.interfaces import Trainable
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.errors import ReplicasDiverged
from lightning_ft.transport.digests import digest


class _Check(NamedTuple):
    """A member's part of a verification: its own gradients' digest, and another shard's."""

    own: str
    shard: int
    theirs: str
    host: str
    device: str


class Verifier:
    """Runs before a commit. A culprit leaves, so the step goes on as after any loss, without its gradients."""

    def __init__(self, model: Trainable, member: Member, policy: Policy, log: ReplicaLog) -> None:
        self._model = model
        self._member = member
        self._policy = policy
        self._log = log

    @property
    def is_due(self) -> bool:
        every = self._policy.verify_every
        return every is not None and self._model.global_step % every == 0 and len(self._member.live) > 1

    def gradients(self) -> str:
        return digest(p.grad for p in self._model.parameters().values() if p.grad is not None)

    def verify(self, own: str, window: Sequence[int]) -> None:
        """`own`: what `gradients` said of this replica's shard, which has been set aside since."""
        member, live = self._member, self._member.live
        shard = live[live.index(member.slot) - 1]
        check = _Check(own, shard, self._compute(shard, window), socket.gethostname(), str(self._policy.device))
        checks = member.gather("the verification of a step", lambda: check)
        culprits: dict[int, int] = {}
        for checker, each in checks.items():
            disputed = each.shard in checks and checks[each.shard].own != each.theirs
            if disputed and not culprits.keys() & {checker, each.shard}:
                culprits[self._decide(checks, checker, window, set(culprits))] = each.shard
        for culprit, shard in culprits.items():
            self._name(culprit, checks[culprit], shard)
        if member.slot in culprits:
            raise Left("it has computed a wrong gradient")

    def _decide(self, checks: dict[int, _Check], checker: int, window: Sequence[int], culprits: set[int]) -> int:
        member, shard = self._member, checks[checker].shard
        sides = {checks[shard].own: checker, checks[checker].theirs: shard}
        who = " and ".join(f"replica {slot} ({checks[slot].host}, {checks[slot].device})" for slot in (shard, checker))
        finding = f"At step {self._model.global_step}, {who} have computed different gradients for shard {shard}"
        while judges := [slot for slot in member.live if slot not in (shard, checker, *culprits)]:
            own = self._compute(shard, window) if member.slot == judges[0] else None
            ruling = member.gather("the decision on a wrong gradient", lambda own=own: own).get(judges[0])  # type: ignore[misc]
            if ruling in sides:
                return sides[ruling]
            if ruling is not None:
                raise ReplicasDiverged(
                    f"{finding}, and replica {judges[0]} a third. Most likely the step depends on something that "
                    "differs between processes, and then verify_every cannot work. `lightning-ft rehearse` can tell."
                )
        raise ReplicasDiverged(
            f"{finding}, and with only two replicas no third can decide. The step was not committed. Test both "
            "devices, or resume with three replicas or more."
        )

    def _compute(self, shard: int, window: Sequence[int]) -> str:
        with self._model.trying(shard, window):
            return self.gradients()

    def _name(self, culprit: int, check: _Check, shard: int) -> None:
        self._log.announce(
            f"replica {culprit} on {check.host} ({check.device}) has computed a wrong gradient, and is replaced. "
            "Take that device out of service"
        )
        if self._member.leads:
            self._log.event("miscomputed", culprit=culprit, host=check.host, device=check.device, shard=shard)
        if self._policy.verify_every != 1 and self._model.global_step:
            cause = f"replica {culprit} computes wrongly, and its gradients since the last verification were used"
            self._policy.agree({Trait.INEXACT: cause})
