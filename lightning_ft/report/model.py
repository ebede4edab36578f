"""What a run went through. Times are seconds since 1970, by the clock of the machine that saw the event."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from lightning_ft.membership.replicas import in_whole_replicas, name_of

ReplicaState = Literal["starting", "healing", "training", "lost"]
LaunchState = Literal["running", "completed", "stopped", "failed", "left", "silent"]


@dataclass
class Span:
    state: ReplicaState
    start: float
    end: float


@dataclass
class Replica:
    """One slot, through all the processes that held it. In a sharded run that is one worker of a replica."""

    slot: int
    host: str | None = None
    spans: list[Span] = field(default_factory=list)
    faults: int = 0

    @property
    def state(self) -> ReplicaState | None:
        return self.spans[-1].state if self.spans else None


@dataclass
class Fault:
    """The loss of one replica, with its cause and what it cost."""

    time: float
    step: int
    replica: int
    host: str | None
    cause: str
    detail: str | None = None
    """A traceback, or the stacks of a stalled replica."""
    stall_seconds: float | None = None
    """How long the others were held up. Faults that were survived together each show the whole of their stall."""
    stall_is_lower_bound: bool = False
    absent_seconds: float | None = None
    """Until the slot trained again; None if it has not."""
    steps_redone: int = 0


@dataclass
class GivenUp:
    """A slot that its machine does not fill any more, and that no spare has taken."""

    replica: int
    host: str | None
    step: int
    cause: str


@dataclass
class SavedSnapshot:
    time: float
    step: int
    path: str | None
    seconds: float | None


@dataclass
class Notice:
    time: float
    step: int
    text: str


@dataclass(frozen=True)
class Policy:
    """The batch policy in force, and whether it promises the same bits."""

    name: str
    reason: str | None
    exact: bool
    cause: str | None


@dataclass(frozen=True)
class Verdict:
    """Whether the run has the bits of one without faults. If not: why, and since which step, where these are known."""

    exact: bool
    cause: str | None = None
    since: int | None = None


@dataclass
class Launch:
    """One call of `fit`, `validate`, `test` or `predict`, on all its machines."""

    start: float
    end: float
    state: LaunchState
    function: str | None = None
    size: int = 0
    """The number of slots."""
    workers: int = 1
    """Of each replica."""
    step: int = 0
    leader: int | None = None
    replicas: dict[int, Replica] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)
    given_up: dict[int, GivenUp] = field(default_factory=dict)
    snapshots: list[SavedSnapshot] = field(default_factory=list)
    notices: list[Notice] = field(default_factory=list)
    progress: list[tuple[float, int]] = field(default_factory=list)
    working_since: float | None = None
    """When the first view was formed."""
    wasted: list[tuple[float, float]] = field(default_factory=list)
    """From when to when the run stalled, healed a replica, or did work that was redone. They do not overlap."""
    slower_seconds: float | None = 0.0
    """What the time outside those periods has lost while a replica was away. None without a healthy pace."""
    policy: Policy | None = None
    verdict: Verdict | None = None
    """On the run up to this launch's end, and so also on the launches that it continues."""
    starts_afresh: bool = False
    is_of_first_release: bool = False
    checkpoints: list[str] = field(default_factory=list)
    """What its machines were given to resume from."""

    @property
    def is_fit(self) -> bool:
        return self.function in (None, "fit")

    @property
    def came_after_the_end(self) -> bool:
        """Whether it found the run finished, and did nothing."""
        return self.state == "completed" and self.working_since is None and not self.replicas

    def state_of(self, replica: Replica) -> str | None:
        """As of now. `Replica.state` is the last that was logged."""
        if self.state == "running" and replica.state == "starting" and self._lacks_a_sibling(replica.slot):
            return "waiting"
        if self.state == "running" or replica.state == "lost":
            return replica.state
        return "silent" if self.state == "silent" else "ended"

    def name_of(self, slot: int) -> str:
        return name_of(slot, self.workers)

    def _lacks_a_sibling(self, slot: int) -> bool:
        return any(other != slot and other // self.workers == slot // self.workers for other in self.given_up)

    @property
    def wasted_seconds(self) -> float:
        return sum((until - since for since, until in self.wasted), self.slower_seconds or 0.0)

    @property
    def members(self) -> list[int]:
        return [slot for slot, replica in self.replicas.items() if replica.state == "training"]

    @property
    def whole_replicas(self) -> list[int]:
        """The replicas whose workers are all members."""
        return sorted({slot // self.workers for slot in in_whole_replicas(self.members, self.workers)})

    @property
    def goodput(self) -> float | None:
        """The committed steps, over those that the healthy pace would have given in the same time."""
        if self.working_since is None or self.end <= self.working_since or self.slower_seconds is None:
            return None
        return max(0.0, 1 - self.wasted_seconds / (self.end - self.working_since))


@dataclass
class History:
    """All that a run folder's logs tell. `status` and `report` show this."""

    launches: list[Launch]
    """Oldest first; at least one."""
    damaged_lines: int

    @property
    def current(self) -> Launch:
        """The launch that is at work, if any is, and otherwise the newest."""
        launches = self._without_repeats
        ended = max((launch.start for launch in launches if launch.came_after_the_end), default=0.0)
        working = [each for each in launches if each.state == "running" and each.working_since and each.end > ended]
        return (working or launches)[-1]

    @property
    def _without_repeats(self) -> list[Launch]:
        """Starting a finished run again adds nothing to what the folder knows of it."""
        pairs = pairwise(self.launches)
        return self.launches[:1] + [b for a, b in pairs if not (b.came_after_the_end and a.state == "completed")]

    @property
    def current_fit(self) -> Launch:
        """The current launch, or the training that came before an evaluation. Its verdict is the run's."""
        fits = [launch for launch in self._without_repeats if launch.is_fit]
        return fits[-1] if fits and not self.current.is_fit else self.current

    @property
    def last_snapshot(self) -> SavedSnapshot | None:
        snapshots = (snapshot for launch in self.launches for snapshot in launch.snapshots)
        return max(snapshots, key=lambda snapshot: snapshot.time, default=None)
