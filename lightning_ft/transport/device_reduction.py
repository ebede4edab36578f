"""Sums the shards' gradients on GPUs, with the bits of `reduction.py`, in no more memory than DDP's buckets take.

The part of a total that is not yet filled is the inbox, and what is sent leaves from where it lies.
"""

import itertools
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from lightning_ft.transport.buckets import ALIGNMENT, Buckets
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.reduction import Holdings, Subtree, Sums, scale, sum_into


class DeviceReducer:
    """For one attempt at a step. Like `Reducer`, it sums out of place, so that local results survive a failure."""

    def __init__(self, buckets: Buckets, device: torch.device, shards: int, *, ordered: bool) -> None:
        self.totals: dict[int, Tensor] = {}
        self._buckets = buckets
        self._device = device
        self._shards = shards
        self._ordered = ordered

    def reserve(self, indices: Iterable[int], pieces: int = 0) -> None:
        """Before these totals are summed. `pieces`: how many the ranks hold in all, if more than there are shards."""
        for index in indices:
            self.totals.pop(index, None)  # first, to make room
            self.totals[index] = self._buckets.allocate(index, self._device, max(self._shards, pieces) * ALIGNMENT)

    def reduce(self, group: DeviceGroup | None, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> None:
        """As `Reducer.reduce`. Those of `own` that are parked on the host pass through the device one at a time."""
        for index, factor in factors.items():
            room, pieces = self.totals[index], {subtree: flats[index] for subtree, flats in own.items()}
            first, *others = pieces.values()
            total = room[: len(first)]
            if group is not None and self._ordered:
                start = 0
                while start < len(total):
                    start = self._sum_own_share(group, room, start, pieces, holdings, factor)
                # Each element is zero on all ranks but one, so as integers this gathers the shares where they belong.
                group.all_reduce(total.view(torch.int32))
                continue
            if others or first.device != total.device:
                first = total.copy_(first)
                for other in others:
                    total.add_(other.to(total.device))
            scale(first, factor, total)
            if group is not None:
                group.all_reduce(torch.view_as_real(total) if total.is_complex() else total)

    def _sum_own_share(
        self, group: DeviceGroup, room: Tensor, start: int, own: Mapping[Subtree, Tensor], held: Holdings, factor: float
    ) -> int:
        """Of as long a stretch from `start` as fits, whose other shares it zeroes. Returns where that ends.

        Everything fits at once unless a rank holds several subtrees.
        """
        length, rank = len(next(iter(own.values()))), group.rank
        wanted = -(-(length - start) // (group.size * ALIGNMENT))
        share = ALIGNMENT * min(wanted, (len(room) - start) // (sum(map(len, held)) * ALIGNMENT))
        edges = [min(start + each * share, length) for each in range(group.size + 1)]
        counts = [stop - first for first, stop in itertools.pairwise(edges)]
        received: dict[Subtree, Tensor] = {}
        for layer in itertools.zip_longest(*held):
            subtrees, sent = [subtree for subtree in layer if subtree is not None], layer[rank]
            inbox = room[start + len(received) * counts[rank] :][: len(subtrees) * counts[rank]]
            group.all_to_all(
                inbox,
                room[:0] if sent is None else own[sent][start : edges[-1]].to(room.device),
                [0 if subtree is None else counts[rank] for subtree in layer],
                [0 if sent is None else count for count in counts],
            )
            received.update(zip(subtrees, inbox.view(len(subtrees), counts[rank]), strict=True))
        result = next(iter(received.values()))  # It lies where rank 0's share does, and so overlaps no other.
        sum_into(result, self._shards, {}, received, factor)
        if rank:
            room[edges[rank] : edges[rank + 1]].copy_(result)
        room[start : edges[rank]].zero_()
        room[edges[rank + 1] : edges[-1]].zero_()
        return edges[-1]
