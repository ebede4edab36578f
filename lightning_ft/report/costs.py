"""What faults cost: each one's stall, and the time that a launch wasted in all."""

from lightning_ft.report.model import Fault
from lightning_ft.report.reader import Event

_CLOCK_SKEW_S = 1.0


class Costs:
    """Follows a launch's events to give each fault its stall, and to collect the periods that goodput leaves out."""

    def __init__(self) -> None:
        self._wasted: list[tuple[float, float]] = []
        self._before_view: list[Fault] = []
        self._before_commit: list[Fault] = []
        self._redoing_since: float | None = None

    def interrupted(self, fault: Fault) -> None:
        self._before_view.append(fault)
        self._before_commit.append(fault)

    def rolled_back(self, to_time: float) -> None:
        """All work since `to_time` is lost, and none is done until the next view."""
        self._redoing_since = to_time if self._redoing_since is None else min(to_time, self._redoing_since)

    def regrouped(self, time: float) -> None:
        """The leader's `recovered` event may be on another machine. The wait for a view is known everywhere."""
        for fault in self._before_view:
            if fault.stall_seconds is None:
                fault.stall_seconds, fault.stall_is_lower_bound = time - fault.time, True
        self._before_view = []
        if self._redoing_since is not None:
            self._wasted.append((self._redoing_since, time))
            self._redoing_since = None

    def recovered(self, event: Event) -> None:
        if event.stall_seconds is None:
            return
        stall_s = max(event.stall_seconds, 0.0)
        self._wasted.append((event.time - stall_s, event.time))
        last_commit = event.time - stall_s - (event.step_seconds or 0.0)
        for fault in self._before_commit:
            if fault.time >= last_commit - _CLOCK_SKEW_S:
                fault.stall_seconds, fault.stall_is_lower_bound = stall_s, False
        self._before_commit = []

    def healed(self, since: float, until: float) -> None:
        """The others wait for a heal."""
        self._wasted.append((since, until))

    def wasted(self, faults: list[Fault], start: float, end: float) -> list[tuple[float, float]]:
        """Stalls overlap with each other and with redone work. Each moment counts once."""
        estimated = [(f.time, f.time + (f.stall_seconds or 0.0)) for f in faults if f.stall_is_lower_bound]
        unfinished = [] if self._redoing_since is None else [(self._redoing_since, end)]
        periods, counted_until = [], start
        for since, until in sorted(self._wasted + estimated + unfinished):
            if until > (since := max(since, counted_until)):
                periods.append((since, until))
                counted_until = until
        return periods
