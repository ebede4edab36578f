"""Sums the shards' gradients across a view.

The ordered sum is a fixed binary tree over the shard numbers. Floating-point addition is not associative, so only a
fixed tree gives the same bits whoever computed which shard.
"""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_ft.collectives.group import Channel

Block = tuple[int, int]
"""The shards under one node of the tree: from the first number up to, but without, the second."""


def halves(block: Block) -> tuple[Block, Block]:
    first, end = block
    middle = first + (1 << ((end - first - 1).bit_length() - 1))
    return (first, middle), (middle, end)


class PartialSums:
    """The gradients that one member has computed, each a list of flat tensors (one for each dtype).

    Siblings in the tree are added at once, so a member that takes over a run of shards holds few copies.
    """

    def __init__(self, size: int, allocate: Callable[[], list[Tensor]]) -> None:
        self.size = size
        self.blocks: dict[Block, list[Tensor]] = {}
        self._allocate = allocate
        self._spare: list[Tensor] | None = None

    def __contains__(self, shard: int) -> bool:
        return any(first <= shard < end for first, end in self.blocks)

    def add(self, shard: int, fill: Callable[[list[Tensor]], None]) -> None:
        flats, self._spare = self._spare or self._allocate(), None
        fill(flats)
        self.blocks[shard, shard + 1] = flats
        self._merge_towards(shard, (0, self.size))

    def clear(self) -> None:
        # Reusing one buffer spares the healthy step its page faults.
        self._spare = next(iter(self.blocks.values()), self._spare)
        self.blocks = {}

    def _merge_towards(self, shard: int, block: Block) -> None:
        if block in self.blocks:
            return
        left, right = halves(block)
        self._merge_towards(shard, left if shard < left[1] else right)
        if left in self.blocks and right in self.blocks:
            self.blocks[block] = self.blocks.pop(left)
            for total, addend in zip(self.blocks[block], self.blocks.pop(right), strict=True):
                total.add_(addend)


class Reducer:
    """Sums out of place, so that local results survive a failure.

    An abandoned collective may go on writing into its buffers. Use a `Reducer` with one process group only.
    """

    def __init__(self, totals: list[Tensor], *, ordered: bool) -> None:
        self.totals = totals
        self._own_references = [_references(total) for total in totals]
        self._ordered = ordered
        self._inboxes: dict[tuple[int, int], Tensor] = {}

    @property
    def totals_are_in_use(self) -> bool:
        """Whether somebody has kept a view of the last sum, as an optimizer may of the previous gradient."""
        return [_references(total) for total in self.totals] != self._own_references

    def reduce(
        self, channel: Channel, size: int, own: Mapping[Block, list[Tensor]], holdings: Sequence[Sequence[Block]]
    ) -> None:
        """Fills `totals`. `holdings` lists each rank's blocks in ascending order; shards in none are left out."""
        for index, total in enumerate(self.totals):
            flats = {block: own[block][index] for block in holdings[channel.rank]}
            if self._ordered:
                self._reduce_ordered(channel, size, index, flats, holdings)
            else:
                _sum_into(total, size, flats, disposable=set())
                channel.all_reduce(total)

    def _reduce_ordered(
        self, channel: Channel, size: int, index: int, own: Mapping[Block, Tensor], holdings: Sequence[Sequence[Block]]
    ) -> None:
        """Each rank receives one slice of every block, sums these, and sends that slice of the total to all."""
        totals = self.totals[index].tensor_split(channel.size)
        mine = totals[channel.rank]
        peers = [rank for rank in range(channel.size) if rank != channel.rank]
        slices = {block: flat.tensor_split(channel.size) for block, flat in own.items()}
        remote = [(peer, block) for peer in peers for block in holdings[peer]]
        received = {block: self._inbox(index, number, mine) for number, (_, block) in enumerate(remote)}
        channel.transfer(
            sends=[(peer, parts[peer]) for peer in peers for parts in slices.values()],
            receives=[(peer, received[block]) for peer, block in remote],
        )
        local = {block: parts[channel.rank] for block, parts in slices.items()}
        _sum_into(mine, size, local | received, disposable=set(received))
        channel.transfer(sends=[(peer, mine) for peer in peers], receives=[(peer, totals[peer]) for peer in peers])

    def _inbox(self, index: int, number: int, like: Tensor) -> Tensor:
        if (index, number) not in self._inboxes:
            self._inboxes[index, number] = torch.empty_like(like)
        return self._inboxes[index, number]


def _references(tensor: Tensor) -> int:
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def _sum_into(out: Tensor, size: int, pieces: Mapping[Block, Tensor], disposable: set[Block]) -> None:
    """Sums `pieces` along the tree. Those in `disposable` may be overwritten."""

    def subtotal(block: Block, target: Tensor | None) -> tuple[Tensor, bool] | None:
        if block in pieces:
            return pieces[block], block in disposable
        if block[1] - block[0] == 1:
            return None
        left, right = (subtotal(half, None) for half in halves(block))
        if left is None or right is None:
            return left or right
        if target is None:
            target = next((tensor for tensor, writable in (left, right) if writable), None)
        return torch.add(left[0], right[0], out=target), True

    total = subtotal((0, size), out)
    if total is None:
        out.zero_()
    elif total[0] is not out:
        out.copy_(total[0])
