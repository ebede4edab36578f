"""Turns signals to the supervisor into requests, which it acts on in its own time."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ft.supervisor.supervisor import Supervisor


@contextmanager
def forwarded_to(supervisor: Supervisor, stop_signal: int | None) -> Iterator[None]:
    def forward(signum: int, _: object) -> None:
        if signum == stop_signal:
            supervisor.request_stop(signal.Signals(signum).name)
        else:
            supervisor.request_leave()

    on_main_thread = threading.current_thread() is threading.main_thread()
    signums = [signum for signum in {signal.SIGTERM, stop_signal} if signum is not None and on_main_thread]
    handlers = {signum: signal.signal(signum, forward) for signum in signums}
    try:
        yield
    finally:
        for signum, handler in handlers.items():
            signal.signal(signum, signal.SIG_DFL if handler is None else handler)
