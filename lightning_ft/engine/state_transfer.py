"""Sends a nested state to joiners tensor by tensor, so that neither end needs a second copy of it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ft.codec import Codec
from lightning_ft.engine.member import Member
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.digests import Digest
from lightning_ft.transport.memory import is_dense, memory_of
from lightning_ft.transport.multicast import Parcel, multicast

_RELEASE_TIMEOUT_S = 10.0


class CorruptTransfer(Exception):
    """The joiner's copy cannot be trusted. The joiner ends, and its replacement tries again."""


class Received(NamedTuple):
    state: Any
    donor: int
    bytes: int


class _Layout(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """Kept, because kernels may round differently for another memory format."""
    device_type: str

    @classmethod
    def of(cls, tensor: Tensor) -> "_Layout":
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.device.type)

    @property
    def length(self) -> int:
        return torch.Size(self.shape).numel()


class _Manifest(NamedTuple):
    skeleton: bytes
    layouts: list[_Layout]
    names: dict[int, str]
    """The names of those tensors that are among the donor's named tensors."""


def hand_over(member: Member, state: object, named: Mapping[str, Tensor]) -> Received | None:
    """One attempt, by all of a view, to send the leader's `state` to the joiners. These get what was sent.

    A tensor of `state` that is among the leader's `named` arrives in the joiner's of that name, if it fits,
    and that may be on the host.
    """
    view = member.view
    if not view.joiners:
        return None
    own, tensors = _take_apart(member.codec, state, named) if member.leads else (None, [])
    manifest = member.exchange("the state for the joiners", own)[view.leader]
    if manifest is None:
        raise RuntimeError(f"Replica {view.leader} leads, and has offered no state.")
    joins = member.slot in view.joiners
    if joins:
        tensors = _make_room(manifest, named)

    receivers = frozenset(map(view.rank_of, view.joiners))
    parcels = [Parcel(layout.dtype, layout.length, receivers) for layout in manifest.layouts]
    flats = dict(enumerate(map(memory_of, tensors)))
    digest = Digest(as_on_a_gpu=any(layout.device_type != "cpu" for layout in manifest.layouts))

    def work(channel: Channel) -> None:
        multicast(channel, view.rank_of(view.leader), parcels, flats, digest.add)

    released = member.run(lambda channel: channel.released)
    try:
        member.run(work)
    except GroupBroken:
        if joins and named and not released.wait(_RELEASE_TIMEOUT_S):
            raise CorruptTransfer("A broken transfer may still be writing into this replica's weights.") from None
        raise
    expected = member.exchange("the digest of the state", str(digest))[view.leader]
    if not joins:
        return None
    if str(digest) != expected:
        raise CorruptTransfer(f"The state received from replica {view.leader} does not match its digest.")
    size = len(manifest.skeleton) + sum(tensor.nbytes for tensor in tensors)
    return Received(member.codec.loads(manifest.skeleton, tensors), view.leader, size)


def _take_apart(codec: Codec, state: object, named: Mapping[str, Tensor]) -> tuple[_Manifest, list[Tensor]]:
    tensors: list[Tensor] = []
    indices: dict[object, int] = {}
    originals: list[Tensor] = []  # Kept alive, so that no address in `indices` is used twice.

    def set_aside(value: Tensor) -> int:
        identity = _identity(value)
        if identity not in indices:
            indices[identity] = len(tensors)
            originals.append(value)
            plain = value.detach().resolve_conj().resolve_neg()
            tensors.append(plain if is_dense(plain) else plain.contiguous())
        return indices[identity]

    skeleton = codec.dumps(state, set_aside, name="checkpoint")
    names = {indices[identity]: name for name, tensor in named.items() if (identity := _identity(tensor)) in indices}
    return _Manifest(skeleton, [_Layout.of(tensor) for tensor in tensors], names), tensors


def _identity(tensor: Tensor) -> object:
    return tensor.data_ptr(), _Layout.of(tensor), tensor.is_conj(), tensor.is_neg()


def _make_room(manifest: _Manifest, named: Mapping[str, Tensor]) -> list[Tensor]:
    tensors = []
    for index, layout in enumerate(manifest.layouts):
        tensor = named.get(manifest.names[index]) if index in manifest.names else None
        if tensor is not None and _Layout.of(tensor) in (layout, layout._replace(device_type="cpu")):
            tensors.append(tensor.detach())
        else:
            dtype, shape, strides, device_type = layout
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=device_type))
    return tensors
