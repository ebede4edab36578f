"""Replicas of several workers, each of which has a slot and holds a part of the model. Pure functions.

A replica's workers are *siblings*, and have consecutive slots. Those of the same index in their replicas are *twins*,
and hold the same part. A replica is *whole* with all its workers, and *broken* with only some.
"""

from collections import Counter
from collections.abc import Collection


def siblings_of(slot: int, workers: int) -> range:
    """With the slot itself."""
    return range(slot - slot % workers, slot - slot % workers + workers)


def twins_among(slots: Collection[int], slot: int, workers: int) -> list[int]:
    return [each for each in slots if each % workers == slot % workers]


def in_whole_replicas(slots: Collection[int], workers: int) -> list[int]:
    if workers == 1:
        return list(slots)
    counts = Counter(slot // workers for slot in slots)
    return [slot for slot in slots if counts[slot // workers] == workers]


def any_is_broken(slots: Collection[int], workers: int) -> bool:
    return workers > 1 and len(in_whole_replicas(slots, workers)) < len(slots)


def hold_every_part(slots: Collection[int], workers: int) -> bool:
    return len({slot % workers for slot in slots}) == workers


def name_of(slot: int, workers: int) -> str:
    """For the console, where a worker goes by its global rank."""
    return f"replica {slot}" if workers == 1 else f"worker {slot} of replica {slot // workers}"


def count_of(slots: int, workers: int) -> str:
    return f"{slots} replicas" if workers == 1 else f"{slots // workers} x {workers} workers"
