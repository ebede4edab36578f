"""Whether faults leave the bits as they are: what the run says of that after its first step, later, and at its end."""

from typing import Any

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Policy
from lightning_ft.events import say
from lightning_ft.membership.replicas import count_of

_CHECKED = "checked: kernels, loaders, and the first step's collectives, use of the rank and changes"


class Claim:
    """Every member keeps it, and the leader speaks."""

    def __init__(self, policy: Policy, member: Member, log: ReplicaLog) -> None:
        self._policy = policy
        self._member = member
        self._log = log
        self._stated_policy: str | None = None
        """None before the first line."""
        self._ended_at: int | None = None
        policy.on_agreement = self._review

    def state_dict(self) -> dict[str, Any]:
        return {"policy": self._stated_policy, "ended_at": self._ended_at}

    def load_state_dict(self, state: dict[str, Any], *, from_peer: bool) -> None:
        self._stated_policy = state["policy"] if from_peer else None
        self._ended_at = state["ended_at"] if self._policy.flaw else None

    def state(self) -> None:
        """The first line, unless it has been said."""
        policy = self._policy
        if self._stated_policy is not None:
            return
        if self._member.leads:
            exact = self._exactness if policy.flaw else f"{self._exactness} ({_CHECKED})"
            reduction = f"reduction: {'ordered' if policy.ordered else 'native'}"
            count = count_of(self._member.size, self._member.workers)
            say(f"fault tolerance: {count}; {self._batch_policy}; {reduction}; {exact}")
        self._note_policy()
        self._note_end()

    def conclude(self) -> None:
        self.state()
        self._member.leader_does("the verdict", self._give_verdict)

    def _give_verdict(self) -> None:
        flaw = self._policy.flaw
        self._log.say(f"verdict: {self._exactness}" + (f" (since step {self._ended_at})" if flaw else ""))
        self._log.event("verdict", exact=flaw is None, cause=flaw, since=self._ended_at)

    @property
    def _batch_policy(self) -> str:
        reason = self._policy.reason_to_wait
        return f"batch policy: {self._policy.name}" + (f", because {reason}" if reason else "")

    @property
    def _exactness(self) -> str:
        return f"bit-exact: no, because {self._policy.flaw}" if self._policy.flaw else "bit-exact: yes"

    def _review(self) -> None:
        if self._stated_policy not in (None, self._policy.name):
            self._log.announce(self._batch_policy)
            self._note_policy()
        if self._note_end() and self._stated_policy is not None:
            self._log.announce(self._exactness)

    def _note_policy(self) -> None:
        policy = self._policy
        self._stated_policy = policy.name
        if self._member.leads:
            flaw = policy.flaw
            self._log.event("policy", policy=policy.name, reason=policy.reason_to_wait, exact=flaw is None, cause=flaw)

    def _note_end(self) -> bool:
        """Returns whether exactness has ended just now."""
        if self._ended_at is not None or self._policy.flaw is None:
            return False
        self._ended_at = self._log.step
        if self._member.leads:
            self._log.event("inexact", cause=self._policy.flaw)
        return True
