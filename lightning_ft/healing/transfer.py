"""Sends a nested state to joiners tensor by tensor, so that the donor needs no second copy of it."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from lightning_ft.codec import is_plain_tensor
from lightning_ft.healing.digests import digest
from lightning_ft.quorum.member import Member


class CorruptTransfer(Exception):
    """The joiner's copy differs from the donor's. The joiner ends, and its replacement tries again."""


@dataclass(frozen=True)
class Received:
    state: Any
    donor: int
    bytes: int


@dataclass(frozen=True)
class _Manifest:
    skeleton: bytes
    layouts: list[tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]]
    digest: str


def hand_over(member: Member, state: object) -> Received | None:
    """One attempt, by all of a view, to send the leader's `state` to the joiners. These get what was sent."""
    view = member.view
    if not view.joiners:
        return None
    manifest, tensors = _take_apart(state) if member.leads else (None, [])
    manifest = member.exchange("the state for the joiners", manifest)[view.leader]
    if member.leads:
        sends = [(view.rank_of(slot), _memory_of(tensor)) for slot in view.joiners for tensor in tensors]
        member.run(lambda channel: channel.transfer(sends=sends))
    if member.seat.slot not in view.joiners or manifest is None:
        return None

    # Strides are kept because kernels may round differently for another memory format.
    tensors = [torch.empty_strided(shape, strides, dtype=dtype) for dtype, shape, strides in manifest.layouts]
    receives = [(view.rank_of(view.leader), _memory_of(tensor)) for tensor in tensors]
    member.run(lambda channel: channel.transfer(receives=receives))
    if digest(map(_memory_of, tensors)) != manifest.digest:
        raise CorruptTransfer(f"The state received from replica {view.leader} does not match its digest.")
    size = len(manifest.skeleton) + sum(tensor.nbytes for tensor in tensors)
    return Received(_put_together(manifest.skeleton, tensors), view.leader, size)


def _take_apart(state: object) -> tuple[_Manifest, list[Tensor]]:
    tensors: list[Tensor] = []
    indices: dict[object, int] = {}
    originals: list[Tensor] = []  # Kept alive, so that no address in `indices` is used twice.

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if type(value) is not Tensor or not is_plain_tensor(value):
                return None
            identity = (value.data_ptr(), value.dtype, value.shape, value.stride())
            if identity not in indices:
                indices[identity] = len(tensors)
                originals.append(value)
                tensors.append(_without_gaps(value.detach().resolve_conj().resolve_neg()))
            return indices[identity]

    buffer = io.BytesIO()
    Pickler(buffer).dump(state)
    layouts = [(tensor.dtype, tuple(tensor.shape), tensor.stride()) for tensor in tensors]
    return _Manifest(buffer.getvalue(), layouts, digest(map(_memory_of, tensors))), tensors


def _put_together(skeleton: bytes, tensors: list[Tensor]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: Any) -> Tensor:
            return tensors[index]

    return Unpickler(io.BytesIO(skeleton)).load()


def _without_gaps(tensor: Tensor) -> Tensor:
    dense = tensor.is_contiguous() or torch.empty_like(tensor, device="meta").stride() == tensor.stride()
    return tensor if dense else tensor.contiguous()


def _memory_of(tensor: Tensor) -> Tensor:
    return tensor.as_strided((tensor.numel(),), (1,))
