"""Learns for how long a replica may stand still within a step. Pure: the caller says what it has seen, and the time."""

from typing import NamedTuple

FLOOR_S = 40.0
"""Above the hiccups of a healthy machine, however short its steps."""
_STEPS = 10
_MARGIN = 2
_MEMORY = 1000
"""A pause is remembered for this many times its length. So false alarms cost about a thousandth of a run's time, and
a long run's real hangs do not add up to a useless limit."""


class _Pause(NamedTuple):
    seconds: float
    forgotten_at: float


class StepLimit:
    """One for a machine, so a replacement gets what was learnt from its predecessor."""

    def __init__(self, given_s: float | None, allowance_s: float) -> None:
        """`given_s` replaces what is learnt. `allowance_s` is the least that a first step gets on top."""
        self.is_learnt = given_s is None
        self._given_s = given_s
        self._allowance_s = allowance_s
        self._now = 0.0
        self._pauses: list[_Pause] = []
        """Each is shorter and younger than the one before."""

    def seconds(self, step_s: float, new_views: int) -> float:
        """`step_s`: the time of a usual step, or 0 before the first has ended, which has no limit.

        `new_views`: those since its last whole step. Each adds time, so a slow batch cannot fell all who take it over.
        """
        if not step_s:
            return float("inf")
        longest_s = next((pause.seconds for pause in self._pauses if pause.forgotten_at > self._now), 0.0)
        usual_s = self._given_s or max(FLOOR_S, _STEPS * step_s, _MARGIN * longest_s)
        return usual_s + new_views * self._allowance_s

    def pass_time(self, elapsed_s: float) -> None:
        self._now += elapsed_s

    def note_pause(self, seconds: float, *, in_first_step: bool) -> None:
        """Also one that ended with a drop. It may have been harmless, and then it will come again."""
        if in_first_step:
            self._allowance_s = max(self._allowance_s, _MARGIN * seconds)
        elif _MARGIN * seconds > FLOOR_S:
            longer = [pause for pause in self._pauses if pause.seconds > seconds and pause.forgotten_at > self._now]
            self._pauses = [*longer, _Pause(seconds, self._now + _MEMORY * seconds)]
