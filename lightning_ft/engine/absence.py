"""What the console says when a replica stays away: what that costs, and what would cure it."""

from collections.abc import Callable

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.takeover import Load, Takeover

_LEAST_STEPS = 3
"""By then the supervisors know whether a replacement is coming, and a step has shown whether batches can be spread."""


class Absence:
    """Says it once in a run. Every member keeps count, so that a new leader does not say it again."""

    def __init__(
        self, member: Member, policy: Policy, takeover: Takeover, log: ReplicaLog, now: Callable[[], float]
    ) -> None:
        self._member = member
        self._policy = policy
        self._takeover = takeover
        self._log = log
        self._now = now
        self._is_said = False
        self._since_s = 0.0
        self._steps = 0
        self._load = Load()

    def step_begins(self) -> None:
        member, load = self._member, self._takeover.load
        if self._is_said or len(member.live) == member.size:
            self._steps = 0
            return
        if not self._steps:
            self._since_s, self._load = self._now(), Load()
        elif load.own >= self._load.own:  # An epoch's last step may have fewer batches.
            self._load = load
        self._steps += 1
        is_overdue = self._policy.goes_without or self._now() - self._since_s >= self._policy.replacement_timeout
        if self._steps >= _LEAST_STEPS and (is_overdue or not member.vitals.heirs_coming):
            self._is_said = True
            self._log.announce(self._line())

    def _line(self) -> str:
        workers, load = self._member.workers, self._load
        size, live = self._member.size // workers, {slot // workers for slot in self._member.live}
        missing = sorted(set(range(size)).difference(live))
        who = f"replica {missing[0]} stays" if len(missing) == 1 else f"replicas {missing} stay"
        cure = "A spare, or starting the run again with every replica, ends that"
        shared = f"{size / len(live):.2g} times"
        if self._policy.obstacle:
            return f"{who} away, so each step goes without {len(missing)} of {size} shards' batches. {cure}"
        if not self._policy.fixed:
            return f"{who} away, so steps take about {shared} as long on average, to make up the batches. {cure}"
        ratio = 1 + load.extra / max(load.own, 1)
        line = f"{who} away, so each step takes about {ratio:.2g} times as long. {cure}"
        if ratio < 1.1 * size / len(live):
            return line
        elastic = f"batch_policy='elastic' would make it {shared}, without the same bits"
        if load.reason:
            return f"{line}. The survivors cannot share a shard's batches, because {load.reason}; {elastic}"
        if load.own % len(live):
            return f"{line}. The survivors share accumulated batches, evenly if there are {len(live)}; {elastic}"
        return f"{line}; {elastic}"
