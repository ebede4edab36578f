"""Carries on a log that can be read back, without writing again what it holds."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from contextlib import suppress
from enum import Enum
from pathlib import Path
from typing import NamedTuple, Protocol

# A lost leader may have contributed to two rounds that its successor has not completed.
_KEPT = 3
_SIZE = 256
# A lost leader may have completed one round more than its successor, and logged until the one after that.
_ROUNDS_AHEAD = 2


class Row(NamedTuple):
    step: float
    keys: Hashable
    values: Hashable


class Verdict(Enum):
    NEW = "the log lacks this row"
    WRITTEN = "the log has this row"
    CHANGED = "the log has one row for this step and these keys, with other values"


class Overlap:
    """Recognises the rows that a lost leader or an earlier attempt has written.

    Each accounts for one logged row, since a program may log the same keys twice at a step.
    """

    def __init__(self, rows: Iterable[Row] = (), *, compare_values: bool = False) -> None:
        """Without `compare_values`, step and keys decide: members log the same rows, but a timing in them differs."""
        self._compare_values = compare_values
        self._rows: dict[tuple[float, Hashable], Counter[Hashable]] = defaultdict(Counter)
        for row in rows:
            self._rows[row.step, row.keys][row.values if compare_values else None] += 1
        self._unique = {key for key, values in self._rows.items() if values.total() == 1}
        self.last_step = max((step for step, _ in self._rows), default=-1)

    def __bool__(self) -> bool:
        return bool(self._rows)

    def judge(self, row: Row) -> Verdict:
        key, values = (row.step, row.keys), row.values if self._compare_values else None
        written = self._rows.get(key)
        if written is None:
            return Verdict.NEW
        if written[values]:
            written[values] -= 1
            if not written.total():
                del self._rows[key]
            return Verdict.WRITTEN
        if key in self._unique:
            del self._rows[key]
            return Verdict.CHANGED
        return Verdict.NEW


def tells_rows_apart(key: str) -> bool:
    """The strategy's own figures differ when a step is redone, and the row is still the same one."""
    return not key.startswith("ft/")


class Marks:
    """How far a log had got at each of the last rounds, in a small file that the next leader reads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marks: dict[int, float] = {}
        self._descriptor: int | None = None

    def load(self, completed_rounds: int) -> float | None:
        """The position at the last completed round, if a leader has marked one."""
        try:
            marks = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        self._marks = {round_: position for round_, position in marks if round_ <= completed_rounds}
        return self._marks[max(self._marks)] if self._marks else None

    def add(self, round_: int, position: float) -> None:
        self._marks = dict(sorted((self._marks | {round_: position}).items())[-_KEPT:])
        # With an older mark or none, the next leader merely looks further back. The event log reports this disk.
        with suppress(OSError):
            if self._descriptor is None:
                self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
            # One small write of a fixed size, which a kill cannot tear.
            os.pwrite(self._descriptor, json.dumps(list(self._marks.items())).encode().ljust(_SIZE), 0)

    def remove(self) -> None:
        descriptor, self._descriptor, self._marks = self._descriptor, None, {}
        with suppress(OSError):
            self._path.unlink()
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)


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

    def lead(self, rounds: int, *, fresh: bool, first: bool) -> None:
        self._log.open(fresh=fresh)
        position = self._marks.load(rounds)
        if position is not None:
            self._overlap, self._last_round = Overlap(self._log.rows_after(position)), rounds + _ROUNDS_AHEAD
            self._log.skip(self._overlap)
        elif not first:
            self.expect_repeats()
        self.flush(rounds)

    def expect_repeats(self) -> None:
        """The log may reach beyond the step that this attempt began at, and so hold rows that are yet to come."""
        self._marks.remove()
        self._overlap, self._last_round = Overlap(self._log.rows_after(0), compare_values=True), None
        self._log.skip(self._overlap)
        self._unmarked = True

    def before_round(self, rounds: int, step: int) -> bool:
        """Returns whether a mark is due, even if nothing has been logged."""
        if self._overlap and self._has_caught_up(rounds, step):
            self._overlap = Overlap()
            self._log.skip(self._overlap)
        return self._unmarked and not self._overlap

    def close(self) -> None:
        try:
            self._log.flush()
        finally:
            self._marks.remove()
            self._unmarked = False

    def flush(self, round_: int) -> None:
        position, self._unmarked = self._log.flush(), bool(self._overlap)
        if not self._overlap:
            self._marks.add(round_, position)

    def _has_caught_up(self, rounds: int, step: int) -> bool:
        # An epoch's last rows carry the number of the step before.
        return step > self._overlap.last_step + 1 if self._last_round is None else rounds >= self._last_round
