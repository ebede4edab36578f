"""Sums the shards' gradients across a view.

The ordered sum is a fixed binary tree over the shard numbers. Floating-point addition is not associative, so only a
fixed tree gives the same bits whoever computed which shard. Where several members have computed a shard's accumulated
batches, its leaf is a chain, which adds their parts one after the other as autograd does.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ft.transport import memory
from lightning_ft.transport.channel import Channel

Subtree = tuple[int, ...]
"""The shards under one node of the tree: from the first number up to, but without, the second.

A third number makes it a part of one shard, and is its place in that shard's chain.
"""

Flats = Sequence[Tensor] | Mapping[int, Tensor]
Sums = Mapping[Subtree, Flats]
_Pieces = Mapping[Subtree, Tensor]
_Subtotal = tuple[Tensor, bool] | None
"""The sum of some pieces, if there are any, and whether it may be overwritten."""
Holdings = Sequence[Sequence[Subtree]]

_ROUND_BYTES = 8 << 20
"""Little enough to be summed while it is still in the processor's cache."""

_LEAST_SHARE_BYTES = 1 << 20

_SWAP_WHOLE_BYTES = 1 << 20
"""Up to here, two ranks that each sum everything are faster than two that share the work in a further message."""


def halves(subtree: Subtree) -> tuple[Subtree, Subtree]:
    first, end = subtree
    middle = first + (1 << ((end - first - 1).bit_length() - 1))
    return (first, middle), (middle, end)


