"""Recognises rows that a log holds already, because a lost leader or an earlier attempt wrote them."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from enum import Enum
from typing import NamedTuple


class Row(NamedTuple):
    step: float
    keys: Hashable
    values: Hashable


class Verdict(Enum):
    NEW = "the log lacks this row"
    WRITTEN = "the log has this row"
    CHANGED = "the log has one row for this step and these keys, with other values"


class Overlap:
    """Each written row accounts for one logged row, since a program may log the same keys twice at a step."""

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
