"""A deadline for calls that have none of their own, such as a DNS lookup."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

LONGEST_SLEEP_S = 0.1
"""Long waits are cut into these. Python runs signal handlers only while the main thread is awake, and a signal does
not wake it if it comes just before the sleep, or goes to another thread."""

NEVER_S = 10 * 365 * 86400.0
"""Stands for any longer duration, infinity too. Sockets, locks and gloo count nanoseconds in 64 bits, which hold 292
years, and gloo multiplies its timeout by five."""


class Overdue(TimeoutError):
    """A deadline has passed. Deadlines are on the clock of `time.monotonic`."""


class BackgroundCall(Future[T]):
    """Runs a function on a daemon thread. Unlike an executor's, that can be abandoned without holding up the exit."""

    def __init__(self, function: Callable[[], T]) -> None:
        super().__init__()
        self._thread = threading.Thread(target=self._call, args=(function,), name="lightning-ft-call", daemon=True)
        self._thread.start()

    def wait(self, deadline: float) -> "BackgroundCall[T]":
        while self._thread.is_alive() and (left_s := deadline - time.monotonic()) > 0:
            self._thread.join(min(left_s, LONGEST_SLEEP_S))
        if not self.done():
            raise Overdue("timed out")
        return self

    def _call(self, function: Callable[[], T]) -> None:
        try:
            self.set_result(function())
        except BaseException as error:
            self.set_exception(error)


class TimedCalls:
    """Makes one call at a time, so that a hang costs one thread however often it is tried again."""

    def __init__(self) -> None:
        self._latest: BackgroundCall[Any] | None = None

    def run(self, function: Callable[[], T], deadline: float) -> T:
        if self._latest:
            self._latest.wait(deadline)
        seconds_until(deadline)
        self._latest = call = BackgroundCall(function)
        return call.wait(deadline).result()


def seconds_until(deadline: float) -> float:
    """Raises `Overdue` if there are none."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise Overdue("timed out")
    return left
