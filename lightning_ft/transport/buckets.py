"""Moves gradients between parameters and flat tensors.

Small gradients are packed into flat tensors by dtype. A large one may be a flat tensor by itself, which
spares copying it.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
import xxhash
from torch import Tensor

from lightning_ft.errors import ConfigurationError
from lightning_ft.transport import memory

ALIGNMENT = 16
"""In elements. Kernels then see each gradient as aligned as a tensor of its own would be."""

_LARGE_BYTES = 1 << 20
"""From here on, a message of its own costs less than a copy."""

FULL_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
"""A packed tensor takes no more from here on: it is summed while the backward pass fills the next."""


@dataclass
class _Flat:
    dtype: torch.dtype
    length: int
    is_packed: bool
    numbers: list[int]
    """Of its parameters."""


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
        self._filled: dict[int, Tensor] = {}
        self._top_of_heap: Tensor | None = None
        full_bytes = FULL_BYTES.get(device.type, FULL_BYTES["cuda"])
        packed: dict[torch.dtype, int] = {}
        for number, parameter in enumerate(self.parameters):
            if parameter.nbytes >= (full_bytes if pack_all else _LARGE_BYTES) and not parameter.numel() % ALIGNMENT:
                index, offset = len(self._flats), 0
                self._flats.append(_Flat(parameter.dtype, parameter.numel(), is_packed=False, numbers=[]))
            else:
                index = packed.get(parameter.dtype, -1)
                if index < 0 or self._flats[index].length * parameter.itemsize >= full_bytes:
                    index = packed[parameter.dtype] = len(self._flats)
                    self._flats.append(_Flat(parameter.dtype, 0, is_packed=True, numbers=[]))
                offset = self._flats[index].length
                self._flats[index].length += -(-parameter.numel() // ALIGNMENT) * ALIGNMENT
            self._flats[index].numbers.append(number)
            # Optimizers expect a gradient in its parameter's memory format.
            dense = parameter if parameter.is_contiguous() else torch.empty_like(parameter, device="meta")
            self._slices.append(_Slice(index, parameter.shape, dense.stride(), offset))
        self.signature = xxhash.xxh3_64_hexdigest(repr((list(parameters), self._flats, self._slices)).encode())
        """Equal on replicas whose gradients line up."""

    def __len__(self) -> int:
        return len(self._flats)

    @property
    def largest(self) -> int:
        return max(range(len(self)), key=lambda index: self._flats[index].length * self._flats[index].dtype.itemsize)

    def with_unused(self, used: int) -> set[int]:
        """The flat tensors of the parameters that have no bit in `used`."""
        return {slice_.flat for number, slice_ in enumerate(self._slices) if not used >> number & 1}

    def allocate(self, index: int, device: torch.device | str = "cpu", margin: int = 0) -> Tensor:
        flat = self._flats[index]
        return torch.empty(flat.length + margin, dtype=flat.dtype, device=device)

    def factors(self, weight: int) -> dict[int, float]:
        """By flat tensor, what turns the sum of `weight` shards' into the mean gradient."""
        return {i: (self._shards if _sum_may_overflow(flat) else 1) / weight for i, flat in enumerate(self._flats)}

    def fillable(self) -> dict[int, list[int]]:
        """The flat tensors that can hold gradients as they are, each with the numbers of its parameters."""
        return {index: flat.numbers for index, flat in enumerate(self._flats) if not _sum_may_overflow(flat)}

    def fill(self, index: int) -> Tensor:
        """One flat tensor, ahead of `take`. The parameters keep their gradients, if possible as views of it."""
        flat = self._flats[index]
        gradient = None if flat.is_packed else self.parameters[flat.numbers[0]].grad
        if gradient is not None and _can_be_flat(gradient, flat, self._slices[flat.numbers[0]]):
            self._filled[index] = memory.memory_of(gradient.detach())
        else:
            self._filled[index] = self._room(index)
            del gradient
            for number in flat.numbers:
                self.move_in(number)
        return self._filled[index]

    @torch.no_grad()
    def move_in(self, number: int) -> None:
        """Copies a gradient into its filled tensor, and frees it unless somebody could still write to it."""
        parameter, slice_ = self.parameters[number], self._slices[number]
        if self.is_in_place(number):
            return
        view, gradient = _view(self._filled[slice_.flat], slice_), _take_gradient(parameter)
        _copy(gradient, view.data)
        if gradient is None or type(gradient) is not Tensor or gradient.requires_grad:
            parameter.grad = gradient
            return
        # Autograd holds other tensors than this one, which lives on only if the program holds it.
        original, gradient = weakref.ref(gradient), gradient.detach()
        held = original()
        parameter.grad = view if held is None and _is_unshared(gradient) else gradient if held is None else held

    @torch.no_grad()
    def take(self) -> tuple[list[Tensor], int]:
        """Moves the gradients out of the parameters. Also returns a bit for each parameter that had one.

        One that was filled is returned again if it still holds its gradients, though others may refer to it.
        """
        flats, used = [], 0
        for index, flat in enumerate(self._flats):
            is_filled = index in self._filled and all(map(self.is_in_place, flat.numbers))
            tensor = self._filled[index] if is_filled else None
            for number in flat.numbers:
                gradient, slice_ = _take_gradient(self.parameters[number]), self._slices[number]
                used |= (gradient is not None) << number
                if is_filled:
                    continue
                if gradient is not None and not flat.is_packed:
                    gradient = gradient.detach()  # so that the original counts as a reference, if somebody has kept it
                    if _can_be_flat(gradient, flat, slice_) and _is_unshared(gradient):
                        tensor = memory.memory_of(gradient)
                        continue
                tensor = self._room(index) if tensor is None else tensor
                _copy(gradient, _view(tensor, slice_))
            flats.append(
                cast(Tensor, tensor).mul_(1 / self._shards) if _sum_may_overflow(flat) else cast(Tensor, tensor)
            )
        self.forget_filled()
        return flats, used

    def forget_filled(self) -> None:
        self._filled = {}

    def fill_unused(self, flats: list[Tensor], used: int, value: float) -> None:
        for number, slice_ in enumerate(self._slices):
            if not used >> number & 1:
                _view(flats[slice_.flat], slice_).fill_(value)

    def recycle(self, flats: list[Tensor]) -> None:
        """Takes back what `take` returned. Reusing the packed ones spares the next step its page faults."""
        if self._device.type != "cpu":
            return  # A GPU's allocator keeps the pages, and the optimizer and the activations need them meanwhile.
        self._spare = {index: tensor for index, tensor in enumerate(flats) if self._flats[index].is_packed}
        # If all were freed at once, malloc would shrink its heap, and the next backward pass fault it back in.
        large = (tensor for index, tensor in enumerate(flats) if index not in self._spare)
        self._top_of_heap = max(large, key=Tensor.data_ptr, default=None)

    def install(self, flats: Sequence[Tensor] | Mapping[int, Tensor], used: int) -> None:
        """A parameter that no shard used keeps `grad=None`, so that optimizers leave it alone as they do under DDP."""
        flats = [flats[index].to(self._device) for index in range(len(self))]
        for number, (parameter, slice_) in enumerate(zip(self.parameters, self._slices, strict=True)):
            parameter.grad = _view(flats[slice_.flat], slice_) if used >> number & 1 else None

    def _room(self, index: int) -> Tensor:
        spare, flat = self._spare.pop(index, None), self._flats[index]
        if spare is not None and memory.references(spare) == memory.UNSHARED:
            return spare
        return torch.zeros(flat.length, dtype=flat.dtype, device=self._device)

    def is_in_place(self, number: int) -> bool:
        gradient, slice_ = self.parameters[number].grad, self._slices[number]
        if type(gradient) is not Tensor or gradient.layout != torch.strided or gradient.is_conj() or gradient.is_neg():
            return False
        flat = self._filled[slice_.flat]
        return (gradient.data_ptr(), gradient.stride()) == (flat[slice_.offset :].data_ptr(), slice_.strides)


def _view(flat: Tensor, slice_: _Slice) -> Tensor:
    return flat.as_strided(slice_.shape, slice_.strides, slice_.offset)


def _copy(gradient: Tensor | None, view: Tensor) -> None:
    view.zero_() if gradient is None else view.copy_(gradient)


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


def _can_be_flat(gradient: Tensor, flat: _Flat, slice_: _Slice) -> bool:
    return (
        type(gradient) is Tensor
        and gradient.layout == torch.strided
        and (gradient.dtype, gradient.stride(), gradient.storage_offset()) == (flat.dtype, slice_.strides, 0)
        and not (gradient.is_conj() or gradient.is_neg())
    )


def _is_unshared(gradient: Tensor) -> bool:
    is_torchs = gradient.untyped_storage().resizable()  # or else the memory is another library's
    return is_torchs and memory.references(gradient) == memory.UNSHARED
