"""Decides which live replicas are frozen, hung or stalled. Pure: the caller takes the samples and passes the time."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec import Struct
from msgspec.structs import replace

from lightning_ft.membership.views import ReplicaId
from lightning_ft.settings import Settings
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.step_limit import StepLimit

LONGEST_OBSERVED_GAP_S = 0.5
"""A longer gap between two looks means that the observer itself was away, and the excess does not count."""


class Sample(Struct, frozen=True):
    responsive: bool
    """It sent a heartbeat, or the operating system says that it runs (it may just hold the GIL)."""
    progress: int
    waiting: bool
    holds_state: bool
    evaluating: bool = False
    blocked: bool = False
    """It is silent because it waits within the operating system, and not because it was stopped."""
    moves: int = 0
    timed: bool = False
    step_s: float = 0.0
    new_views: int = 0
    """Those in which it has yet to do a whole step."""
    dispensable: bool = True
    """Whether its slot would be filled again, or the run can do without."""
    part: int = 0
    """Which of a sharded model's its slot holds."""

    @classmethod
    def of(cls, process: ReplicaProcess, *, holds_state: bool, view: int, dispensable: bool, part: int = 0) -> "Sample":
        """`view`: the number of the latest."""
        vitals, responsive = process.vitals, process.is_responsive()
        return cls(
            responsive,
            vitals.progress,
            vitals.waiting > 0,
            holds_state,
            bool(vitals.evaluating),
            blocked=not responsive and process.is_blocked(),
            moves=vitals.moves,
            timed=bool(vitals.timed),
            step_s=vitals.step_us / 1e6,
            new_views=max(view + 1 - vitals.first_new_view, 0),
            dispensable=dispensable,
            part=part,
        )

    @property
    def is_starting(self) -> bool:
        """Drivers and libraries start with a process, and NCCL does again with each view."""
        return not self.step_s or self.new_views > 0


class Eviction(Struct, frozen=True):
    id: ReplicaId
    cause: str
    stalled: bool
    presumed: bool = False
    """By a limit that the user has not chosen, so it is no evidence of a bug."""


class _Clocks(Struct):
    progress: int = -1
    silent_s: float = 0.0
    silent_while_replaceable_s: float = 0.0
    idle_s: float = 0.0
    waiting_s: float = 0.0
    held_up_s: float = 0.0
    blocked_s: float = 0.0
    moves: int = -1
    still_s: float = 0.0
    """At one place within a step."""
    awaited_s: float = 0.0
    """The last part of that, in which another holder of the state has been waiting."""
    in_first_step: bool = False
    limit_s: float = float("inf")


