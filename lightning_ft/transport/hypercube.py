"""Who talks to whom in a group without a full mesh: each rank to at most log2(N) + 1 others.

The ranks below the largest power of two are the corners of a hypercube, and neighbours differ in one bit. Each further
rank is the guest of one corner.
"""


def corners(size: int) -> int:
    return 1 << (size.bit_length() - 1)


def neighbours(corner: int, size: int) -> list[int]:
    """One for each dimension, the lowest bit first."""
    return [corner ^ (1 << bit) for bit in range(size.bit_length() - 1)]


def companion(rank: int, size: int) -> int | None:
    """A guest's corner, or a corner's guest if it has one."""
    other = rank ^ corners(size)
    return other if other < size else None


def route(source: int, target: int, size: int) -> list[int]:
    """The ranks on the way, both ends included. The routes from one source form a tree."""
    if source == target:
        return [source]
    count = corners(size)
    stops = [source, source % count]
    for bit in range(size.bit_length() - 1):
        stops.append(stops[-1] ^ ((source ^ target) & (1 << bit)))
    return list(dict.fromkeys([*stops, target]))
