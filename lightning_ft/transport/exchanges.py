"""The collectives that only move data, each part straight to the rank that it is for."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ft.transport import headers
from lightning_ft.transport.headers import EVERYONE, Header, describe_ranks, describe_tensor
from lightning_ft.transport.operations import Operation
from lightning_ft.transport.peers import Peers


class Barrier(Operation):
    name = "barrier"
    is_alike = True

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        peers.meet(Header(self.name, f"among {describe_ranks(self.ranks)}"))
        return []


class Exchange(Operation):
    def __init__(self, rank: int, ranks: Sequence[int], device: torch.device) -> None:
        super().__init__(rank, ranks)
        self.device = device

    def _header(self, what: str) -> Header:
        where = "" if self.device.type == "cpu" else " on GPUs"
        return Header(self.name, f"{what}{where} among {describe_ranks(self.ranks)}")

    def _exchange(
        self, peers: Peers, header: Header, parts: Mapping[int, Tensor], counts: Mapping[int, int], dtype: torch.dtype
    ) -> list[Tensor]:
        """Sends `parts` by rank, or one to `EVERYONE`. Returns a tensor for each of `counts`, which is by sender."""
        outgoing = {peer: part for peer, part in parts.items() if peer != self.rank}
        if sum(part.nbytes for part in outgoing.values()) <= peers.inline_bytes:
            header.inline, outgoing = {peer: headers.to_bytes(part) for peer, part in outgoing.items()}, {}
        theirs = peers.meet(header)
        self._compare({self.rank: header, **theirs})
        received, receives = {}, []
        awaited = [rank for rank in peers.present if rank in counts]
        for sender, room in zip(awaited, peers.rooms([counts[rank] for rank in awaited], dtype), strict=True):
            received[sender] = room
            if sender == self.rank:
                room.copy_(parts[self.rank if self.rank in parts else EVERYONE])
            elif inline := theirs[sender].inline:
                headers.copy_bytes(room, inline[self.rank if self.rank in inline else EVERYONE])
            else:
                receives.append((sender, room))
        if self.is_alike:
            # From the copy, which nobody changes, so there is no need to wait until the peers have it.
            peers.transfer([(peer, received[self.rank]) for peer in peers.others if outgoing], receives)
        else:
            sends = ((peer, outgoing.get(peer, outgoing.get(EVERYONE))) for peer in peers.others)
            peers.trade([(peer, part) for peer, part in sends if part is not None], receives)
        return [_resized(received[peers.stand_in(sender)], count) for sender, count in counts.items()]

    def _compare(self, calls: Mapping[int, Header]) -> None:
        """Checks what equal headers do not vouch for."""


class AllGather(Exchange):
    """The results are each rank's tensor."""

    name = "all_gather"
    is_alike = True

    def __init__(self, rank: int, ranks: Sequence[int], own: Tensor, counts: Sequence[int]) -> None:
        super().__init__(rank, ranks, own.device)
        self._own, self._counts = own, dict(zip(ranks, counts, strict=True))

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        header = self._header(f"of {describe_tensor(self._own.dtype, *self._counts.values())}")
        return self._exchange(peers, header, {EVERYONE: self._own}, self._counts, self._own.dtype)


class Gather(Exchange):
    """The results are each rank's tensor on the root, and none elsewhere."""

    name = "gather"

    def __init__(self, rank: int, ranks: Sequence[int], own: Tensor, root: int) -> None:
        super().__init__(rank, ranks, own.device)
        self._own, self._root = own, root

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        own = self._own
        header = self._header(f"of {describe_tensor(own.dtype, own.numel())} to rank {self._root}")
        counts = dict.fromkeys(self.ranks, own.numel()) if self.rank == self._root else {}
        return self._exchange(peers, header, {self._root: own}, counts, own.dtype)


class Broadcast(Exchange):
    name = "broadcast"
    is_alike = True
    source: int

    def __init__(self, rank: int, ranks: Sequence[int], buffer: Tensor, source: int) -> None:
        super().__init__(rank, ranks, buffer.device)
        self.source = source
        self._buffer = buffer
        self._parts = {EVERYONE: buffer}

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        buffer, sender = self._buffer, peers.stand_in(self.source)
        header = self._header(f"of {describe_tensor(buffer.dtype, buffer.numel())} from rank {self.source}")
        parts = self._parts if sender == self.rank else {}
        return self._exchange(peers, header, parts, {sender: buffer.numel()}, buffer.dtype)


class Scatter(Broadcast):
    name = "scatter"
    is_alike = False

    def __init__(self, rank: int, ranks: Sequence[int], buffer: Tensor, source: int, parts: Sequence[Tensor]) -> None:
        """Only the source has `parts`."""
        super().__init__(rank, ranks, buffer, source)
        if rank == source:
            self._parts = dict(zip(ranks, parts, strict=True))


class AllToAll(Exchange):
    """The results are each rank's part for this one."""

    name = "all_to_all"

    def __init__(self, rank: int, ranks: Sequence[int], parts: Sequence[Tensor], counts: Sequence[int]) -> None:
        super().__init__(rank, ranks, parts[0].device)
        self._dtype = parts[0].dtype
        self._parts, self._counts = dict(zip(ranks, parts, strict=True)), dict(zip(ranks, counts, strict=True))

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        header, dtype = self._header("of tensors"), self._dtype
        header.sends = [(rank, describe_tensor(dtype, self._parts[rank].numel())) for rank in peers.present]
        header.receives = [(rank, describe_tensor(dtype, self._counts[rank])) for rank in peers.present]
        return self._exchange(peers, header, self._parts, self._counts, dtype)

    @override
    def _compare(self, calls: Mapping[int, Header]) -> None:
        # Every rank checks every pair, so that none is left waiting for two that have raised.
        expected = {rank: dict(header.receives) for rank, header in calls.items()}
        for sender, header in calls.items():
            for receiver, sent in header.sends:
                if (wanted := expected[receiver][sender]) != sent:
                    raise headers.mismatch(
                        sender, f"{header}, and sends {sent}", receiver, f"the same, and expects {wanted} from it"
                    )


def _resized(flat: Tensor, count: int) -> Tensor:
    """A stand-in's part may be of another size than the absent rank's. It is cut, or filled up with zeros."""
    if flat.numel() == count:
        return flat
    resized = flat.new_zeros(count)
    resized[: flat.numel()] = flat[:count]
    return resized
