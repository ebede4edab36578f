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

_LENGTH = struct.Struct("!Q")
_INLINE_BYTES = 1200  # with both headers, a frame fits one Ethernet packet
_FRAME_BYTES = _LENGTH.size + _INLINE_BYTES
_FRAME_TAG, _DATA_TAG, _RECEIPT_TAG, _UNUSED_TAG = range(4)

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
        self._cancelled = cancelled
        self._on_failure = on_failure
        self._is_ring = not full_mesh and size > 3  # a ring of three is a full mesh
        self._others = [other for other in range(size) if other != rank]
        self._contacted: set[int] = set()
        # Gloo spins on a message whose buffer is gone, so those of a failed operation are kept until `release`.
        self._posted: list[Work] = []
        self._memory = [bytearray(_FRAME_BYTES) for _ in range(size)]
        self._frames = [torch.frombuffer(memory, dtype=torch.uint8) for memory in self._memory]
        self._nothing = self._frames[rank][:0]

    def all_gather(self, payload: bytes) -> list[bytes]:
        """Returns every rank's payload, by rank. Returning implies that every rank has entered the call."""
        inline = payload if len(payload) <= _INLINE_BYTES else b""
        self._memory[self.rank][: _LENGTH.size + len(inline)] = _LENGTH.pack(len(payload)) + inline
        self._guarded(self._gather_frames)
        lengths = [_LENGTH.unpack_from(memory)[0] for memory in self._memory]
        long = {
            rank: bytearray(payload if rank == self.rank else length)
            for rank, length in enumerate(lengths)
            if length > _INLINE_BYTES
        }
        if long:
            self._spread({rank: torch.frombuffer(memory, dtype=torch.uint8) for rank, memory in long.items()})
        return [
            bytes(long[rank] if rank in long else self._memory[rank][_LENGTH.size : _LENGTH.size + length])
            for rank, length in enumerate(lengths)
        ]

    def transfer(self, sends: Sequence[tuple[int, Tensor]] = (), receives: Sequence[tuple[int, Tensor]] = ()) -> None:
        """Sends and receives (peer, tensor) pairs all at once. Between two ranks they are matched in order.

        Both ends must agree on each size: gloo aborts a process that is sent more than it expects. A sender returns
        once its receiver has confirmed, which that does in the order of `receives`. Empty tensors are skipped.
        """
        for peer, tensor in (*sends, *receives):
            if peer == self.rank or not 0 <= peer < self.size:
                raise ValueError(f"Rank {self.rank} of {self.size} has no peer {peer}.")
            _check_tensor(tensor)
        self._guarded(
            self._transfer,
            [(peer, tensor) for peer, tensor in sends if tensor.numel()],
            [(peer, tensor) for peer, tensor in receives if tensor.numel()],
        )

    def all_reduce(self, tensor: Tensor) -> None:
        """Sums `tensor` over the ranks, in place, with gloo's own ring algorithm."""
        _check_tensor(tensor)
        if self.size > 1:
            # Gloo's own waits may miss a failure, so they must be short. The long wait for a slow rank comes first.
            self.all_gather(b"")
            self._guarded(self._all_reduce, tensor)

    def release(self) -> None:
        """Destroys the gloo group, which blocks for some tens of milliseconds."""
        # A lazy device aborts the process if a connection fails while it is being destroyed, so close them all first.
        # A receive that nobody answers does that: it finds its connection closed, or times out and closes every one.
        for peer in self._contacted:
            with suppress(Exception):
                self._gloo.recv([self._nothing], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._contacted.clear()
        self._posted.clear()
        self._gloo = None  # last, because this is the one destructor that lets go of the GIL

    def _guarded(self, operation: Callable[..., None], *arguments: object) -> None:
        self.last_active = time.monotonic()
        try:
            operation(*arguments)
        except Exception as error:
            reason = describe_failure(error)
        else:
            self._posted.clear()
            return
        # Raised out here, so that no traceback keeps gloo's objects alive and destroys them on another thread.
        self._on_failure(reason)
        raise GroupBroken(reason)

    def _gather_frames(self) -> None:
        if not self._is_ring:
            self._swap_frames([(peer, self.rank, peer) for peer in self._others])
            return
        left, right = self._around(-1), self._around(1)
        for hops in range(1, self.size // 2 + 1):
            swaps = [
                (left, self._around(hops - 1), self._around(-hops)),
                (right, self._around(1 - hops), self._around(hops)),
            ]
            self._swap_frames(sorted(swaps))

    def _swap_frames(self, swaps: Sequence[tuple[int, int, int]]) -> None:
        """Takes (peer, whose frame to send, whose frame to receive), by ascending peer: see `_transfer`."""
        arrivals, departures = [], []
        for peer, outgoing, incoming in swaps:
            # The receive comes first, so a peer's frame proves that it has already asked for ours.
            arrivals.append(self._receive(self._frames[incoming], peer, _FRAME_TAG))
            departures.append(self._send(self._frames[outgoing], peer, _FRAME_TAG))
        for arrival in arrivals:
            arrival.wait(self._timeout)
        for departure in departures:
            departure.wait(_FLUSH_TIMEOUT)

    def _spread(self, tensors: dict[int, Tensor]) -> None:
        """Fills in each tensor from the rank that is its key."""
        if not self._is_ring:
            sends = [(peer, tensors[self.rank]) for peer in self._others if self.rank in tensors]
            self.transfer(sends, [(peer, tensor) for peer, tensor in tensors.items() if peer != self.rank])
            return
        for hops in range(1, self.size):
            self.transfer(
                [(self._around(1), tensors.get(self._around(1 - hops), self._nothing))],
                [(self._around(-1), tensors.get(self._around(-hops), self._nothing))],
            )

    def _transfer(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """Each tensor is followed by an empty end mark and answered by an empty receipt, and we wait for those."""
        end_marks: dict[int, Work] = {}
        receipts = []
        # The first message on a lazy connection blocks until the peer posts one too. Ascending order cannot deadlock.
        posts = [(peer, False, index) for index, (peer, _) in enumerate(receives)]
        posts += [(peer, True, index) for index, (peer, _) in enumerate(sends)]
        for peer, is_send, index in sorted(posts):
            if is_send:
                receipts.append(self._receive(self._nothing, peer, _RECEIPT_TAG))
                self._send(sends[index][1], peer, _DATA_TAG)
                self._send(self._nothing, peer, _DATA_TAG)
            else:
                self._receive(receives[index][1], peer, _DATA_TAG)
                end_marks[index] = self._receive(self._nothing, peer, _DATA_TAG)
        departures = []
        for index, (peer, _) in enumerate(receives):
            end_marks[index].wait(self._timeout)
            departures.append(self._send(self._nothing, peer, _RECEIPT_TAG))
        for receipt in receipts:
            receipt.wait(self._timeout)
        for departure in departures:
            departure.wait(_FLUSH_TIMEOUT)

    def _all_reduce(self, tensor: Tensor) -> None:
        self._gloo.allreduce(tensor, ReduceOp.SUM, min(self._timeout, _ALL_REDUCE_STALL_TIMEOUT)).wait()

    def _send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._post(self._gloo.send, tensor, peer, tag)

    def _receive(self, tensor: Tensor, peer: int, tag: int) -> Work:
        return self._post(self._gloo.recv, tensor, peer, tag)

    def _post(self, method: Callable[[list[Tensor], int, int], Work], tensor: Tensor, peer: int, tag: int) -> Work:
        self._contacted.add(peer)
        self._posted.append(method([tensor], peer, tag))
        if self._cancelled.is_set():  # a lazy connection that was made just now may have escaped being shut
            raise GroupBroken("the group was interrupted")
        return self._posted[-1]

    def _around(self, hops: int) -> int:
        return (self.rank + hops) % self.size


def describe_failure(error: Exception) -> str:
    """The gist of an error from gloo or the store, without its source location, advice and C++ stack."""
    line = str(error).strip().partition("\n")[0].partition(". This is typically")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line) or type(error).__name__


def _check_tensor(tensor: Tensor) -> None:
    if not tensor.is_cpu or tensor.layout != torch.strided or not tensor.is_contiguous():
        raise ValueError(
            f"Expected a contiguous CPU tensor, got one of shape {tuple(tensor.shape)} on {tensor.device}."
        )
