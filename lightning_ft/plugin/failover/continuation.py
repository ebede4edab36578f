"""Carries on a log that can be read back, without writing again what it holds."""

from collections.abc import Iterable
from pathlib import Path
from typing import Protocol

from lightning_ft.plugin.failover.marks import Marks
from lightning_ft.plugin.failover.overlap import Overlap, Row

# A lost leader may have completed one round more than its successor, and logged until the one after that.
_ROUNDS_AHEAD = 2


class ReadableLog(Protocol):
    def open(self, *, fresh: bool) -> None: ...

    def rows_after(self, position: float) -> Iterable[Row]: ...

    def skip(self, overlap: Overlap) -> None: ...

    def flush(self) -> float:
        """Returns the position of the log's end."""


class Continuation:
    """No mark is made while rows are being skipped, so that a further leader looks at least as far back."""

    def __init__(self, log: ReadableLog, marks: Path) -> None:
        self._log = log
        self._marks = Marks(marks)
        self._overlap = Overlap()
        self._last_round: int | None = None
        self._unmarked = False

    def take_over(self, rounds: int, *, fresh: bool, first: bool) -> None:
        self._log.open(fresh=fresh)
        position = self._marks.load(rounds)
        if position is not None:
            self._overlap, self._last_round = Overlap(self._log.rows_after(position)), rounds + _ROUNDS_AHEAD
            self._log.skip(self._overlap)
        elif not first:
            self.expect_repeats()
        self._flush(rounds)

    def expect_repeats(self) -> None:
        """The log may reach beyond the step that this attempt began at, and so hold rows that are yet to come."""
        self._marks.remove()
        self._overlap, self._last_round = Overlap(self._log.rows_after(0), compare_values=True), None
        self._log.skip(self._overlap)
        self._unmarked = True

    def before_round(self, rounds: int, step: int, *, dirty: bool) -> None:
        if self._overlap and self._has_caught_up(rounds, step):
            self._overlap = Overlap()
            self._log.skip(self._overlap)
        if dirty or (self._unmarked and not self._overlap):
            self._flush(rounds + 1)

    def close(self) -> None:
        self._log.flush()
        self._marks.remove()
        self._unmarked = False

    def _flush(self, round_: int) -> None:
        position, self._unmarked = self._log.flush(), bool(self._overlap)
        if not self._overlap:
            self._marks.add(round_, position)

    def _has_caught_up(self, rounds: int, step: int) -> bool:
        # An epoch's last rows carry the number of the step before.
        return step > self._overlap.last_step + 1 if self._last_round is None else rounds >= self._last_round
