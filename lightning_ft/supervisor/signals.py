"""Who acts on which signal. The program's own handlers keep running, in the caller and where the training is."""

import functools
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Protocol

from lightning_ft.ipc.link import Link

PASSED_ON = frozenset({signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2})
"""Those that people and schedulers send to a job."""

_Handler = Callable[[int, FrameType | None], object]


class _Listener(Protocol):
    def request_stop(self, cause: str) -> None: ...

    def request_leave(self) -> None: ...

    def pass_on(self, signum: int) -> None: ...


class _Forwarder:
    """A supervisor's handler. A fork inherits it, and finds the program's own in it."""

    def __init__(self, handle: _Handler, previous: Any) -> None:
        self._handle = handle
        self.previous: Any = signal.SIG_DFL if previous is None else previous

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        self._handle(signum, frame)


@contextmanager
def forwarded_to(supervisor: _Listener, stop_signal: int | None, *, passes_on: bool) -> Iterator[None]:
    """`passes_on`: whether replicas have the program's handlers too."""
    ends = {signal.SIGTERM, stop_signal or signal.SIGTERM}
    deferred: dict[int, _Handler] = {}

    def handle(signum: int, frame: FrameType | None) -> None:
        own = forwarders[signum].previous
        if signum not in ends:
            own(signum, frame)
        elif callable(own):
            deferred[signum] = own  # It may end the process, which has a snapshot to wait for.
        if callable(own) and passes_on:
            supervisor.pass_on(signum)
        if signum == stop_signal:
            supervisor.request_stop(signal.Signals(signum).name)
        elif signum in ends:
            supervisor.request_leave()

    signums = ends | {signum for signum in PASSED_ON if callable(signal.getsignal(signum))} if _may_handle() else ()
    forwarders: dict[int, _Forwarder] = {signum: _Forwarder(handle, signal.getsignal(signum)) for signum in signums}
    for signum, forwarder in forwarders.items():
        signal.signal(signum, forwarder)
    try:
        yield
    finally:
        for signum, forwarder in forwarders.items():
            signal.signal(signum, forwarder.previous)
        forwarders.clear()  # Their cycle would keep the supervisor's descriptors open.
        for signum, own in deferred.items():
            with suppress(SystemExit):  # The call is about to end, with a status that says whether it can be resumed.
                own(signum, None)


def handle_in_replica(link: Link, stop_signal: int | None) -> None:
    """The terminal and schedulers signal the whole process group, and it is the supervisor that ends the run."""

    def handle(own: _Handler | None, signum: int, frame: FrameType | None) -> None:
        link.asked_to_leave |= signum == signal.SIGTERM
        if own is not None:
            with link.around_handlers(), suppress(*(SystemExit, KeyboardInterrupt) * (signum in ends)):
                own(signum, frame)

    if not _may_handle():
        return
    ends = {signal.SIGTERM, stop_signal or signal.SIGTERM}
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    for signum in ends | PASSED_ON:
        own = signal.getsignal(signum)
        own = own.previous if isinstance(own, _Forwarder) else own
        if callable(own) or signum == signal.SIGTERM:
            signal.signal(signum, functools.partial(handle, own if callable(own) else None))
        elif signum in ends:
            signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def _may_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
