"""Tells accidents, which a replacement cures, from bugs, which it does not. Pure functions of recent failures."""

from collections import Counter
from collections.abc import Sequence

from lightning_ft.membership.records import Ending, Failure

_MOST_CRASHES = 3


def recurring_failure(failures: Sequence[Failure]) -> Ending | None:
    firsts: dict[object, Failure] = {}
    crashes: Counter[object] = Counter()
    for failure in failures:
        if failure.fatal:
            name, _, _ = failure.cause.partition(":")
            message = f"Replica {failure.slot} raised:\n\n{failure.traceback}"
            return Ending("failed", message, name, failure=failure.id)
        key = failure.location, failure.origin
        if failure.traceback is None:
            crashes[failure.location] += 1
            if crashes[failure.location] >= _MOST_CRASHES:
                message = (
                    f"{_MOST_CRASHES} replicas crashed or stalled at {failure.location}; the last: {failure.cause}. "
                    "Check that batch and the code that handles it, or raise stall_timeout if it is merely slow."
                )
                return Ending("failed", message, "ReplicaFailed")
        elif failure.origin and (first := firsts.setdefault(key, failure)) is not failure:
            return _bug(f"The same exception was raised twice at {failure.location}", first)
    by_leaders = [failure for failure in failures if failure.led and failure.origin]
    for origin, count in Counter(failure.origin for failure in by_leaders).most_common(1):
        if count >= _MOST_CRASHES:
            first = next(failure for failure in by_leaders if failure.origin == origin)
            return _bug(f"The same exception was raised by {count} leaders, one soon after another", first)
    return None


def common_failure(failures: Sequence[Failure], step: int, *, can_restart: bool) -> Ending | None:
    """An ordinary bug raises in every replica at once, each on its own shard, so no location fails twice."""
    recent = [failure for failure in failures if failure.traceback is not None and failure.location.step == step]
    origins = Counter(failure.origin for failure in recent if failure.origin)
    if recent and (not can_restart or max(origins.values(), default=0) > 1):
        return _bug(f"No replica got past step {step}", recent[0])
    return None


def _bug(finding: str, failure: Failure) -> Ending:
    message = f"{finding}, so replacing replicas will not help. Replica {failure.slot}:\n\n{failure.traceback}"
    return Ending("failed", message, "ReplicaFailed")
