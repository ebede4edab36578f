"""Gathers a state's tensors for a transfer. The small ones share one buffer, and are handled by the layout."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lightning_ft.transport.memory import is_dense

SMALL_BYTES = 64 << 10
"""Up to here, a message of its own takes longer than copying a tensor on both ends."""
_BLOCK_BYTES = 256 << 10
"""So much is stacked at a time, on the tensors' device."""
_ALIGNMENT = 16


class Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Kept, because kernels may round differently for another memory format."""
    device_type: str

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device.type)

    @property
    def length(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.length * self.dtype.itemsize

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device_type)


class Block(NamedTuple):
    """Small tensors of one layout, which follow each other in the packed buffer."""

    layout: Layout
    indices: list[int]

    @property
    def nbytes(self) -> int:
        return math.ceil(len(self.indices) * self.layout.nbytes / _ALIGNMENT) * _ALIGNMENT


class Collection:
    """Numbers the distinct tensors of a state."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        self._indices: defaultdict[object, dict[int, int]] = defaultdict(dict)
        """By layout, and then by address. The tensors are kept alive, so that no address is used twice."""

    def add(self, tensor: Tensor) -> int:
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.resolve_conj().resolve_neg()
        alike = self._indices[tensor.dtype, tensor.shape, tensor.stride(), tensor.device]
        index = alike.setdefault(tensor.data_ptr() or -id(tensor), len(self.tensors))  # An empty one has no address.
        if index == len(self.tensors):
            self.tensors.append(tensor)
        return index

    def find(self, tensor: Tensor) -> int | None:
        alike = self._indices.get((tensor.dtype, tensor.shape, tensor.stride(), tensor.device), {})
        return alike.get(tensor.data_ptr())

    def sort(self) -> tuple[dict[int, Tensor], list[Block]]:
        """The large ones by index, each filling a stretch of memory, and the blocks of the small ones."""
        large: dict[int, Tensor] = {}
        blocks = []
        for alike in self._indices.values():
            indices = list(alike.values())
            if (first := self.tensors[indices[0]]).nbytes > SMALL_BYTES:
                large |= {index: _dense(self.tensors[index].detach()) for index in indices}
            else:
                layout, count = Layout.of(_dense(first)), _BLOCK_BYTES // max(first.nbytes, 1)
                blocks += [Block(layout, indices[start : start + count]) for start in range(0, len(indices), count)]
        return dict(sorted(large.items())), blocks


def room_for(blocks: Sequence[Block]) -> Tensor:
    return torch.zeros(sum(block.nbytes for block in blocks), dtype=torch.uint8, device="cpu")


@torch.no_grad()
def pack(blocks: Sequence[Block], tensors: Sequence[Tensor]) -> Tensor:
    """On the host."""
    packed = room_for(blocks)
    with torch.autocast("cpu", enabled=False):  # Under it, `stack` refuses the other type of 16 bits.
        for block, rows in _rows(blocks, packed):
            rows.copy_(torch.stack([tensors[index] for index in block.indices]))
    return packed


def unpack(blocks: Sequence[Block], packed: Tensor, places: Mapping[int, Tensor]) -> dict[int, Tensor]:
    """Into their `places`, or else each into memory of its own.

    Views would be quicker, but they share a version counter, are saved together, and are aligned unlike the donor's.
    """
    tensors: dict[int, Tensor] = {}
    for (layout, indices), rows in _rows(blocks, packed):
        there = rows.to(layout.device_type)
        if (
            places.keys().isdisjoint(indices)
            and (copies := torch.ops.aten.unbind_copy(there))[0].stride() == layout.strides
        ):
            tensors.update(zip(indices, copies, strict=True))
            continue
        for number, index in enumerate(indices):
            place = places[index] if index in places else layout.empty()
            tensors[index] = place.copy_((rows if place.is_cpu else there)[number])
    return tensors


def _rows(blocks: Sequence[Block], packed: Tensor) -> Iterator[tuple[Block, Tensor]]:
    start = 0
    for block in blocks:
        dtype, shape, strides, _ = layout = block.layout
        size = (len(block.indices), *shape)
        yield block, packed.view(dtype).as_strided(size, (layout.length, *strides), start // dtype.itemsize)
        start += block.nbytes


def _dense(tensor: Tensor) -> Tensor:
    return tensor if is_dense(tensor) else tensor.contiguous()