class PartialSums:
    """The gradients that one member has computed, each a list of flat tensors.

    Siblings in the tree are added at once, so a member that takes over a run of shards holds few copies.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.subtrees: dict[Subtree, list[Tensor]] = {}

    def add(self, shard: int, flats: list[Tensor]) -> None:
        """`flats` may be overwritten."""
        self.subtrees[shard, shard + 1] = flats
        self._merge_towards(shard, (0, self.size))

    def park(self) -> None:
        """Moves all to the host, in the lists that they are in, so that nobody keeps them on a device by those."""
        for flats in self.subtrees.values():
            flats[:] = [flat.cpu() for flat in flats]

    def _merge_towards(self, shard: int, subtree: Subtree) -> None:
        if subtree in self.subtrees:
            return
        left, right = halves(subtree)
        self._merge_towards(shard, left if shard < left[1] else right)
        if left in self.subtrees and right in self.subtrees:
            siblings = self.subtrees.pop(left), self.subtrees.pop(right)
            totals, addends = sorted(siblings, key=lambda flats: all(flat.is_cpu for flat in flats))  # parked ones last
            self.subtrees[subtree] = totals
            for total, addend in zip(totals, addends, strict=True):
                total.add_(addend.to(total.device))


class _Cut(NamedTuple):
    """A stretch of one of the flat tensors."""

    flat: int
    start: int
    stop: int

    def of(self, flats: Flats) -> Tensor:
        return flats[self.flat][self.start : self.stop]


class Reducer:
    """Sums on the host, and out of place, so that local results survive a failure.

    An abandoned collective may go on writing into its buffers. Use a `Reducer` with one process group only.
    """

    def __init__(self, totals: list[Tensor], shards: int, *, ordered: bool, in_place: bool = False) -> None:
        """`in_place`: `totals` are those of one of this rank's subtrees, which a failure then spoils."""
        self.totals = totals
        self.in_place = in_place
        self._own_references = [memory.references(total) for total in totals]
        self._shards = shards
        self._ordered = ordered
        self._rounds: tuple[Sequence[int], list[list[list[_Cut]]]] = (), []
        self._inboxes: dict[int, Tensor] = {}

    @property
    def totals_are_in_use(self) -> bool:
        """Whether somebody has kept a view of the last sum, as an optimizer may of the previous gradient."""
        return [memory.references(total) for total in self.totals] != self._own_references

    def reduce(self, channel: Channel, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> None:
        """Fills those of `totals` that have a factor with their sums times it. Change none until the next all-gather.

        `holdings` lists each rank's subtrees in ascending order; shards in none are left out.
        """
        if self._ordered and channel.size > 1:
            self._reduce_ordered(channel, own, holdings, factors)
            return
        for index, factor in factors.items():
            total = self.totals[index]
            sum_into(total, self._shards, {subtree: flats[index] for subtree, flats in own.items()}, {}, factor)
            channel.all_reduce(torch.view_as_real(total) if total.is_complex() else total)

    def _reduce_ordered(self, channel: Channel, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> None:
        """In each round a rank receives its share of every subtree and sums these. The sums travel with the next."""
        rank = channel.rank
        peers = [peer for peer in range(channel.size) if peer != rank]
        remote = [(peer, subtree) for peer in peers for subtree in holdings[peer]]
        totals = {index: self.totals[index] for index in factors}
        swaps_whole = channel.size == 2 and sum(total.nbytes for total in totals.values()) <= _SWAP_WHOLE_BYTES
        swaps_whole &= not self.in_place  # What it sends may still be on its way as it sums.
        if self._rounds[0] != list(totals):
            whole = [_Cut(index, 0, len(total)) for index, total in totals.items()]
            self._rounds = list(totals), [[whole, whole]] if swaps_whole else self._deal(totals, channel.size)
        sends: list[tuple[int, Tensor]] = []
        receives: list[tuple[int, Tensor]] = []
        for shares in self._rounds[1]:
            inboxes = {subtree: self._inbox(number, shares[rank]) for number, (_, subtree) in enumerate(remote)}
            sends += [
                (peer, cut.of(own[subtree])) for peer in peers for subtree in holdings[rank] for cut in shares[peer]
            ]
            receives += [(peer, tensor) for peer, subtree in remote for tensor in inboxes[subtree]]
            channel.transfer(sends, receives)
            sums = [cut.of(self.totals) for cut in shares[rank]]
            for number, cut in enumerate(shares[rank]):
                local = {subtree: cut.of(flats) for subtree, flats in own.items()}
                received = {subtree: tensors[number] for subtree, tensors in inboxes.items()}
                sum_into(sums[number], self._shards, local, received, factors[cut.flat])
            if swaps_whole:
                return
            sends = [(peer, tensor) for peer in peers for tensor in sums]
            receives = [(peer, cut.of(self.totals)) for peer in peers for cut in shares[peer]]
        channel.transfer(sends, receives)

    def _deal(self, totals: Mapping[int, Tensor], ranks: int) -> list[list[list[_Cut]]]:
        """Cuts the totals into shares of about equal size: by round, and then by the rank that sums them."""
        round_bytes = max(_ROUND_BYTES, ranks * _LEAST_SHARE_BYTES)
        all_bytes = sum(total.nbytes for total in totals.values())
        count = max(-(-all_bytes // round_bytes), 1) * ranks
        share_bytes = max(-(-all_bytes // count), 1)
        shares: list[list[_Cut]] = [[] for _ in range(count)]
        position = 0
        for index, total in totals.items():
            start = 0
            while start < len(total):
                share, filled = divmod(position, share_bytes)
                stop = min(start - (filled - share_bytes) // total.itemsize, len(total))
                shares[share].append(_Cut(index, start, stop))
                position += (stop - start) * total.itemsize
                start = stop
        return [shares[first : first + ranks] for first in range(0, count, ranks)]

    def _inbox(self, number: int, share: Sequence[_Cut]) -> list[Tensor]:
        """Room for one subtree's part of a share. Every round uses the same memory."""
        sizes = [(cut.stop - cut.start) * self.totals[cut.flat].itemsize for cut in share]
        spans = [-(-size // 64) * 64 for size in sizes]  # aligned for any dtype
        if share and (number not in self._inboxes or len(self._inboxes[number]) < sum(spans)):
            self._inboxes[number] = torch.empty(sum(spans), dtype=torch.uint8, device="cpu")
        tensors, start = [], 0
        for cut, size, span in zip(share, sizes, spans, strict=True):
            tensors.append(self._inboxes[number][start : start + size].view(self.totals[cut.flat].dtype))
            start += span
        return tensors


def sum_into(out: Tensor, shards: int, kept: _Pieces, disposable: _Pieces, factor: float) -> None:
    """Sums the pieces along the tree, and scales the result. Those in `disposable` may be overwritten."""
    total = _subtotal((0, shards), kept, disposable, out)
    if total is None:
        out.zero_()
    else:
        scale(total[0], factor, out)


def scale(total: Tensor, factor: float, out: Tensor) -> None:
    if out.is_complex():
        # Scaling by a complex number would round, and spread NaNs, differently from one kernel to the next.
        torch.mul(torch.view_as_real(total), factor, out=torch.view_as_real(out))
    elif total is not out or factor != 1:
        torch.mul(total, factor, out=out)


def _subtotal(subtree: Subtree, kept: _Pieces, disposable: _Pieces, target: Tensor | None) -> _Subtotal:
    if subtree in kept or subtree in disposable:
        return (kept[subtree], False) if subtree in kept else (disposable[subtree], True)
    within = [each for pieces in (kept, disposable) for each in pieces if subtree[0] <= each[0] < subtree[1]]
    if not within:
        return None
    if subtree[1] - subtree[0] == 1:
        return functools.reduce(_add, (_subtotal(part, kept, disposable, None) for part in sorted(within)))
    left, right = (_subtotal(half, kept, disposable, None) for half in halves(subtree))
    return _add(left, right, target)


def _add(left: _Subtotal, right: _Subtotal, target: Tensor | None = None) -> _Subtotal:
    if left is None or right is None:
        return left or right
    if target is None:
        target = next((tensor for tensor, writable in (left, right) if writable), None)
    return torch.add(left[0], right[0], out=target), True
