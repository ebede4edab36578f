"""The operations of a breakable group.

When a connection fails, gloo wakes those who wait for a message that has not started, but not those whose message is
on its way: they sleep out the whole timeout. So a long wait here is always for a receive too short to arrive in
parts, and it proves that the other messages are through.
"""

import struct
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp, Work

from lightning_ft.transport import hypercube
from lightning_ft.transport.scratch import Scratch

_LENGTH = struct.Struct("!Q")
_ENTRY = struct.Struct("!IQ")  # a rank, and the length of its payload
_INLINE_BYTES = 1200  # with both headers, a frame fits one Ethernet packet
_FRAME_BYTES = _LENGTH.size + _INLINE_BYTES
_FRAME_TAG, _DATA_TAG, _END_TAG, _UNUSED_TAG, _EXPECTED_DATA_TAG, _EXPECTED_END_TAG = range(6)

_FLUSH_TIMEOUT = timedelta(seconds=2)
"""For a short send that the peer is known to expect. It is written at once, or its connection is dead."""

_ALL_REDUCE_STALL_TIMEOUT = timedelta(seconds=60)
"""For one chunk of an all-reduce that every rank has entered."""


class GroupBroken(Exception):
    """A transport error, a timeout or an interrupt has ended the group."""


class Channel:
    """What `Group.run` hands to its work. Use it only there, on the group's thread."""

    def __init__(
        self,
        gloo: Any,
        rank: int,
        size: int,
        *,
        timeout: float,
        full_mesh: bool,
        cancelled: threading.Event,
        on_failure: Callable[[str], None],
    ) -> None:
        """`gloo` is a `ProcessGroupGloo`, or `None` for a single rank."""
        self.rank = rank
        self.size = size
        self.last_active = time.monotonic()
        self._gloo = gloo
        self._timeout = timedelta(seconds=max(timeout, 0.001))  # gloo reads 0 ms as "no timeout"
        self.cancelled = cancelled
        self.fail = on_failure
        """Breaks the group. Unlike the operations, any thread may call it."""
        self.is_mesh = full_mesh or size <= 2
        self.awaited: set[int] = set()
        """The peers that gloo may have been asked to connect to."""
        self.released = threading.Event()
        """Set once the group is broken, and nothing writes into the tensors of abandoned work any more."""
        self.scratch = Scratch()
        self.subchannels: dict[tuple[int, ...], object] = {}
        self._contacted: set[int] = set()
        # Gloo spins on a message whose buffer is gone, so all are kept until the peers are known to have them.
        self._posted: dict[int, list[Work]] = {}
        self._expected: list[list[Work]] = []
        self._frames: dict[int, tuple[bytearray, Tensor]] = {}
        self._nothing = self._frame(rank)[1][:0]

    def all_gather(self, payload: bytes) -> list[bytes]:
        """Returns every rank's payload, by rank. Returning implies that every rank has entered the call."""
        if self.is_mesh:
            payloads = self._swap([peer for peer in range(self.size) if peer != self.rank], payload)
            payloads.insert(self.rank, payload)
        else:
            payloads = self._gather_over_hypercube(payload)
        self._posted.clear()
        return payloads

    def swap(self, peers: Sequence[int], payload: bytes) -> list[bytes]:
        """An all-gather with `peers` alone, which are in ascending order. Returns their payloads."""
        if len(peers) == self.size - 1:
            # By the same way, so that a peer that is in `all_gather` instead gets an answer that it can read.
            payloads = self.all_gather(payload)
            del payloads[self.rank]
            return payloads
        payloads = self._swap(peers, payload)
        self._forget_posted(peers)
        return payloads

    def transfer(self, sends: Sequence[tuple[int, Tensor]] = (), receives: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Sends and receives (peer, tensor) pairs all at once. Between two ranks they are matched in order.

        Both ends must list the same sizes in the same call: gloo aborts a process that is sent more than it expects.
        It returns once the receives are complete. The sends are complete, and their tensors free to change, only
        after the next `all_gather`, `swap` or `confirm`. Empty tensors are skipped.

        Gloo takes contiguous memory of the host, so other tensors are staged through that.
        """
        for peer, tensor in (*sends, *receives):
            if peer == self.rank or not 0 <= peer < self.size:
                raise ValueError(f"Rank {self.rank} of {self.size} has no peer {peer}.")
            _check_tensor(tensor)
        # One copy of a tensor serves all the peers that it goes to.
        outgoing = {key: _on_host(tensor) for key, tensor in {id(tensor): tensor for _, tensor in sends}.items()}
        incoming = [(peer, _room_on_host(tensor)) for peer, tensor in receives]
        self._guarded(self._transfer, [(peer, outgoing[id(tensor)]) for peer, tensor in sends], incoming)
        for (_, tensor), (_, staged) in zip(receives, incoming, strict=True):
            if staged is not tensor:
                tensor.copy_(staged)

    def expect(self, receives: Sequence[tuple[int, Tensor]]) -> list[Work]:
        """Posts the receives of a later `deliver`, whose data can then leave at once. They are flat, and on the host.

        Nothing but `deliver` fills them, so this is safe before the peers are known to agree on the sizes.
        """
        expected: list[Work] = []
        self._expected.append(expected)
        self._guarded(self._post_pairs, self._receive, receives, expected)
        return expected

    def deliver(self, sends: Sequence[tuple[int, Tensor]], expected: Sequence[Work]) -> None:
        """As `transfer`, with what `expect` has returned. At most one tensor goes to each peer."""
        self._guarded(self._deliver, sends, expected)
        self._expected = [each for each in self._expected if each is not expected]

    def confirm(self, peers: Sequence[int]) -> None:
        """Completes the earlier transfers with `peers`, which call this too."""
        self._swap(sorted(peers), b"")
        self._forget_posted(peers)

    def route(self, source: int, target: int) -> list[int]:
        """The ranks by which data travels without a further connection, both ends included."""
        return [source, target] if self.is_mesh else hypercube.route(source, target, self.size)

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums `tensor` over the ranks, in place, with gloo's own ring algorithm."""
        _check_tensor(tensor)
        if self.size > 1:
            # Gloo's own waits may miss a failure, so they must be short. The long wait for a slow rank comes first.
            self.all_gather(b"")
            staged = _on_host(tensor)
            self._guarded(self._all_reduce, staged)
            if staged is not tensor:
                tensor.copy_(staged)

    def note_activity(self) -> None:
        """The group's timeout counts from here."""
        self.last_active = time.monotonic()

    def release(self) -> None:
        """Destroys the gloo group, which blocks for some tens of milliseconds."""
        # A lazy device aborts the process if a connection fails while it is being destroyed, so close them all first.
        # A receive that nobody answers does that: it finds its connection closed, or times out and closes every one.
        for peer in self._contacted:
            with suppress(Exception):
                self._gloo.recv([self._nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._contacted.clear()
        self._expected.clear()
        self._posted.clear()
        self.scratch.clear()
        self.subchannels.clear()
        self._gloo = None  # last, because this is the one destructor that lets go of the GIL
        self.released.set()

    def _forget_posted(self, peers: Sequence[int]) -> None:
        for peer in peers:
            self._posted.pop(peer, None)

    def _guarded(self, operation: Callable[..., None], *arguments: object) -> None:
        self.note_activity()
        try:
            operation(*arguments)
        except Exception as error:
            reason = describe_failure(error)
        else:
            return
        # Raised out here, so that no traceback keeps gloo's objects alive and destroys them on another thread.
        self.fail(reason)
        raise GroupBroken(reason)

    def _gather_over_hypercube(self, payload: bytes) -> list[bytes]:
        """What a corner knows doubles with each dimension. A guest hands its payload in first, and gets all last."""
        known = _ENTRY.pack(self.rank, len(payload)) + payload
        companion = hypercube.companion(self.rank, self.size)
        if companion is not None:
            known += self._swap([companion], known)[0]
        if companion is not None and companion < self.rank:
            known = self._swap([companion], b"")[0]
        else:
            for neighbour in hypercube.neighbours(self.rank, self.size):
                known += self._swap([neighbour], known)[0]
            if companion is not None:
                self._swap([companion], known)
        payloads, position = [b""] * self.size, 0
        while position < len(known):
            rank, length = _ENTRY.unpack_from(known, position)
            position += _ENTRY.size + length
            payloads[rank] = known[position - length : position]
        return payloads

    def _swap(self, peers: Sequence[int], payload: bytes) -> list[bytes]:
        """Gives `payload` to each of `peers`, which are in ascending order, and returns theirs."""
        inline = payload if len(payload) <= _INLINE_BYTES else b""
        self._frame(self.rank)[0][: _LENGTH.size + len(inline)] = _LENGTH.pack(len(payload)) + inline
        self._guarded(self._swap_frames, peers)
        payloads, long = {}, {}
        for peer in peers:
            frame = self._frame(peer)[0]
            (length,) = _LENGTH.unpack_from(frame)
            if length > _INLINE_BYTES:
                payloads[peer] = long[peer] = bytearray(length)
            else:
                payloads[peer] = frame[_LENGTH.size : _LENGTH.size + length]
        sends = []
        if len(payload) > _INLINE_BYTES:
            own = torch.frombuffer(bytearray(payload), dtype=torch.uint8)
            sends = [(peer, own) for peer in peers]
        if sends or long:
            receives = [(peer, torch.frombuffer(memory, dtype=torch.uint8)) for peer, memory in long.items()]
            self._guarded(self._transfer, sends, receives)
            self._guarded(self._swap_frames, peers if sends else list(long))  # as receipts
        return [bytes(payloads[peer]) for peer in peers]

    def _swap_frames(self, peers: Sequence[int]) -> None:
        arrivals, departures = [], []
        for peer in peers:
            # The receive comes first, so a peer's frame proves that it has already asked for ours.
            arrivals.append(self._receive(self._frame(peer)[1], peer, _FRAME_TAG))
            departures.append(self._send(self._frame(self.rank)[1], peer, _FRAME_TAG))
        for arrival in arrivals:
            arrival.wait(self._timeout)
        for departure in departures:
            departure.wait(_FLUSH_TIMEOUT)

    def _frame(self, rank: int) -> tuple[bytearray, Tensor]:
        if rank not in self._frames:
            memory = bytearray(_FRAME_BYTES)
            self._frames[rank] = memory, torch.frombuffer(memory, dtype=torch.uint8)
        return self._frames[rank]

    def _transfer(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Each peer's tensors are followed by an empty end mark, and we wait for those."""
        outgoing, incoming = _by_peer(sends), _by_peer(receives)
        end_marks = []
        # The first message on a lazy connection blocks until the peer posts one too. Ascending order cannot deadlock.
        for peer in sorted(outgoing.keys() | incoming.keys()):
            if peer in incoming:
                for tensor in incoming[peer]:
                    self._receive(tensor, peer, _DATA_TAG)
                end_marks.append(self._receive(self._nothing, peer, _END_TAG))
            if peer in outgoing:
                for tensor in outgoing[peer]:
                    self._send(tensor, peer, _DATA_TAG)
                self._send(self._nothing, peer, _END_TAG)
        for end_mark in end_marks:
            end_mark.wait(self._timeout)

    def _post_pairs(
        self, post: Callable[[Tensor, int, int], Work], pairs: Sequence[tuple[int, Tensor]], posted: list[Work]
    ) -> None:
        for peer, tensor in sorted(pairs, key=lambda pair: pair[0]):
            if tensor.numel():
                posted += post(tensor, peer, _EXPECTED_DATA_TAG), post(self._nothing, peer, _EXPECTED_END_TAG)

    def _deliver(self, sends: Sequence[tuple[int, Tensor]], expected: Sequence[Work]) -> None:
        self._post_pairs(self._send, sends, [])
        for end_mark in expected[1::2]:
            end_mark.wait(self._timeout)

    def _all_reduce(self, tensor: Tensor) -> None:
        self._expect((self.rank - 1) % self.size)
        self._expect((self.rank + 1) % self.size)
        self._gloo.allreduce(tensor, ReduceOp.SUM, min(self._timeout, _ALL_REDUCE_STALL_TIMEOUT)).wait()

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._post(self._gloo.send, tensor, peer, tag)

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._post(self._gloo.recv, tensor, peer, tag)

    def _post(self, method: Callable[[list[Tensor], int, int], Work], tensor: Tensor, peer: int, tag: int) -> Work:
        self._expect(peer)
        self._contacted.add(peer)
        posted = self._posted.setdefault(peer, [])
        posted.append(method([tensor], peer, tag))
        if self.cancelled.is_set():  # a lazy connection that was made just now may have escaped being shut
            raise GroupBroken("the group was interrupted")
        return posted[-1]

    def _expect(self, peer: int) -> None:
        # In this order: an interrupt that comes too late to stop us then knows whom we are about to wait for.
        self.awaited.add(peer)
        if self.cancelled.is_set():
            raise GroupBroken("the group was interrupted")


def describe_failure(error: Exception) -> str:
    """The gist of an error from gloo or the store, without its source location, advice and C++ stack."""
    line = str(error).strip().partition("\n")[0].partition(". This is typically")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line) or type(error).__name__


def _by_peer(pairs: Sequence[tuple[int, Tensor]]) -> dict[int, list[Tensor]]:
    tensors: dict[int, list[Tensor]] = {}
    for peer, tensor in pairs:
        if tensor.numel():
            tensors.setdefault(peer, []).append(tensor)
    return tensors


def _on_host(tensor: Tensor) -> Tensor:
    staged = _room_on_host(tensor)
    return tensor if staged is tensor else staged.copy_(tensor)


def _room_on_host(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and tensor.is_contiguous() else torch.empty(tensor.shape, dtype=tensor.dtype)


def _check_tensor(tensor: Tensor) -> None:
    if tensor.is_meta or tensor.layout != torch.strided:
        raise ValueError(f"Expected a dense tensor with values, got a {tensor.layout} one on {tensor.device}.")
