"""Runs systems in turn, and keeps a peer's absence or failure from costing our own figures."""

import sys
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import TypeVar

from benchmarks.findings import Row
from benchmarks.jobs import Job, JobFailed, Unavailable

T = TypeVar("T")


def interleave(
    label: str,
    systems: Mapping[str, Callable[[], Job]],
    peers: Sequence[Callable[[], Job]],
    rounds: int,
    measure: Callable[[Job, int], T],
) -> Generator[Row, None, dict[str, list[T]]]:
    """Gives `measure` a new job of each in every round, with the round's number. Returns its results by name.

    The order alternates, so that a drift of the machine favours none. A peer that fails is left out from then on, with
    a row that says why.
    """
    running = {**systems, **{peer().name: peer for peer in peers}}
    results: dict[str, list[T]] = {name: [] for name in running}
    for number in range(rounds):
        for name in list(running)[:: -1 if number % 2 else 1]:
            try:
                results[name].append(measure(running[name](), number))
            except (Unavailable, JobFailed) as error:
                if name in systems:
                    raise
                if isinstance(error, JobFailed):
                    print(error, file=sys.stderr)
                yield Row(f"{label}, {name}", None, detail=str(error).splitlines()[0])
                del running[name]
    return {name: each for name, each in results.items() if each}
