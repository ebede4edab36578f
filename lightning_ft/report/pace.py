"""What the slower steps have cost while a replica was away, beside the pace that the run keeps with all of them."""

import statistics
from bisect import bisect_left, bisect_right
from collections import Counter
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

_STEPS_FOR_A_PACE = 10
_STEPS_FOR_A_MEDIAN = 3
_MOST_STEPS_AWAY_FOR_EACH = 2

_Kind = Literal["healthy", "away", "other"]


class _Mark(NamedTuple):
    time: float
    step: int
    kind: _Kind
    """Of the stretch that begins here."""


class Pace:
    """Cuts a launch into stretches, each with its time and its committed steps."""

    def __init__(self) -> None:
        self._marks: list[_Mark] = []
        self._kind: _Kind = "other"
        self._has_trained = False
        """In this generation. Before that, the time goes into setting up."""
        self._admission: _Mark | None = None
        self._medians: list[tuple[int, float]] = []
        """The leader's figures for a healthy step, each with the steps that it had seen at most."""

    def regrouped(self, time: float, step: int, *, is_whole: bool) -> None:
        self._kind = "healthy" if is_whole else "away"
        self._mark(time, step)
        self._admission = self._marks[-1]

    def reached(self, time: float, step: int) -> None:
        self._has_trained = True
        self._mark(time, step)

    def healed(self, step: int) -> None:
        """The view may have been logged first by the joiner's machine, which did not know the step."""
        if self._marks and self._marks[-1] is self._admission:
            self._marks[-1] = self._admission._replace(step=step)

    def recovered(self, time: float, step: int, stall_s: float, healthy_s: float) -> None:
        """That step's excess is its stall, which is counted already."""
        self._go_back(time - stall_s - healthy_s, step - 1)
        self._medians.append((step - 1, healthy_s))

    def rolled_back(self, to_time: float, step: int) -> None:
        self._go_back(to_time, step)
        self._has_trained = False

    def ended(self) -> None:
        """Winding up says nothing of the pace."""
        if self._marks and self._marks[-1].kind == "healthy":
            self._marks[-1] = self._marks[-1]._replace(kind="other")

    def slower_seconds(self, wasted: list[tuple[float, float]]) -> float | None:
        """Beyond the periods that are `wasted` anyway. None if the log does not show the healthy pace."""
        steps: Counter[_Kind] = Counter()
        seconds = dict.fromkeys(("healthy", "away", "other"), 0.0)
        for (mark, before_s), (following, after_s) in pairwise(zip(self._marks, self._clock(wasted), strict=True)):
            steps[mark.kind] += following.step - mark.step
            seconds[mark.kind] += after_s - before_s
        medians = [step_s for seen, step_s in self._medians if seen >= min(steps["away"], _STEPS_FOR_A_MEDIAN)]
        # A mean over few steps would let one long pause among them excuse any number of slow ones.
        are_comparable = steps["healthy"] * _MOST_STEPS_AWAY_FOR_EACH >= steps["away"]
        if steps["away"] <= 0:
            step_s = 0.0
        elif steps["healthy"] >= _STEPS_FOR_A_PACE and (are_comparable or not medians):
            step_s = seconds["healthy"] / steps["healthy"]  # With its share of validations and checkpoints.
        elif medians:
            step_s = statistics.median(medians)
        else:
            return None
        return max(seconds["away"] - steps["away"] * step_s, 0.0)

    def _mark(self, time: float, step: int) -> None:
        """A machine without members may log a step of long ago."""
        step = max(step, self._marks[-1].step) if self._marks else step
        self._marks.append(_Mark(time, step, self._kind if self._has_trained else "other"))

    def _go_back(self, time: float, step: int) -> None:
        del self._marks[bisect_right(self._marks, time, key=lambda mark: mark.time) :]
        self._marks.append(_Mark(time, step, "other"))

    def _clock(self, wasted: list[tuple[float, float]]) -> list[float]:
        """The marks' times, on a clock that stands still in those periods."""
        totals = [0.0, *accumulate(until - since for since, until in wasted)]
        times = []
        for time, *_ in self._marks:
            begun = bisect_left(wasted, time, key=lambda period: period[0])
            times.append(time - totals[begun] + (max(wasted[begun - 1][1] - time, 0.0) if begun else 0.0))
        return times
