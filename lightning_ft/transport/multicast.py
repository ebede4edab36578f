"""Sends tensors from some ranks to others, over the connections that the group has anyway.

Without a full mesh, the ranks on the way pass them on, holding one batch at a time.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ft.transport.channel import Channel

_BATCH_BYTES = 64 << 20
"""Each costs a round trip, and as much memory on a rank that passes it on or stages it for a GPU."""

_Batch = list[tuple[int, int, int]]
"""Of (the parcel's index, start, stop)."""


class Parcel(NamedTuple):
    """What every rank knows of one flat tensor."""

    dtype: torch.dtype
    length: int
    source: int
    receivers: frozenset[int]


def multicast(
    channel: Channel,
    parcels: Sequence[Parcel],
    tensors: Mapping[int, Tensor],
    on_batch: Callable[[list[int]], object] = lambda indices: None,
    *,
    direct: bool = False,
) -> None:
    """Every rank calls it. `tensors` are those that this one sends or fills, by their index in `parcels`.

    A source that lacks one sends zeros. `on_batch` is told which parcels have arrived, or are leaving.
    With `direct`, nobody passes anything on, whatever connections that takes. Several sources need it.
    """
    hops = functools.cache(functools.partial(_hops, channel, direct))
    for batch in _batches(parcels):
        sends, receives = [], []
        for index, start, stop in batch:
            dtype, length, source, receivers = parcels[index]
            senders, takers = hops(source, receivers)
            if index in tensors:
                piece = tensors[index] if stop - start == length else tensors[index][start:stop]
            elif senders or takers:
                piece = (torch.empty if senders else torch.zeros)(stop - start, dtype=dtype)
            receives += [(peer, piece) for peer in senders]
            sends += [(peer, piece) for peer in takers]
        if receives:
            channel.transfer(receives=receives)
        if sends:
            channel.transfer(sends=sends)
        on_batch([index for index, _, stop in batch if stop == parcels[index].length])
        channel.confirm(list({peer for peer, _ in (*sends, *receives)}))


def _hops(channel: Channel, direct: bool, source: int, receivers: frozenset[int]) -> tuple[set[int], set[int]]:
    """From whom this rank gets a parcel (at most one), and to whom it gives it."""
    senders, takers = set(), set()
    for receiver in receivers:
        route = [source, receiver] if direct else channel.route(source, receiver)
        if channel.rank in route:
            stop = route.index(channel.rank)
            senders.update(route[:stop][-1:])
            takers.update(route[stop + 1 : stop + 2])
    return senders, takers


def _batches(parcels: Sequence[Parcel]) -> Iterator[_Batch]:
    """All sources have an equal part in each, so that they send at the same time."""
    sources = sorted({parcel.source for parcel in parcels})
    for parts in itertools.zip_longest(*(_parts(parcels, each, _BATCH_BYTES // len(sources)) for each in sources)):
        yield [stretch for part in parts for stretch in part or ()]


def _parts(parcels: Sequence[Parcel], source: int, size: int) -> Iterator[_Batch]:
    part, room = [], size
    for index, parcel in enumerate(parcels):
        start = 0
        while parcel.source == source and start < parcel.length:
            stop = min(start + max(room // parcel.dtype.itemsize, 1), parcel.length)
            part.append((index, start, stop))
            room -= (stop - start) * parcel.dtype.itemsize
            start = stop
            if room <= 0:
                yield part
                part, room = [], size
    if part:
        yield part
