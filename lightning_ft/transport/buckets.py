"""Moves gradients between parameters and flat tensors.

Small gradients are packed into flat tensors by dtype. A large one may be a flat tensor by itself, which
spares copying it.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from lightning_ft.errors import ConfigurationError
from lightning_ft.transport import memory

ALIGNMENT = 16
"""In elements. Kernels then see each gradient as aligned as a tensor of its own would be."""

_LARGE_BYTES = 1 << 20
"""From here on, a message of its own costs less than a copy."""

_FULL_BYTES = 128 << 20
"""A packed tensor takes no more from here on. A GPU's allocator may find no room for one of the whole model."""


@dataclass
class _Flat:
    dtype: torch.dtype
    length: int
    is_packed: bool


class _Slice(NamedTuple):
    flat: int
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Buckets:
    """The layout of a set of parameters' gradients in flat tensors."""

    def __init__(self, parameters: Mapping[str, Tensor], shards: int, device: torch.device, *, pack_all: bool) -> None:
        self.parameters = list(parameters.values())
        self._shards = shards
        self._device = device
        self._flats: list[_Flat] = []
        self._slices: list[_Slice] = []
        self._spare: dict[int, Tensor] = {}
        self._top_of_heap: Tensor | None = None
        packed: dict[torch.dtype, int] = {}
        for parameter in self.parameters:
            if parameter.nbytes >= _LARGE_BYTES and not pack_all:
                index, offset = len(self._flats), 0
                self._flats.append(_Flat(parameter.dtype, parameter.numel(), is_packed=False))
            else:
                index = packed.get(parameter.dtype, -1)
                if index < 0 or self._flats[index].length * parameter.itemsize >= _FULL_BYTES:
                    index = packed[parameter.dtype] = len(self._flats)
                    self._flats.append(_Flat(parameter.dtype, 0, is_packed=True))
                offset = self._flats[index].length
                self._flats[index].length += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
            # Optimizers expect a gradient in its parameter's memory format.
            dense = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
            self._slices.append(_Slice(index, parameter.shape, dense.stride(), offset))
        self.signature = xxhash.xxh3_64_hexdigest(repr((list(parameters), self._flats, self._slices)).encode())
        """Equal on replicas whose gradients line up."""

    def allocate(self, device: torch.device | str = "cpu", margin: int = 0) -> list[Tensor]:
        return [torch.empty(flat.length + margin, dtype=flat.dtype, device=device) for flat in self._flats]

    def factors(self, weight: int) -> dict[int, float]:
        """By flat tensor, what turns the sum of `weight` shards' into the mean gradient."""
        return {i: (self._shards if _sum_may_overflow(flat) else 1) / weight for i, flat in enumerate(self._flats)}

    @torch.no_grad()
    def take(self) -> tuple[list[Tensor], int]:
        """Moves the gradients out of the parameters. Also returns a bit for each parameter that had one."""
        flats, self._spare = self._spare, {}
        used = 0
        for number, (parameter, slice_) in enumerate(zip(self.parameters, self._slices, strict=True)):
            flat, gradient = self._flats[slice_.flat], _take_gradient(parameter)
            if gradient is not None:
                used |= 1 << number
                if not flat.is_packed:
                    gradient = gradient.detach()  # so that the original counts as a reference, if somebody has kept it
                    if _is_ours_to_keep(gradient, flat, slice_):
                        flats[slice_.flat] = memory.memory_of(gradient)
                        continue
            if slice_.flat not in flats:
                flats[slice_.flat] = torch.zeros(flat.length, dtype=flat.dtype, device=self._device)
            view = flats[slice_.flat].as_strided(slice_.shape, slice_.strides, slice_.offset)
            if gradient is None:
                view.zero_()
            else:
                view.copy_(gradient)
        for index, flat in enumerate(self._flats):
            if _sum_may_overflow(flat):
                flats[index].mul_(1 / self._shards)
        return [flats[index] for index in range(len(self._flats))], used

    def recycle(self, flats: list[Tensor]) -> None:
        """Takes back what `take` returned. Reusing the packed ones spares the next step its page faults."""
        if self._device.type != "cpu":
            return  # A GPU's allocator keeps the pages, and the optimizer and the activations need them meanwhile.
        self._spare = {index: tensor for index, tensor in enumerate(flats) if self._flats[index].is_packed}
        # If all were freed at once, malloc would shrink its heap, and the next backward pass fault it back in.
        large = (tensor for index, tensor in enumerate(flats) if index not in self._spare)
        self._top_of_heap = max(large, key=Tensor.data_ptr, default=None)

    def install(self, flats: list[Tensor], used: int) -> None:
        """A parameter that no shard used keeps `grad=None`, so that optimizers leave it alone as they do under DDP."""
        flats = [flat.to(self._device) for flat in flats]
        for number, (parameter, slice_) in enumerate(zip(self.parameters, self._slices, strict=True)):
            index, shape, strides, offset = slice_
            parameter.grad = flats[index].as_strided(shape, strides, offset) if used >> number & 1 else None


def _sum_may_overflow(flat: _Flat) -> bool:
    """If so, we divide before the sum. Otherwise after it, where that needs no pass over the whole gradient."""
    return flat.dtype == torch.float16


def _take_gradient(parameter: Tensor) -> Tensor | None:
    gradient = parameter.grad
    if gradient is not None and gradient.layout != torch.strided:
        raise ConfigurationError(
            f"A parameter of shape {tuple(parameter.shape)} has a sparse gradient, which cannot be reduced. "
            "Build its layer with sparse=False."
        )
    parameter.grad = None
    return gradient


def _is_ours_to_keep(gradient: Tensor, flat: _Flat, slice_: _Slice) -> bool:
    return (
        type(gradient) is Tensor
        and (gradient.dtype, gradient.stride(), gradient.storage_offset()) == (flat.dtype, slice_.strides, 0)
        and not (gradient.is_conj() or gradient.is_neg())
        and gradient.untyped_storage().resizable()  # or else the memory is another library's
        and memory.references(gradient) == memory.UNSHARED
    )
