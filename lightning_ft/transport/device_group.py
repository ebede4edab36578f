"""A view's group for tensors that stay on a GPU. It lives beside the view's gloo group, and ends with it.

The backend's calls run on the gloo group's thread, which the caller can walk away from. A second thread waits for the
gloo group to break, and then aborts the backend.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Store, Work

from lightning_ft.transport.channel import Channel, GroupBroken, describe_failure

MakeBackend = Callable[[Store, int, int], Any]
"""From a store, a rank and a size to an unconnected backend of `torch.distributed`, such as `ProcessGroupNCCL`."""

_SHORTEST_PAUSE_S = 2e-5
_LONGEST_PAUSE_S = 1e-3


class DeviceGroup:
    """A `Transport` that uses collectives only, since NCCL would set up a further communicator for each pair."""

    def __init__(self, channel: Channel, device: torch.device, timeout: float) -> None:
        """`timeout` is in seconds, for the set-up and again for each operation."""
        self.rank = channel.rank
        self.size = channel.size
        self.channel = channel
        self.is_connected = False
        self.is_overdue = False
        """Whether the set-up ran into its deadline."""
        self.aborted = threading.Event()
        self._device = device
        self._timeout = timeout
        self._store = _OneRoundStore(channel)  # the backend does not keep the Python half of its store alive
        self._backend: Any = None
        self._in_flight: Sequence[Tensor] = ()
        threading.Thread(target=self._abort_when_broken, name="device group", daemon=True).start()

    def connect(self, make_backend: MakeBackend, predecessor: "DeviceGroup | None") -> None:
        """NCCL's own set-up and first collective ignore their timeouts, so the deadline is ours."""
        self.channel.all_gather(b"")  # a rank that is merely late must not use the others' time up
        alarm = threading.Timer(self._timeout, self._give_up)
        alarm.daemon = True
        alarm.start()
        try:
            if predecessor is not None and predecessor.is_connected:
                # A kernel that still waits for a lost peer would block the device calls of the new set-up.
                predecessor.aborted.wait(self._timeout)
            self._guarded(lambda: self._build(make_backend))
            self.all_reduce(torch.zeros(1, device=self._device))
            self.channel.all_gather(b"")
        finally:
            alarm.cancel()
        self.is_connected = True

    def transfer(self, sends: Sequence[tuple[int, Tensor]], receives: Sequence[tuple[int, Tensor]]) -> None:
        """As `Channel.transfer`, for flat tensors. Every rank has to call it."""
        outgoing, incoming = (
            [tensor.view(torch.uint8) for _, tensor in sorted(pairs, key=lambda pair: pair[0])]
            for pairs in (sends, receives)
        )
        inbox = torch.empty(sum(map(len, incoming)), dtype=torch.uint8, device=self._device)
        outbox = torch.cat([inbox[:0], *outgoing])
        sizes = self._bytes_by_peer(receives), self._bytes_by_peer(sends)
        self._complete(lambda: self._backend.alltoall_base(inbox, outbox, *sizes), inbox, outbox)
        start = 0
        for tensor in incoming:
            tensor.copy_(inbox[start : start + len(tensor)])
            start += len(tensor)

    def all_reduce(self, tensor: Tensor) -> None:
        self._complete(lambda: self._backend.allreduce([tensor]), tensor)

    def _bytes_by_peer(self, pairs: Sequence[tuple[int, Tensor]]) -> list[int]:
        sizes = [0] * self.size
        for peer, tensor in pairs:
            sizes[peer] += tensor.nbytes
        return sizes

    def _build(self, make_backend: MakeBackend) -> None:
        self._backend = make_backend(self._store, self.rank, self.size)
        self._backend.eager_connect_single_device(self._device)

    def _complete(self, launch: Callable[[], Work], *tensors: Tensor) -> None:
        # If this fails, a kernel may go on using them until the abort. Freed now, they could become somebody else's.
        self._in_flight = tensors
        self._guarded(lambda: self._await(launch()))
        self._in_flight = ()

    def _await(self, work: Work) -> None:
        """Polls, because `wait` on unfinished work would hold up the stream that the training uses."""
        start = self.channel.last_active = time.monotonic()
        while not work.is_completed():
            waited_s = time.monotonic() - start
            if waited_s > self._timeout:
                raise TimeoutError(f"a collective did not finish within {self._timeout:g} s")
            if self.channel.cancelled.wait(min(max(waited_s / 16, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)):
                return
        work.wait()  # raises if it has failed

    def _guarded(self, operation: Callable[[], object]) -> None:
        reason = "the group was interrupted"
        try:
            if not self.channel.cancelled.is_set():
                operation()
            # An aborted kernel ends as if it had succeeded. We abort only after this is set.
            if not self.channel.cancelled.is_set():
                return
        except Exception as error:
            reason = f"the devices' group failed: {describe_failure(error)}"
        self.channel.fail(reason)
        raise GroupBroken(reason)

    def _give_up(self) -> None:
        self.is_overdue = True
        self.channel.fail(f"the devices' group did not connect within {self._timeout:g} s")

    def _abort_when_broken(self) -> None:
        self.channel.cancelled.wait()
        if self.is_connected:
            self._abort()
            self.channel.released.wait()
        else:
            # What the set-up is about to create would escape a single abort.
            self._abort()
            while not self.channel.released.wait(1.0):
                self._abort()
            self._abort()
        self._backend, self._in_flight = None, ()

    def _abort(self) -> None:
        if self._backend is not None:
            with suppress(Exception):  # it timed out, and there is nothing else to try
                self._backend.abort()
        self.aborted.set()


class _OneRoundStore(Store):
    """Passes what a backend needs to find its peers over gloo: no coordinator, no keys to delete, no endless wait.

    It serves a backend whose ranks each set at most one key, before they get any, and all do one or the other.
    """

    def __init__(self, channel: Channel) -> None:
        super().__init__()
        self._channel = channel
        self._values: dict[str, bytes] | None = None

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        if self._values is not None:
            raise RuntimeError(f"the backend set {key!r} after the ranks had met")
        self._meet(key.encode() + b"\0" + value)

    def get(self, key: str) -> bytes:
        return (self._meet(b"") if self._values is None else self._values)[key]

    def wait(self, *arguments: object) -> None:
        """Does nothing, since `get` waits."""

    def _meet(self, own: bytes) -> dict[str, bytes]:
        entries = (entry.partition(b"\0") for entry in self._channel.all_gather(own) if entry)
        self._values = {key.decode(): value for key, _, value in entries}
        return self._values
