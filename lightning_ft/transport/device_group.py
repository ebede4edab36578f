"""One rank's end of a communicator for tensors that stay on a GPU, such as NCCL's.

NCCL allows an abort only while no other thread is inside one of the communicator's calls. So each call holds a lock,
and none waits for a kernel: `close` returns at once, and a thread of its own aborts as soon as the lock is free.
"""

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed import Store

from lightning_ft.transport.channel import GroupBroken, describe_failure

T = TypeVar("T")
MakeBackend = Callable[[Store, int, int], Any]
"""From a store, a rank and a size to an unconnected backend of `torch.distributed`, such as `ProcessGroupNCCL`."""

_SHORTEST_PAUSE_S = 2e-5
_LONGEST_PAUSE_S = 1e-3

_LOAD_BYTES = 1 << 20
"""Many packets. A link with a wrong MTU, say, carries small messages only."""


class DeviceGroup:
    """It uses collectives only, since NCCL would set up a further communicator for each pair."""

    def __init__(self, rank: int, size: int, device: torch.device, timeout: float) -> None:
        """`timeout` is in seconds, for each collective."""
        self.rank = rank
        self.size = size
        self.closed = threading.Event()
        self.own_error = ""
        """What the backend has raised here. A wait in vain may as well be a peer's fault."""
        self.has_timed_out = False
        self.on_launch: Callable[[], None] = lambda: None
        self._device = device
        self._timeout = timeout
        self._store: Store | None = None  # the backend does not keep the Python half of its store alive
        self._backend: Any = None
        self._calling = threading.Lock()
        self._is_launching = False
        self._aborted = threading.Event()
        self._in_flight: Sequence[Tensor] = ()
        threading.Thread(target=self._abort_when_closed, name="device group", daemon=True).start()

    def connect(self, make_backend: MakeBackend, store: Store, *, all_to_all: bool, under_load: bool = False) -> None:
        """Also tries the collectives, whose first use makes connections. That may take any time."""

        def build() -> None:
            self._store, self._backend = store, make_backend(store, self.rank, self.size)
            self._backend.eager_connect_single_device(self._device)

        self._call(build, launches=True)
        share = -(-_LOAD_BYTES // (4 * self.size)) if under_load else 1
        counts = torch.ones(share * self.size, dtype=torch.int32, device=self._device)
        if all_to_all:
            ones, counts = counts, torch.zeros_like(counts)
            self.all_to_all(counts, ones, [share] * self.size, [share] * self.size)
        self.all_reduce(counts)
        if set(counts.tolist()) != {self.size}:
            raise GroupBroken("the devices' group has summed wrongly")

    def all_to_all(self, inbox: Tensor, outbox: Tensor, received: Sequence[int], sent: Sequence[int]) -> None:
        """Both tensors are flat, and hold a part for each rank, of these numbers of elements."""
        sizes = [[count * inbox.itemsize for count in counts] for counts in (received, sent)]
        inbox, outbox = inbox.view(torch.uint8), outbox.view(torch.uint8)
        self._complete(lambda: self._backend.alltoall_base(inbox, outbox, *sizes), inbox, outbox)

    def swap(self, inboxes: Sequence[Tensor | None], outboxes: Sequence[Tensor | None]) -> None:
        """An all-to-all of flat tensors by rank, which may lie anywhere. The same one may go to several ranks."""
        nothing = torch.empty(0, dtype=torch.uint8, device=self._device)
        incoming, outgoing = (
            [nothing if box is None or not box.numel() else box.view(torch.uint8) for box in boxes]
            for boxes in (inboxes, outboxes)
        )
        self._complete(lambda: self._backend.alltoall(incoming, outgoing), *incoming, *outgoing)

    def all_reduce(self, tensor: Tensor) -> None:
        self._complete(lambda: self._backend.allreduce([tensor]), tensor)

    def close(self) -> None:
        """Any thread may call it, at any time."""
        self.closed.set()

    def await_abort(self) -> bool:
        """For a closed group. False if a call is stuck in connecting, and so has no kernel that is in anybody's way."""
        deadline = time.monotonic() + self._timeout
        while not self._aborted.wait(0.1):
            if self._is_launching or time.monotonic() > deadline:
                return False
        return True

    def _complete(self, launch: Callable[[], Any], *tensors: Tensor) -> None:
        def keep_and_launch() -> Any:
            # If this fails, a kernel may go on using them until the abort. Freed now, they could become another's.
            self._in_flight = tensors
            return launch()

        self.on_launch()
        self._poll(self._call(keep_and_launch, launches=True))
        self._in_flight = ()

    def _poll(self, work: Any) -> None:
        """Because `wait` on unfinished work would hold up the training's stream, and the abort."""
        start = time.monotonic()
        while not self._call(work.is_completed):
            waited_s = time.monotonic() - start
            if waited_s > self._timeout:
                self.has_timed_out = True
                raise GroupBroken(f"a collective of the devices did not finish within {self._timeout:g} s")
            self.closed.wait(min(max(waited_s / 16, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S))
        self._call(work.wait)  # raises if it has failed

    def _call(self, function: Callable[[], T], *, launches: bool = False) -> T:
        with self._calling:
            # An aborted kernel ends as if it had succeeded.
            if self.closed.is_set():
                raise GroupBroken("the group was interrupted")
            self._is_launching = launches
            try:
                return function()
            except Exception as error:
                reason = describe_failure(error)
            finally:
                self._is_launching = False
            if not self.closed.is_set():
                self.own_error = reason
        raise GroupBroken(f"the devices' group failed: {reason}")

    def _abort_when_closed(self) -> None:
        self.closed.wait()
        with self._calling:
            if self._backend is not None:
                with suppress(Exception):  # it timed out, and there is nothing else to try
                    self._backend.abort()
            self._backend, self._in_flight = None, ()
        self._aborted.set()
