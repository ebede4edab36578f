"""Decides which live replicas are frozen or stalled. Pure: the caller takes the samples and passes the time."""

from collections.abc import Mapping

from msgspec import Struct

from lightning_ft.membership.views import ReplicaId
from lightning_ft.settings import Settings
from lightning_ft.supervisor.processes import ReplicaProcess

LONGEST_OBSERVED_GAP_S = 0.5
"""A longer gap between two looks means that the observer itself was away, and the excess does not count."""


class Sample(Struct, frozen=True):
    responsive: bool
    """It sent a heartbeat, or the operating system says that it runs (it may just hold the GIL)."""
    progress: int
    waiting: bool
    holds_state: bool
    evaluating: bool = False

    @classmethod
    def of(cls, process: ReplicaProcess, *, holds_state: bool) -> "Sample":
        vitals = process.vitals
        return cls(process.is_responsive(), vitals.progress, vitals.waiting > 0, holds_state, bool(vitals.evaluating))


class Eviction(Struct, frozen=True):
    id: ReplicaId
    cause: str
    stalled: bool


class _Clocks(Struct):
    progress: int = -1
    silent_s: float = 0.0
    silent_while_replaceable_s: float = 0.0
    idle_s: float = 0.0
    waiting_s: float = 0.0
    held_up_s: float = 0.0


class Watchdog:
    """Keeps clocks for each replica, and evicts one whose clock runs out."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._clocks: dict[ReplicaId, _Clocks] = {}
        self._longest_wait_s = 0.0
        """For how long some responsive holder of the state has been waiting for another that is not waiting."""

    def observe(
        self, elapsed_s: float, samples: Mapping[ReplicaId, Sample], *, training: bool, kept_elsewhere: bool = False
    ) -> list[Eviction]:
        """`kept_elsewhere`: whether a responsive replica on another machine holds the state."""
        elapsed_s = min(elapsed_s, LONGEST_OBSERVED_GAP_S)
        self._clocks = {replica: self._clocks.get(replica) or _Clocks() for replica in samples}
        holders = [sample for sample in samples.values() if sample.holds_state]
        state_is_safe = kept_elsewhere or any(holder.responsive for holder in holders)
        someone_works = any(not holder.waiting for holder in holders)
        for replica, sample in samples.items():
            clocks = self._clocks[replica]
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
                clocks.silent_while_replaceable_s += elapsed_s if state_is_safe else 0.0
        self._longest_wait_s = max((clocks.held_up_s for clocks in self._clocks.values()), default=0.0)
        verdicts = (self._verdict(replica, sample, training) for replica, sample in samples.items())
        return [eviction for eviction in verdicts if eviction]

    def waiting_s(self, replica: ReplicaId) -> float:
        """For how long the replica has been in one wait, for its peers or for a view."""
        return self._clocks[replica].waiting_s if replica in self._clocks else 0.0

    def is_responsive(self, replica: ReplicaId) -> bool:
        """Overlooks a moment's silence, such as a wait for the disk."""
        return replica not in self._clocks or self._clocks[replica].silent_s < self._settings.late_after

    def _verdict(self, replica: ReplicaId, sample: Sample, training: bool) -> Eviction | None:
        clocks, settings = self._clocks[replica], self._settings
        longest_s = max(settings.quorum_timeout, settings.heartbeat_timeout)
        if clocks.silent_while_replaceable_s >= settings.heartbeat_timeout or clocks.silent_s >= longest_s:
            return Eviction(replica, f"frozen: silent for {clocks.silent_s:.1f} s", stalled=False)
        if sample.waiting or not sample.responsive:
            return None
        if training and sample.holds_state:
            # An evaluation has no rounds between its batches, so the others may wait for long on one that is fine.
            waited_for_s = 0.0 if sample.evaluating else self._longest_wait_s
            limit_s, stalled_s = settings.stall_timeout, max(clocks.idle_s, waited_for_s)
        else:
            # Starting up takes longer than a step, and a stall_timeout tuned for steps must not prevent it.
            limit_s, stalled_s = settings.stall_timeout + settings.start_timeout, clocks.idle_s
        return Eviction(replica, f"stalled for {stalled_s:.1f} s", stalled=True) if stalled_s >= limit_s else None
