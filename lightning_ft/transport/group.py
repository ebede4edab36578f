"""A gloo group that can be walked away from.

Every gloo call, the constructor and destructor included, runs on one daemon thread. The caller only waits for that
thread's answer or for an interrupt, so no peer and no store can hold it.
"""

import atexit
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, TypeVar, cast

import torch.distributed
from torch.distributed import Store

from lightning_ft.deadlines import LONGEST_SLEEP_S, NEVER_S
from lightning_ft.transport import gloo_flags
from lightning_ft.transport.channel import Channel, GroupBroken, describe_failure
from lightning_ft.transport.records import RecordStore
from lightning_ft.transport.sockets import Address, shut_connections, stand_in_for

T = TypeVar("T")

_EXIT_PATIENCE_S = 3.0
_MOST_HANG_UPS = 12


class Group:
    """One rank's end of a group. Once broken it stays broken, and frees its threads and sockets by itself."""

    def __init__(
        self,
        connect: Callable[[], Store],
        prefix: str,
        rank: int,
        size: int,
        *,
        timeout: float,
        fast: bool,
        full_mesh: bool,
        host: str | None = "127.0.0.1",
    ) -> None:
        """Returns at once, and connects in the background.

        Args:
            connect: Returns a store client. It is called on the group's thread, and may block. No request that we
                make waits on the server, so successive groups can share one client.
            prefix: Of this group's keys in the store. No other group may ever use it.
            timeout: In seconds, for the construction and for each operation.
            fast: Use rank-as-sequence-number, and lazy connections unless `full_mesh`.
            full_mesh: Whether every rank will talk to every other. If not, each has O(log N) connections.
            host: The address to listen on. `None` leaves it to `GLOO_SOCKET_IFNAME` or the host's name.
        """
        if not 0 <= rank < size:
            raise ValueError(f"There is no rank {rank} in a group of {size}.")
        self.rank = rank
        self.size = size
        self._timeout = min(timeout, NEVER_S)
        self._lazy = gloo_flags.connects_lazily(default=fast and not full_mesh)
        self._pid = os.getpid()
        self._created = time.monotonic()
        self._channel: Channel | None = None

        self._jobs: SimpleQueue[Callable[[Channel], Any] | None] = SimpleQueue()
        self._answers: SimpleQueue[tuple[Any, BaseException | None] | None] = SimpleQueue()
        self._one_caller = threading.Lock()

        self._reasons: list[str] = []  # the first one counts
        self._first_interrupt = threading.Lock()
        self._cancelled = threading.Event()
        # Emptied before our listener closes, because its port may then pass to a stranger.
        self._listeners: dict[int, Address] = {}
        self._listeners_lock = threading.Lock()

        self._thread = threading.Thread(
            target=self._serve, args=(connect, prefix, fast, full_mesh, host), name=f"group {prefix}", daemon=True
        )
        _groups.add(self)
        self._thread.start()

    def run(self, work: Callable[[Channel], T]) -> T:
        """Runs `work` on the group's thread, and returns what it returns or raises what it raises.

        Raises:
            GroupBroken: On a transport error, a timeout or an interrupt. Abandoned work may go on writing into its
                tensors for a moment, so do not use them again.
        """
        with self._one_caller:
            return cast(T, self._finish(work))

    def start(self, work: Callable[[Channel], object]) -> None:
        """The first half of `run`. Nothing else may be run before `finish`."""
        self._jobs.put(work)

    def finish(self) -> None:
        with self._one_caller:
            self._finish(None)

    def _finish(self, work: Callable[[Channel], object] | None) -> object:
        if self._reasons:
            raise GroupBroken(self._reasons[0])
        try:
            if work is not None:
                self._jobs.put(work)
            answer = self._await_answer()
        except BaseException as error:
            # Ctrl-C, say. The work goes on without a caller, and its answer would reach the next one.
            self.interrupt(f"the caller left with {type(error).__name__}")
            raise
        if answer is None:
            self._answers = SimpleQueue()  # A late answer goes to the old one, or its tensors would stay on their GPU.
            raise GroupBroken(self._reasons[0])
        result, failure = answer
        if failure is not None:
            raise failure
        return result

    def interrupt(self, reason: str) -> None:
        """Breaks the group, and shuts its sockets so that the peers notice. Any thread may call it, at any time."""
        if os.getpid() != self._pid:
            return  # a forked child shares these sockets with their owner
        if not self._reasons:
            self._reasons.append(reason)
        if not self._first_interrupt.acquire(blocking=False):
            return
        try:
            self._cancelled.set()
            self._wake_gloo()
        finally:
            self._answers.put(None)
            self._jobs.put(None)

    def close(self) -> None:
        """Breaks the group. Its threads and sockets are freed in the background."""
        self.interrupt("the group was closed")

    def wait_released(self, timeout: float) -> bool:
        """Waits until a broken group has freed everything, and says whether it has."""
        self._thread.join(timeout)
        return not self._thread.is_alive()

    def _await_answer(self) -> tuple[Any, BaseException | None] | None:
        called = time.monotonic()
        while True:
            channel = self._channel
            since = self._created if channel is None else max(called, channel.last_active)
            remaining_s = since + self._timeout - time.monotonic()
            if remaining_s <= 0:
                what = "the group did not connect" if channel is None else "an operation did not finish"
                self.interrupt(f"{what} within {self._timeout:g} s")
                return None
            try:
                return self._answers.get(timeout=min(remaining_s, LONGEST_SLEEP_S))
            except Empty:
                continue

    def _wake_gloo(self) -> None:
        with self._listeners_lock:
            own = self._listeners.get(self.rank)
            if own is None:
                return
            if shut_connections(own, set(self._listeners.values()) - {own}):
                with suppress(RuntimeError):  # the interpreter is shutting down
                    threading.Thread(target=self._hang_up_further_calls, daemon=True).start()
            if self._lazy and self._channel is not None:
                stand_in_for(self._channel.awaited.copy(), own)
            elif not self._lazy and self._channel is None:
                stand_in_for((rank for rank in range(self.size) if rank != self.rank), own)

    def _hang_up_further_calls(self) -> None:
        """Calls to a peer that is cut off would ring for minutes, and hold the group's thread and sockets."""
        for attempt in range(_MOST_HANG_UPS):
            self._thread.join(0.005 * 2**attempt)
            with self._listeners_lock:
                if (own := self._listeners.get(self.rank)) is None:
                    return
                shut_connections(own, set(self._listeners.values()) - {own})

    def _serve(self, connect: Callable[[], Store], prefix: str, fast: bool, full_mesh: bool, host: str | None) -> None:
        # Gloo does not keep the Python half of its store alive, and the listener must outlive `_listeners`.
        keep_alive: list[object] = []
        try:
            self._channel = Channel(
                self._build(connect(), prefix, fast, host, keep_alive) if self.size > 1 else None,
                self.rank,
                self.size,
                timeout=self._timeout,
                full_mesh=full_mesh,
                cancelled=self._cancelled,
                on_failure=self.interrupt,
            )
            while self._do_next_job(self._channel):
                pass
        except Exception as error:
            self.interrupt(f"the group could not connect: {describe_failure(error)}")
        finally:
            self.interrupt("the group's thread ended")
            with self._listeners_lock:
                listeners, self._listeners = self._listeners, {}
            if own := listeners.pop(self.rank, None):
                shut_connections(own, set(listeners.values()))  # those made since the interrupt
            keep_alive.clear()
            if self._channel is not None:
                self._channel.release()

    def _do_next_job(self, channel: Channel) -> bool:
        work, answers = self._jobs.get(), self._answers
        if work is None or self._reasons:
            return False
        try:
            answers.put((work(channel), None))
        except GroupBroken as error:
            self.interrupt(str(error))
        except BaseException as error:
            answers.put((None, error))
        return True

    def _build(self, store: Store, prefix: str, fast: bool, host: str | None, keep_alive: list[object]) -> Any:
        gloo: Any = torch.distributed.ProcessGroupGloo  # torch's stubs leave out most of it
        with ExitStack() as flag:

            def on_record(rank: int, listener: Address) -> None:
                flag.close()  # gloo has read the flag by the time it has a record, and is about to wait
                with self._listeners_lock:
                    self._listeners[rank] = listener

            records = RecordStore(
                store, prefix, self.size, lazy=self._lazy, cancelled=self._cancelled, on_record=on_record
            )
            options = gloo._Options()
            keep_alive += [records, options]
            flag.enter_context(gloo_flags.rank_as_sequence_number(fast))
            with gloo_flags.threads_that_do_not_preempt():
                options._devices = [_create_device(gloo, host, lazy=self._lazy)]
            options._threads = 1
            # Long on purpose: a slow peer is no failure, and `stand_in_for` ends the wait for a dead one.
            options._timeout = timedelta(seconds=max(self._timeout, 0.001))
            return gloo(records, self.rank, self.size, options)


def _create_device(gloo: Any, host: str | None, *, lazy: bool) -> Any:
    if host is not None:
        return gloo.create_device(hostname=host, lazy_init=lazy)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        return gloo.create_device(interface=interface, lazy_init=lazy)
    return gloo.create_default_device(lazy_init=lazy)


_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """A daemon thread that returns from gloo while the interpreter is shutting down aborts the process."""
    groups = list(_groups)
    for group in groups:
        group.close()
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    for group in groups:
        group.wait_released(max(deadline - time.monotonic(), 0))