class Watchdog:
    """Keeps clocks for each replica, and evicts one whose clock runs out."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clocks: dict[ReplicaId, _Clocks] = {}
        self._longest_wait_s = 0.0
        """For how long some responsive holder of the state has been waiting for another that is not waiting."""
        given_s = None if settings.step_timeout == "auto" else settings.step_timeout
        self._limit = StepLimit(given_s, settings.start_timeout)

    def observe(
        self,
        elapsed_s: float,
        samples: Mapping[ReplicaId, Sample],
        *,
        training: bool,
        kept_elsewhere: bool = False,
        parts_kept_elsewhere: Collection[int] = (),
        awaited_elsewhere: bool = False,
    ) -> list[Eviction]:
        """`kept_elsewhere`: whether responsive replicas on other machines hold the whole state, or else which parts.

        `awaited_elsewhere`: whether such a machine waits, and has no pause of its own.
        """
        elapsed_s = min(elapsed_s, LONGEST_OBSERVED_GAP_S)
        self._clocks = {replica: self._clocks.get(replica) or _Clocks() for replica in samples}
        self._limit.pass_time(elapsed_s)
        samples = {replica: self._excusing_a_slow_start(replica, each, elapsed_s) for replica, each in samples.items()}
        holders = [sample for sample in samples.values() if sample.holds_state]
        keepers = Counter([*parts_kept_elsewhere, *(holder.part for holder in holders if holder.responsive)])
        someone_works = any(not holder.waiting for holder in holders)
        someone_waits = awaited_elsewhere or any(holder.waiting and holder.responsive for holder in holders)
        for replica, sample in samples.items():
            clocks = self._clocks[replica]
            # Siblings wait for a worker too, but only a twin can go on without it.
            has_twin = kept_elsewhere or keepers[sample.part] > sample.holds_state
            self._time_pause(clocks, sample, elapsed_s, is_awaited=someone_waits and has_twin)
            moved, clocks.progress = sample.progress != clocks.progress, sample.progress
            clocks.idle_s = 0.0 if moved or sample.waiting else clocks.idle_s + elapsed_s
            held_up = sample.waiting and sample.holds_state and sample.responsive and someone_works and not moved
            clocks.held_up_s = clocks.held_up_s + elapsed_s if held_up else 0.0
            clocks.waiting_s = clocks.waiting_s + elapsed_s if sample.waiting and not moved else 0.0
            if sample.responsive:
                clocks.silent_s = clocks.silent_while_replaceable_s = 0.0
            else:
                clocks.silent_s += elapsed_s
                # If the whole job is suspended and woken, its last holders of the state must not be dropped.
                clocks.silent_while_replaceable_s += elapsed_s if kept_elsewhere or keepers[sample.part] else 0.0
        self._longest_wait_s = max((clocks.held_up_s for clocks in self._clocks.values()), default=0.0)
        verdicts = (self._verdict(replica, sample, training) for replica, sample in samples.items())
        evictions = [eviction for eviction in verdicts if eviction]
        for clocks in (self._clocks[eviction.id] for eviction in evictions if eviction.presumed):
            self._end_pause(clocks)
        return evictions

    @property
    def has_pause(self) -> bool:
        """Whether a replica is on its way to the step's limit, so that it matters who waits for it."""
        return any(clocks.still_s >= clocks.limit_s / 4 for clocks in self._clocks.values())

    def overdue(self, replica: ReplicaId) -> float | None:
        """The learnt limit, if the replica is past it."""
        clocks = self._clocks.get(replica)
        return clocks.limit_s if clocks and self._limit.is_learnt and clocks.still_s >= clocks.limit_s else None

    def waiting_s(self, replica: ReplicaId) -> float:
        """For how long the replica has been in one wait, for its peers or for a view."""
        return self._clocks[replica].waiting_s if replica in self._clocks else 0.0

    def is_responsive(self, replica: ReplicaId) -> bool:
        """Overlooks a moment's silence, such as a wait for the disk."""
        return replica not in self._clocks or self._clocks[replica].silent_s < self._settings.late_after

    def _excusing_a_slow_start(self, replica: ReplicaId, sample: Sample, elapsed_s: float) -> Sample:
        clocks = self._clocks[replica]
        clocks.blocked_s = clocks.blocked_s + elapsed_s if sample.blocked else 0.0
        is_excused = sample.blocked and sample.is_starting and clocks.blocked_s <= self._settings.start_timeout
        return replace(sample, responsive=True) if is_excused else sample

    def _time_pause(self, clocks: _Clocks, sample: Sample, elapsed_s: float, *, is_awaited: bool) -> None:
        if sample.waiting or not sample.timed or (sample.progress, sample.moves) != (clocks.progress, clocks.moves):
            self._end_pause(clocks)
        elif sample.responsive:
            clocks.still_s += elapsed_s
            clocks.awaited_s = clocks.awaited_s + elapsed_s if is_awaited else 0.0
            clocks.in_first_step = sample.is_starting
            clocks.limit_s = self._limit.seconds(sample.step_s, sample.new_views)
        clocks.moves = sample.moves

    def _end_pause(self, clocks: _Clocks) -> None:
        self._limit.note_pause(clocks.still_s, in_first_step=clocks.in_first_step)
        clocks.still_s = clocks.awaited_s = 0.0

    def _hang(self, replica: ReplicaId, sample: Sample) -> Eviction | None:
        clocks = self._clocks[replica]
        if clocks.still_s < clocks.limit_s:
            return None
        cause = f"hung for {clocks.still_s:.1f} s in a step"
        if not self._limit.is_learnt:
            return Eviction(replica, f"{cause}; raise step_timeout if it was merely slow", stalled=True)
        # Whoever waits has the state. And of replicas that are slow together, the last is not far behind the first.
        if not sample.dispensable or clocks.awaited_s < clocks.still_s / 2:
            return None
        limit = f"the limit of {clocks.limit_s:.0f} s was learnt from steps of {sample.step_s:.2g} s"
        cause += f"; {limit}, so set step_timeout to more seconds if it was merely slow"
        return Eviction(replica, cause, stalled=True, presumed=True)

    def _verdict(self, replica: ReplicaId, sample: Sample, training: bool) -> Eviction | None:
        clocks, settings = self._clocks[replica], self._settings
        longest_s = max(settings.quorum_timeout, settings.heartbeat_timeout)
        if clocks.silent_while_replaceable_s >= settings.heartbeat_timeout or clocks.silent_s >= longest_s:
            return Eviction(replica, f"frozen: silent for {clocks.silent_s:.1f} s", stalled=False)
        if sample.waiting or not sample.responsive:
            return None
        if hang := self._hang(replica, sample):
            return hang
        if training and sample.holds_state:
            # An evaluation has no rounds between its batches, so the others may wait for long on one that is fine.
            waited_for_s = 0.0 if sample.evaluating else self._longest_wait_s
            limit_s, stalled_s = settings.stall_timeout, max(clocks.idle_s, waited_for_s)
        else:
            # Starting up takes longer than a step, and a stall_timeout tuned for steps must not prevent it.
            limit_s, stalled_s = settings.stall_timeout + settings.start_timeout, clocks.idle_s
        return Eviction(replica, f"stalled for {stalled_s:.1f} s", stalled=True) if stalled_s >= limit_s else None
