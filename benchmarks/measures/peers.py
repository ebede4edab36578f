"""Keeps a peer's absence or failure from costing our own figures."""

import sys
from collections.abc import Callable, Generator
from typing import TypeVar

from benchmarks.findings import Row
from benchmarks.jobs import Job, JobFailed, Unavailable

T = TypeVar("T")


def attempt(label: str, peer: Job, measure: Callable[[Job], T]) -> Generator[Row, None, T | None]:
    """`result = yield from attempt(...)` gives the result, or yields a row that says why there is none."""
    try:
        return measure(peer)
    except (Unavailable, JobFailed) as error:
        if isinstance(error, JobFailed):
            print(error, file=sys.stderr)
        yield Row(f"{label}, {peer.name}", None, detail=str(error).splitlines()[0])
        return None
