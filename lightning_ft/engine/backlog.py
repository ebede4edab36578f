"""The elastic policy's account of batches that a step went without. Every member keeps the same one."""

from collections.abc import Iterable, Sequence

Window = tuple[int, tuple[int, ...]]
"""A shard, and the positions of the batches that it owed to one optimizer step."""

_GOLDEN_RATIO = 0.6180339887498949
"""The fractional parts of its multiples are spread evenly over any run of steps."""


class Backlog:
    """Spreads the missed batches over the members, and over the steps that are left in the epoch."""

    def __init__(self, windows: Iterable[Window] = ()) -> None:
        self.windows = list(windows)

    def share_of(self, slot: int, members: Sequence[int], steps_left: int, turn: int) -> list[Window]:
        """What `slot` makes up in this step, one of `steps_left` in the epoch. `turn` rotates the extra work."""
        # Rounding the rate up would slow every step of an outage, and rounding it down would leave all to the end.
        due = self.windows[: int(len(self.windows) / max(steps_left, 1) + turn * _GOLDEN_RATIO % 1)]
        return [window for number, window in enumerate(due) if members[(turn + number) % len(members)] == slot]

    def settle(self, made_up: Iterable[Window], missed: Iterable[Window]) -> None:
        done = set(made_up)
        self.windows = [window for window in self.windows if window not in done] + list(missed)

    def give_up(self) -> list[Window]:
        windows, self.windows = self.windows, []
        return windows
