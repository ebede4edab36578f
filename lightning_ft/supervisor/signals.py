"""Who acts on which signal. The program's own handlers keep running, where the training is."""

import signal
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any, Protocol

from lightning_ft.ipc.link import Handler, Link

PASSED_ON = frozenset({signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2})
"""Those that people and schedulers send to a job."""


class _Listener(Protocol):
    def request_stop(self, cause: str) -> None: ...

    def request_leave(self) -> None: ...

    def interrupt(self) -> None: ...

    def pass_on(self, signum: int) -> None: ...


class _Forwarder:
    """A supervisor's handler. A fork inherits it, and finds the program's own in it."""

    def __init__(self, handle: Handler, previous: Any) -> None:
        self._handle = handle
        self.previous: Any = signal.SIG_DFL if previous is None else previous

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        self._handle(signum, frame)


@contextmanager
def forwarded_to(supervisor: _Listener, stop_signal: int | None) -> Iterator[None]:
    """A handler of a signal that ends the run is left to replicas: here it would save the first weights, or exit."""
    ends = _ends(stop_signal)

    def handle(signum: int, frame: FrameType | None) -> None:
        if signum == signal.SIGINT:
            return supervisor.interrupt()
        own = forwarders[signum].previous
        if signum not in ends:
            own(signum, frame)
        if callable(own):
            supervisor.pass_on(signum)
        if signum == stop_signal:
            supervisor.request_stop(signal.Signals(signum).name)
        elif signum in ends:
            supervisor.request_leave()

    signums = ends | {signum for signum in PASSED_ON if callable(signal.getsignal(signum))}
    signums |= {signal.SIGINT} if signal.getsignal(signal.SIGINT) is signal.default_int_handler else set()
    forwarders = {signum: _Forwarder(handle, signal.getsignal(signum)) for signum in signums if _may_handle()}
    for signum, forwarder in forwarders.items():
        signal.signal(signum, forwarder)
    try:
        yield
    finally:
        for signum, forwarder in forwarders.items():
            signal.signal(signum, forwarder.previous)
        forwarders.clear()  # Their cycle would keep the supervisor's descriptors open.


def handle_in_replica(link: Link, stop_signal: int | None) -> None:
    """The terminal and schedulers signal the whole process group, and it is the supervisor that ends the run."""

    def handle(signum: int, frame: FrameType | None) -> None:
        link.vitals.asked_to_leave |= signum == signal.SIGTERM
        if signum in link.ends:
            link.signals.add(signum)
        else:
            with link.around_handlers():
                link.handlers[signum](signum, frame)

    if not _may_handle():
        return
    link.ends = _ends(stop_signal)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    for signum in link.ends | PASSED_ON:
        own = signal.getsignal(signum)
        own = own.previous if isinstance(own, _Forwarder) else own
        if callable(own):
            link.handlers[signum] = own
        if callable(own) or signum == signal.SIGTERM:
            signal.signal(signum, handle)
        elif signum in link.ends:
            signal.signal(signum, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, [])


def run_agreed_handlers(link: Link, signums: Iterable[int]) -> None:
    """Between two steps, on all members, so that a handler may stop the training or save a checkpoint."""
    for signum in signums:
        link.signals.discard(signum)
        if signum in link.handlers:
            link.handlers[signum](signum, None)


def run_last_handlers(link: Link) -> None:
    """As a replica's work ends. Any earlier, one that exits or stops the training would cost the snapshot."""
    for signum in link.signals & link.handlers.keys():
        with link.around_handlers(), suppress(SystemExit, KeyboardInterrupt):
            link.handlers[signum](signum, None)


def _ends(stop_signal: int | None) -> set[int]:
    return {signal.SIGTERM, stop_signal or signal.SIGTERM}


def _may_handle() -> bool:
    return threading.current_thread() is threading.main_thread()
