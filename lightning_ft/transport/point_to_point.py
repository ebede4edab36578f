"""Sends and receives between pairs of ranks."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from typing_extensions import override

from lightning_ft.transport import headers
from lightning_ft.transport.headers import INLINE_BYTES, Header
from lightning_ft.transport.operations import Operation
from lightning_ft.transport.peers import Peers


class Message(NamedTuple):
    peer: int
    tag: int
    tensor: Tensor
    """What is sent, or the buffer that is received into."""


class SendReceive(Operation):
    """All that a rank has posted when it first waits. The results are those of `receives`.

    Peers are served one after the other in ascending order, in which ranks that all post and then wait cannot
    deadlock. A peer may take the messages in several operations of its own.
    """

    name = "send/recv"
    is_p2p = True

    def __init__(self, rank: int, sends: Sequence[Message], receives: Sequence[Message]) -> None:
        super().__init__(rank, sorted({rank, *(message.peer for message in (*sends, *receives))}))
        self._sends, self._receives = sends, receives

    @override
    def _perform(self, peers: Peers) -> list[Tensor]:
        results = [peers.room(message.tensor.numel(), message.tensor.dtype) for message in self._receives]
        rooms = [message._replace(tensor=result) for message, result in zip(self._receives, results, strict=True)]
        for message, result in zip(self._receives, results, strict=True):
            if message.peer not in peers.others:
                result.copy_(message.tensor)
        for peer in peers.others:
            sends, receives = ([each for each in messages if each.peer == peer] for messages in (self._sends, rooms))
            while sends or receives:
                sends, receives = self._trade(peers, peer, sends, receives)
        return results

    def _trade(
        self, peers: Peers, peer: int, sends: Sequence[Message], receives: Sequence[Message]
    ) -> tuple[list[Message], list[Message]]:
        """Transfers what both have posted, and returns the rest."""
        own = Header(self.name, "", _describe(sends), _describe(receives))
        if sum(message.tensor.nbytes for message in sends) <= INLINE_BYTES:
            own.inline = {index: headers.to_bytes(message.tensor) for index, message in enumerate(sends)}
        theirs = peers.meet(own, [peer])[peer]
        outgoing, incoming = _match(own.sends, theirs.receives), _match(theirs.sends, own.receives)
        if (
            not (outgoing or incoming)
            or any(own.sends[send] != theirs.receives[receive] for send, receive in outgoing.items())
            or any(theirs.sends[send] != own.receives[receive] for send, receive in incoming.items())
        ):
            raise headers.mismatch(self.rank, _in_words(own), peer, _in_words(theirs))
        rooms = {send: receives[receive].tensor for send, receive in incoming.items()}
        for send in rooms.keys() & theirs.inline.keys():
            headers.copy_bytes(rooms[send], theirs.inline[send])
        peers.trade(
            [(peer, sends[send].tensor) for send in outgoing if send not in own.inline],
            [(peer, room) for send, room in rooms.items() if send not in theirs.inline],
        )
        return (
            [message for index, message in enumerate(sends) if index not in outgoing],
            [message for index, message in enumerate(receives) if index not in incoming.values()],
        )


def _describe(messages: Sequence[Message]) -> list[tuple[int, str]]:
    return [(tag, headers.describe_tensor(tensor.dtype, tensor.numel())) for _, tag, tensor in messages]


def _match(sends: Sequence[tuple[int, str]], receives: Sequence[tuple[int, str]]) -> dict[int, int]:
    """By the index of a send, that of its receive: the first with the same tag."""
    waiting: dict[int, list[int]] = {}
    for index, (tag, _) in enumerate(receives):
        waiting.setdefault(tag, []).append(index)
    return {index: waiting[tag].pop(0) for index, (tag, _) in enumerate(sends) if waiting.get(tag)}


def _in_words(header: Header) -> str:
    calls = (("send", header.sends), ("recv", header.receives))
    words = [f"{name} of {tensor} with tag {tag}" for name, messages in calls for tag, tensor in messages]
    return f"torch.distributed's {' and '.join(words)}"
