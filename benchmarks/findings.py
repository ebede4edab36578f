"""What a measure finds, and how it is stored."""

import math
import statistics
from collections.abc import Iterator, Sequence

import msgspec

FORMAT_VERSION = 1
_CONFIDENCE = 0.95


class Row(msgspec.Struct, tag=True):
    label: str
    value: float | None
    """None if it was not measured; `detail` then says why."""
    unit: str = ""
    detail: str = ""
    target: str = ""
    met: bool | None = None
    limit: float | None = None
    interval: tuple[float, float] | None = None
    samples: list[float] = []


class Plot(msgspec.Struct, tag=True):
    name: str
    x_label: str
    y_label: str
    lines: dict[str, list[tuple[float, float]]]


Findings = Iterator[Row | Plot]


class Outcome(msgspec.Struct):
    """One run of one measure."""

    findings: list[Row | Plot]
    busy: bool
    """Whether other programs were using the processors just before it."""
    seconds: float = 0.0
    error: str | None = None

    @property
    def rows(self) -> list[Row]:
        return [finding for finding in self.findings if isinstance(finding, Row)]


class Results(msgspec.Struct):
    effort: str
    machine: str
    outcomes: dict[str, Outcome]
    v: int = FORMAT_VERSION


def median_of(label: str, samples: Sequence[float], unit: str, detail: str = "") -> Row:
    median = statistics.median(samples)
    return Row(label, median, unit, detail, interval=median_interval(samples), samples=list(samples))


def at_most(limit: float, row: Row) -> Row:
    met = row.value is not None and row.value <= limit
    return msgspec.structs.replace(row, target=f"at most {limit:.3g}", met=met, limit=limit)


def at_least(limit: float, row: Row) -> Row:
    met = row.value is not None and row.value >= limit
    return msgspec.structs.replace(row, target=f"at least {limit:.3g}", met=met)


def median_interval(samples: Sequence[float]) -> tuple[float, float] | None:
    """Holds the true median with 95% confidence or more, whatever the distribution. That takes six samples."""
    ordered, count = sorted(samples), len(samples)
    interval, chance_below = None, 0.0
    for trimmed in range(count // 2):
        chance_below += math.comb(count, trimmed) / 2**count
        if 2 * chance_below <= 1 - _CONFIDENCE:
            interval = (ordered[trimmed], ordered[-1 - trimmed])
    return interval
