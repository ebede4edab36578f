"""Sends tensors from one rank to some others, over the connections that the group has anyway.

Without a full mesh, the ranks on the way pass them on, holding one batch at a time.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ft.transport.channel import Channel

_BATCH_BYTES = 64 << 20
"""Each costs a round trip, and as much memory on a rank that passes it on or stages it for a GPU."""


class Parcel(NamedTuple):
    """What every rank knows of one flat tensor."""

    dtype: torch.dtype
    length: int
    receivers: frozenset[int]


def multicast(
    channel: Channel,
    source: int,
    parcels: Sequence[Parcel],
    tensors: Mapping[int, Tensor],
    on_piece: Callable[[Tensor], None] = lambda piece: None,
) -> None:
    """Every rank calls it. `tensors` are those that this one sends or fills, by their index in `parcels`.

    `on_piece` sees them stretch by stretch, cut alike on every rank, while they travel on.
    """
    hops = functools.cache(functools.partial(_hops, channel, source))
    for batch in _batches(parcels):
        sends, receives, own = [], [], []
        for index, start, stop in batch:
            senders, takers = hops(parcels[index].receivers)
            if index in tensors:
                piece = tensors[index][start:stop]
                own.append(piece)
            elif senders:
                piece = torch.empty(stop - start, dtype=parcels[index].dtype)
            receives += [(peer, piece) for peer in senders]
            sends += [(peer, piece) for peer in takers]
        if receives:
            channel.transfer(receives=receives)
        if sends:
            channel.transfer(sends=sends)
        for piece in own:
            on_piece(piece)
        channel.confirm(list({peer for peer, _ in (*sends, *receives)}))


def _hops(channel: Channel, source: int, receivers: frozenset[int]) -> tuple[set[int], set[int]]:
    """From whom this rank gets a parcel (at most one), and to whom it gives it."""
    senders, takers = set(), set()
    for receiver in receivers:
        route = channel.route(source, receiver)
        if channel.rank in route:
            stop = route.index(channel.rank)
            senders.update(route[:stop][-1:])
            takers.update(route[stop + 1 : stop + 2])
    return senders, takers


def _batches(parcels: Sequence[Parcel]) -> Iterator[list[tuple[int, int, int]]]:
    """Lists of (the parcel's index, start, stop)."""
    batch, room = [], _BATCH_BYTES
    for index, parcel in enumerate(parcels):
        start = 0
        while start < parcel.length:
            stop = min(start + max(room // parcel.dtype.itemsize, 1), parcel.length)
            batch.append((index, start, stop))
            room -= (stop - start) * parcel.dtype.itemsize
            start = stop
            if room <= 0:
                yield batch
                batch, room = [], _BATCH_BYTES
    if batch:
        yield batch
