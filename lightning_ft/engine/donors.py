"""Who sends which piece of a state. The donors get equal shares, since each may have a link of its own."""

from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from lightning_ft.membership.views import View
from lightning_ft.transport.packing import Layout

_MOST_DONORS = 4
"""More would only queue at the joiner's link."""
_PIECE_BYTES = 16 << 20
"""Each has a digest, and is sent again if a follower's differs."""


class Piece(NamedTuple):
    """A stretch of one tensor's memory, in elements."""

    tensor: int
    start: int
    stop: int
    donor: int


def choose_donors(view: View) -> list[int]:
    """The leader comes first. The others are far apart, since neighbouring slots share a machine."""
    joiners = set(view.joiners)
    healed = [slot for slot in view.slots if slot not in joiners]
    count, first = min(len(healed), _MOST_DONORS), healed.index(view.leader)
    return [healed[(first + number * len(healed) // count) % len(healed)] for number in range(count)]


def share_out(layouts: Sequence[Layout], common: Collection[int], donors: Sequence[int]) -> list[Piece]:
    """Only the tensors in `common` may come from followers. They get the first, the weights, which were audited."""
    leader, *followers = donors
    total = sum(layout.nbytes for layout in layouts)
    share = min(total // len(donors), sum(layouts[index].nbytes for index in common) // max(len(followers), 1))
    pieces: list[Piece] = []
    given = 0
    for index, layout in enumerate(layouts):
        start, itemsize = 0, layout.dtype.itemsize
        while index in common and start < layout.length and given < share * len(followers):
            stop = min(start + -(-(share - given % share) // itemsize), layout.length)
            pieces += _cut(Piece(index, start, stop, followers[given // share]), itemsize)
            given += (stop - start) * itemsize
            start = stop
        pieces += _cut(Piece(index, start, layout.length, leader), itemsize)
    return pieces


def _cut(whole: Piece, itemsize: int) -> Iterator[Piece]:
    length = _PIECE_BYTES // itemsize
    for start in range(whole.start, whole.stop, length):
        yield Piece(whole.tensor, start, min(start + length, whole.stop), whole.donor)
