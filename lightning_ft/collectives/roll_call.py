"""The words for ranks that did not arrive."""

from collections.abc import Iterable
from itertools import groupby


def describe_absence(
    missing: Iterable[int],
    present: Iterable[int],
    timeout: float,
    hosts: Iterable[str] = (),
    setting: str = "pre_barrier_timeout",
) -> str:
    """The message of a `PreBarrierTimeout`. `hosts` are those of the present ranks, `setting` names the timeout."""
    absent, arrived, names = set(missing), set(present), sorted(set(hosts))
    where = f" ({'host' if len(names) == 1 else 'hosts'} {', '.join(names)})" if names else ""
    logs = "that rank's log" if len(absent) == 1 else "those ranks' logs"
    return (
        f"{len(absent)} of {len(absent | arrived)} ranks did not arrive within {timeout:g} s: {format_ranks(absent)}. "
        f"Present: {format_ranks(arrived)}{where}.\nCheck {logs}, or raise {setting}."
    )


def format_ranks(ranks: Iterable[int]) -> str:
    """Writes runs of three or more as ranges: "0-4, 6, 7"."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(ranks))), key=lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ", ".join(parts) or "none"
