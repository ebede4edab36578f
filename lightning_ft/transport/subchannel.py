"""Some of a channel's ranks, as a channel of their own over the same connections."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from lightning_ft.transport.channel import Channel
from lightning_ft.transport.folds import AllReduce


class Subchannel:
    """What sums and heals need of a `Channel`. Disjoint ones work side by side, and the loss of any rank breaks all."""

    is_mesh = True

    def __init__(self, whole: Channel, ranks: Sequence[int]) -> None:
        self.rank, self.size = ranks.index(whole.rank), len(ranks)
        self.cancelled, self.released = whole.cancelled, whole.released
        self.fail, self.note_activity = whole.fail, whole.note_activity
        self._whole = whole
        self._ranks = ranks

    @classmethod
    def of(cls, whole: Channel, ranks: tuple[int, ...]) -> Channel:
        """`ranks` are in ascending order. The same ones give the same object, beside which a device group is kept."""
        if len(ranks) == whole.size:
            return whole
        if ranks not in whole.subchannels:
            whole.subchannels[ranks] = cls(whole, ranks)
        return cast(Channel, whole.subchannels[ranks])

    def all_gather(self, payload: bytes) -> list[bytes]:
        peers = [rank for rank in self._ranks if rank != self._whole.rank]
        payloads = self._whole.swap(peers, payload) if peers else []
        payloads.insert(self.rank, payload)
        return payloads

    def transfer(self, sends: Sequence[tuple[int, Tensor]] = (), receives: Sequence[tuple[int, Tensor]] = ()) -> None:
        at = self._ranks
        self._whole.transfer([(at[peer], t) for peer, t in sends], [(at[peer], t) for peer, t in receives])

    def confirm(self, peers: Sequence[int]) -> None:
        self._whole.confirm([self._ranks[peer] for peer in peers])

    def route(self, source: int, target: int) -> list[int]:
        return [source, target]

    def all_reduce(self, tensor: Tensor) -> None:
        """Gloo's own would span the whole group."""
        if self.size > 1:
            operation = AllReduce(self._whole.rank, self._ranks, tensor.view(-1), "SUM")
            tensor.view(-1).copy_(operation.perform(self._whole, range(self._whole.size))[0])
