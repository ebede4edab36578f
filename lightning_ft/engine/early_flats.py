"""Fills the flat tensors of the gradients while a backward pass is still producing the rest.

Nothing says that a gradient is final: reentrant checkpointing adds to it again, and a program may edit it. So each flat
tensor is sealed when it is handed on, and checked when the gradients are banked.
"""

import functools
from collections.abc import Callable, Collection, Sequence
from typing import ClassVar

import torch
from torch import Tensor

from lightning_ft.codec.readback import Readback
from lightning_ft.engine.finite import checksum
from lightning_ft.transport import memory
from lightning_ft.transport.buckets import Buckets


class EarlyFlats:
    """The hooks of one backward pass. `on_filled` is called from within it, with the index of a flat tensor."""

    is_moving: ClassVar[bool] = False
    """Whether a use of a parameter's `grad` is ours, and not the program's."""

    def __init__(self, buckets: Buckets, late: Collection[int], on_filled: Callable[[int], None]) -> None:
        """`late`: flat tensors that are left for after the pass."""
        self.flats: dict[int, Tensor] = {}
        self._buckets = buckets
        self._on_filled = on_filled
        self._awaited = {index: set(numbers) for index, numbers in buckets.fillable().items() if index not in late}
        self._left = len(buckets)
        self._stream = _stream_of(buckets.parameters[0])
        self._last_number: int | None = None
        self._seals: dict[int, tuple[int, Tensor]] = {}
        self._banked: list[Tensor] = []
        self._kept: list[int] = []
        self._readback, self._matches = Readback(), torch.empty(0, device="cpu")
        self._hooks = [
            buckets.parameters[number].register_post_accumulate_grad_hook(functools.partial(self._on, index, number))
            for index, numbers in self._awaited.items()
            for number in numbers
            if buckets.parameters[number].requires_grad
        ]

    @property
    def is_banked(self) -> bool:
        return bool(self._banked)

    def stop(self) -> None:
        """Call it before the gradients are taken."""
        while self._hooks:
            self._hooks.pop().remove()
        self._move_last_in()

    def check(self, banked: list[Tensor], checksums: Sequence[Tensor]) -> None:
        """With what `Buckets.take` has returned. It does not wait for a device."""
        self._banked = banked
        self._kept = [
            index
            for index, (version, _) in self._seals.items()
            if banked[index] is self.flats[index] and banked[index]._version == version
        ]
        if self._kept:
            then = torch.stack([self._seals[index][1] for index in self._kept])
            now = torch.stack([_seal(banked[index], checksums[index]) for index in self._kept])
            self._matches = self._readback.start((then == now).all(dim=1))

    def changed(self) -> set[int]:
        """The flat tensors that were not banked as they had been sealed."""
        self._readback.wait()
        matches = zip(self._kept, self._matches.tolist(), strict=True)
        return self._seals.keys() - {index for index, is_same in matches if is_same}

    def release(self) -> None:
        self.stop()
        self._buckets.forget_filled()
        self.flats.clear()  # An abandoned job may still refer to the mapping.

    def unshare(self) -> None:
        """After `release`. The banked tensors may then be written to, and no other write reaches them.

        The program may hold one, and autograd may have given two parameters the same memory.
        """
        for index in self._seals if self._banked else ():
            flat = self._banked[index]
            if memory.references(flat) > memory.UNSHARED + (flat._base is not None):
                self._banked[index] = flat.to("cpu", copy=True)  # where it would be parked in any case

    @torch.compiler.disable
    def _on(self, index: int, number: int, parameter: Tensor) -> None:
        if _stream_of(parameter) != self._stream:  # Our copies would not be in order with its kernels.
            self._awaited = {}
            return
        EarlyFlats.is_moving = True
        try:
            self._move_last_in()
            self._fill_if_whole(index, number)
        finally:
            EarlyFlats.is_moving = False

    def _fill_if_whole(self, index: int, number: int) -> None:
        awaited = self._awaited.get(index, set())
        if number not in awaited:
            return
        awaited.remove(number)
        self._left -= not awaited
        if awaited or not self._left:  # Nothing is left to compute beside the very last.
            return
        with torch.no_grad():
            flat = self.flats[index] = self._buckets.fill(index)
            self._seals[index] = flat._version, _seal(flat, checksum(flat))
        self._last_number = None if self._buckets.is_in_place(number) else number
        self._on_filled(index)

    def _move_last_in(self) -> None:
        """During a gradient's own hook, autograd still refers to it."""
        number, self._last_number = self._last_number, None
        if number is not None:
            self._buckets.move_in(number)


def _stream_of(parameter: Tensor) -> object:
    return torch.cuda.current_stream(parameter.device) if parameter.is_cuda else None


def _seal(flat: Tensor, float_sum: Tensor) -> Tensor:
    """Writes through `.data` raise no version. The exact sum finds the least change, and the other a reordering."""
    return torch.stack([flat.view(torch.int64).sum(), float_sum.view(torch.int32).long()])
