"""Sends the leader's nested state to joiners piece by piece, so that neither end needs a second copy of it.

Followers send a share from their own tensors of the same names. Those need not be equal to the leader's, so a joiner
keeps only the pieces that match the leader's digests, and gets the others again from the leader.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lightning_ft.codec import Codec
from lightning_ft.engine.donors import Piece, choose_donors, share_out
from lightning_ft.engine.member import Member
from lightning_ft.engine.twins import Twins
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.digests import Digest
from lightning_ft.transport.memory import memory_of
from lightning_ft.transport.multicast import Parcel, multicast
from lightning_ft.transport.packing import Block, Collection, Layout, pack, room_for, unpack

_RELEASE_TIMEOUT_S = 10.0
_MOST_DIRECT_JOINERS = 8
"""In a group without a full mesh, so many are worth connections of their own. More get the leader's tree."""

Named = Callable[[], Mapping[str, Tensor]]


class CorruptTransfer(Exception):
    """The joiner's copy cannot be trusted. The joiner ends, and its replacement tries again."""


class Received(NamedTuple):
    state: Any
    donors: list[int]
    """The leader comes first."""
    bytes: int


class _Manifest(NamedTuple):
    """Tensors go by their index in the skeleton. What travels is the large ones, the packed ones and the skeleton."""

    large: dict[int, Layout]
    blocks: list[Block]
    skeleton_bytes: int
    names: dict[int, str]
    """Of those that are among the leader's named tensors."""

    def layouts(self) -> list[Layout]:
        sizes = sum(block.nbytes for block in self.blocks), self.skeleton_bytes
        return [*self.large.values(), *(Layout(torch.uint8, (size,), (1,), "cpu") for size in sizes)]


def hand_over(member: Member | Twins, state: object, named: Named) -> Received | None:
    """One attempt, by all of a view, to send the leader's `state` to the joiners. These get what was sent.

    A tensor of `state` that is among the leader's `named` arrives in the joiner's of that name, if it fits,
    and that may be on the host.
    """
    view = member.view
    if not view.joiners:
        return None
    if view.leader in view.joiners:
        raise CorruptTransfer("No worker is left that holds this one's part of the model.")
    own, held = _take_apart(member.codec, state, named()) if member.leads else (None, [])
    manifest = member.exchange("the state for the joiners", own)[view.leader]
    if manifest is None:
        raise RuntimeError(f"Replica {view.leader} leads, and has offered no state.")
    is_direct = len(view.joiners) <= _MOST_DIRECT_JOINERS or member.run(lambda channel: channel.is_mesh)
    donors, layouts = choose_donors(view) if is_direct else [view.leader], manifest.layouts()
    common = {number for number, index in enumerate(manifest.large) if index in manifest.names}
    pieces = share_out(layouts, common, donors)

    joins, tensors = member.slot in view.joiners, dict(enumerate(held))
    if joins:
        places = _find(manifest, named())
        held = [places[index] if index in places else layout.empty() for index, layout in manifest.large.items()]
        held += room_for(manifest.blocks), layouts[-1].empty()
        tensors = dict(enumerate(held))
    elif common and member.slot in donors[1:]:
        places = _find(manifest, named())
        tensors = {number: places[index] for number, index in enumerate(manifest.large) if index in places}
    _Transfer(member, layouts, tensors, is_direct=is_direct).complete(pieces)
    if not joins:
        return None
    *large, packed, skeleton = held
    by_index = dict(zip(manifest.large, large, strict=True)) | unpack(manifest.blocks, packed, places)
    state = member.codec.loads(skeleton.numpy().tobytes(), [by_index[index] for index in range(len(by_index))])
    senders = {piece.donor for piece in pieces}
    return Received(state, [slot for slot in donors if slot in senders], sum(layout.nbytes for layout in layouts))


