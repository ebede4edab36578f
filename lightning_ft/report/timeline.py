"""The geometry of a timeline: where each bar, mark and tick goes. templates/timeline.svg draws it."""

import math
from dataclasses import dataclass

from lightning_ft.report.model import Launch, Replica
from lightning_ft.report.wording import duration

MAX_LANES = 64
FAULTS_PER_CLOSE_UP = 40
_MAX_CLOSE_UPS = 50
_TICK_SPACINGS_S = (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 21600, 43200, 86400)


@dataclass(frozen=True)
class Timeline:
    """Lays out the part of `launch` between two times, in the picture's coordinates."""

    launch: Launch
    start: float
    end: float

    width = 1000
    right = 984
    curve_top, curve_bottom = 40, 110
    snapshots_y = 130
    lanes_top = 150

    @property
    def left(self) -> int:
        """Of the bars, which leave room for their names."""
        return 132 if self.launch.workers == 1 else 188

    @property
    def lanes(self) -> list[Replica]:
        """Of very many replicas, those with the most faults."""
        chosen = sorted(self.launch.replicas.values(), key=lambda replica: -replica.faults)[:MAX_LANES]
        return sorted(chosen, key=lambda replica: replica.slot)

    @property
    def lane_height(self) -> int:
        return 32 if len(self.launch.replicas) <= 16 else 18

    @property
    def axis_y(self) -> int:
        return self.lanes_top + self.lane_height * min(len(self.launch.replicas), MAX_LANES)

    def covers(self, time: float) -> bool:
        return self.start <= time <= self.end

    def x(self, time: float) -> float:
        share = (time - self.start) / max(self.end - self.start, 1e-6)
        return round(self.left + (self.right - self.left) * min(max(share, 0.0), 1.0), 2)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """At round times since the start of the launch."""
        least = (self.end - self.start) / 8
        spacing = next((s for s in _TICK_SPACINGS_S if s >= least), 86400 * math.ceil(least / 86400))
        first, last = (self.start - self.launch.start) / spacing, (self.end - self.launch.start) / spacing
        offsets = [count * spacing for count in range(math.ceil(first), math.floor(last) + 1)]
        return [(self.x(self.launch.start + s), f"{s:g} s" if s < 60 or spacing < 1 else duration(s)) for s in offsets]

    @property
    def curve(self) -> tuple[list[tuple[float, float]], int, int]:
        """The committed steps over time, with at most two points a pixel; and the lowest and highest step."""
        points = [(self.x(time), step) for time, step in self.launch.progress if self.covers(time)]
        low, high = min((step for _, step in points), default=0), max((step for _, step in points), default=0)
        scale = (self.curve_bottom - self.curve_top) / max(high - low, 1)
        columns: dict[int, list[tuple[float, float]]] = {}
        for x, step in points:
            columns.setdefault(int(x), [])[1:] = [(x, round(self.curve_bottom - (step - low) * scale, 1))]
        return [point for column in columns.values() for point in column], low, high


def whole(launch: Launch) -> Timeline:
    return Timeline(launch, launch.start, launch.end)


def close_ups(launch: Launch) -> list[Timeline]:
    """Consecutive parts with few enough faults to tell apart; none if the whole will do."""
    stride = max(FAULTS_PER_CLOSE_UP, math.ceil(len(launch.faults) / _MAX_CLOSE_UPS))
    cuts = [fault.time for fault in launch.faults[stride::stride]]
    parts = zip([launch.start, *cuts], [*cuts, launch.end], strict=True)
    return [Timeline(launch, start, end) for start, end in parts if start < end] if cuts else []
