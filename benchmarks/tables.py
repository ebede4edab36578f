"""The results as a table, for a terminal or for results.md."""

from benchmarks.findings import Outcome, Results, Row

_HEADINGS = ("Measure", "Result", "Target", "Verdict", "Detail")
_TEXT_WIDTHS = (66, 34, 22, 12, 0)


def text_heading(results: Results) -> str:
    return f"{results.effort} run on {results.machine}\n\n{_text_line(_HEADINGS)}"


def text_rows(name: str, outcome: Outcome) -> str:
    title = f"-- {name} ({outcome.seconds:.0f} s{', ON A BUSY MACHINE' if outcome.busy else ''})"
    return "\n".join([title, *map(_text_line, _cells(name, outcome))])


def markdown(results: Results) -> str:
    rows = [_HEADINGS, ("---",) * len(_HEADINGS)]
    for name, outcome in results.outcomes.items():
        rows += [(label + (" (busy machine)" if outcome.busy else ""), *rest) for label, *rest in _cells(name, outcome)]
    table = "\n".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |" for row in rows)
    return f"A {results.effort} run on {results.machine}.\n\n{table}\n"


def _text_line(cells: tuple[str, ...]) -> str:
    return " ".join(cell.ljust(width) for cell, width in zip(cells, _TEXT_WIDTHS, strict=True)).rstrip()


def _cells(name: str, outcome: Outcome) -> list[tuple[str, ...]]:
    verdicts = {True: "met", False: "MISSED", None: ""}
    cells: list[tuple[str, ...]] = [
        (row.label, _result(row), row.target, verdicts[row.met], row.detail) for row in outcome.rows
    ]
    return cells + ([(name, "", "", "FAILED", outcome.error)] if outcome.error else [])


def _result(row: Row) -> str:
    if row.value is None:
        return "not measured"
    interval = f" ({_number(row.interval[0])} to {_number(row.interval[1])})" if row.interval else ""
    return f"{_number(row.value)} {row.unit}".rstrip() + interval


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