class _Transfer:
    """One member's part in moving the pieces, and in checking them."""

    def __init__(
        self, member: Member | Twins, layouts: Sequence[Layout], tensors: Mapping[int, Tensor], *, is_direct: bool
    ) -> None:
        self._member = member
        self._layouts = layouts
        self._memory = {number: memory_of(tensor) for number, tensor in tensors.items()}
        self._is_direct = is_direct
        self._joins = member.slot in member.view.joiners

    def complete(self, pieces: Sequence[Piece]) -> None:
        member, leader = self._member, self._member.view.leader
        everyone = frozenset(map(member.view.rank_of, member.view.joiners))
        own = self._move(pieces, [everyone] * len(pieces), digests=member.leads or self._joins)
        expected = member.exchange("the digests of the state", own if member.leads else [])[leader]
        wrong = [number for number, digest in enumerate(own) if digest != expected[number]]
        self._insist(all(pieces[number].donor != leader for number in wrong))
        if all(piece.donor == leader for piece in pieces):
            return
        lacking: dict[int, set[int]] = {}
        for slot, numbers in member.exchange("what differed on the followers", wrong).items():
            for number in numbers:
                lacking.setdefault(number, set()).add(member.view.rank_of(slot))
        if lacking:
            again = [pieces[number]._replace(donor=leader) for number in lacking]
            own = self._move(again, list(map(frozenset, lacking.values())), digests=bool(wrong))
            self._insist(not wrong or own == [expected[number] for number in lacking])

    def _insist(self, is_intact: bool) -> None:
        if not is_intact:
            leader = self._member.view.leader
            raise CorruptTransfer(f"The state received from replica {leader} does not match its digest.")

    def _move(self, pieces: Sequence[Piece], receivers: Sequence[frozenset[int]], *, digests: bool) -> list[str]:
        """With `digests`, returns those of this member's pieces. Another thread takes them while the rest travel."""
        member, layouts = self._member, self._layouts
        ranks = {slot: rank for rank, slot in enumerate(member.view.slots)}
        parcels = [
            Parcel(layouts[piece.tensor].dtype, piece.stop - piece.start, ranks[piece.donor], to)
            for piece, to in zip(pieces, receivers, strict=True)
        ]
        flats = {
            number: self._memory[tensor][start:stop]
            for number, (tensor, start, stop, _) in enumerate(pieces)
            if tensor in self._memory
        }
        sums = [Digest(as_on_a_gpu=layouts[p.tensor].device_type != "cpu") for p in (pieces if digests else ())]

        def add_up(numbers: Sequence[int]) -> None:
            for number in numbers if digests else ():
                sums[number].add(flats[number])

        def work(channel: Channel) -> None:
            jobs = []
            with ThreadPoolExecutor(1, "digests") as thread:
                multicast(
                    channel,
                    parcels,
                    flats,
                    lambda done: jobs.append(thread.submit(add_up, done)),
                    direct=self._is_direct,
                )
            for job in jobs:
                job.result()

        released = member.run(lambda channel: channel.released)
        try:
            member.run(work)
        except GroupBroken:
            if self._joins and not released.wait(_RELEASE_TIMEOUT_S):
                raise CorruptTransfer("A broken transfer may still be writing into this replica's weights.") from None
            raise
        return list(map(str, sums))


def _take_apart(codec: Codec, state: object, named: Mapping[str, Tensor]) -> tuple[_Manifest, list[Tensor]]:
    collection = Collection()
    skeleton = codec.dumps(state, collection.add, name="checkpoint")
    large, blocks = collection.sort()
    names = {index: name for name, tensor in named.items() if (index := collection.find(tensor)) is not None}
    manifest = _Manifest({index: Layout.of(tensor) for index, tensor in large.items()}, blocks, len(skeleton), names)
    as_tensor = torch.frombuffer(bytearray(skeleton), dtype=torch.uint8)
    return manifest, [*large.values(), pack(blocks, collection.tensors), as_tensor]


def _find(manifest: _Manifest, named: Mapping[str, Tensor]) -> dict[int, Tensor]:
    """By index, those of `named` that are like the leader's of the same name, or are so on the host."""
    layouts = manifest.large | {index: layout for layout, indices in manifest.blocks for index in indices}
    return {
        index: named[name].detach()
        for index, name in manifest.names.items()
        if name in named and Layout.of(named[name]) in (layouts[index], layouts[index]._replace(device_type="cpu"))
    }
