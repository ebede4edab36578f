"""A channel as one operation sees it: by global rank, and with only the operation's own ranks."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import torch
from torch import Tensor

from lightning_ft.transport import headers
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.headers import Header
from lightning_ft.transport.scratch import Scratch

_OWN_ROUND = "one of the strategy's own exchanges (such as the end of a step, or a collective of Lightning's)"

Parcels = Sequence[tuple[int, Tensor]]


class Peers:
    def __init__(
        self, rank: int, ranks: Sequence[int], channel: Channel | None, members: Sequence[int], device: torch.device
    ) -> None:
        """`members[i]` is the global rank of the channel's rank i. Without a channel, this rank is the only one."""
        self.rank = rank
        self.inline_bytes = headers.INLINE_BYTES if device.type == "cpu" else -1
        """So much travels with the header."""
        self._channel = channel
        self._device = device
        self._channel_ranks = {member: index for index, member in enumerate(members)}
        self._scratch = Scratch() if channel is None else channel.scratch
        self.present = [each for each in ranks if each in self._channel_ranks]
        self.others = [each for each in self.present if each != rank]

    def stand_in(self, rank: int) -> int:
        """Whose contribution counts as that of `rank`."""
        return rank if rank in self._channel_ranks else self.present[0]

    def room(self, count: int, dtype: torch.dtype) -> Tensor:
        if self._device.type != "cpu":
            return torch.empty(count, dtype=dtype, device=self._device)
        return self._scratch.take(count, dtype)

    def rooms(self, counts: list[int], dtype: torch.dtype) -> Sequence[Tensor]:
        return self.room(sum(counts), dtype).split_with_sizes(counts) if counts else []

    def meet(self, own: Header, peers: Iterable[int] | None = None) -> Mapping[int, Header]:
        """Swaps headers with `peers`, or else with all the others, and raises unless they make the same call."""
        ordered = sorted(self.others if peers is None else peers, key=self._channel_ranks.__getitem__)
        if self._channel is None or not ordered:
            return {}
        messages = self._channel.swap([self._channel_ranks[peer] for peer in ordered], own.encode())
        theirs = {}
        for peer, message in zip(ordered, messages, strict=True):
            header = headers.decode(message)
            if header is None or (header.name, header.arguments) != (own.name, own.arguments):
                raise headers.mismatch(self.rank, own, peer, header or _OWN_ROUND)
            theirs[peer] = header
        return theirs

    def transfer(self, sends: Parcels, receives: Parcels) -> None:
        """See `Channel.transfer`."""
        if self._channel is not None and (sends or receives):
            at = self._channel_ranks
            self._channel.transfer([(at[peer], t) for peer, t in sends], [(at[peer], t) for peer, t in receives])

    def expect(self, receives: Parcels) -> Callable[[Parcels], None]:
        """Returns a function that completes the transfer with its sends. See `Channel.expect`."""
        channel, at = self._channel, self._channel_ranks
        if channel is None:
            return lambda sends: None
        expected = channel.expect([(at[peer], tensor) for peer, tensor in receives])
        return lambda sends: channel.deliver([(at[peer], tensor) for peer, tensor in sends], expected)

    def confirm(self, peers: Iterable[int]) -> None:
        """See `Channel.confirm`."""
        if self._channel is not None and (ranks := [self._channel_ranks[peer] for peer in peers]):
            self._channel.confirm(ranks)

    def trade(self, sends: Parcels, receives: Parcels) -> None:
        """A transfer after which the tensors are free to change."""
        self.transfer(sends, receives)
        self.confirm({peer for peer, tensor in (*sends, *receives) if tensor.numel()})
