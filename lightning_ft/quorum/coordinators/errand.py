"""A deadline for calls that have none of their own, such as a DNS lookup."""

import threading
import time
from collections.abc import Callable
from concurrent import futures
from typing import Generic, TypeVar

T = TypeVar("T")


class Errand(Generic[T]):
    """Runs one function at a time on a daemon thread, so a hang costs one thread however often it is tried again."""

    def __init__(self) -> None:
        self._latest: futures.Future[T] | None = None

    def run(self, function: Callable[[], T], deadline: float) -> T:
        """Raises `TimeoutError` at `deadline`, which is on the clock of `time.monotonic`."""
        if self._latest:
            _await(self._latest, deadline)
        seconds_until(deadline)
        outcome = self._latest = futures.Future()

        def work() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=work, name="lightning-ft-errand", daemon=True).start()
        _await(outcome, deadline)
        return outcome.result()


def seconds_until(deadline: float) -> float:
    """Raises `TimeoutError` if there are none."""
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError("timed out")
    return left


def _await(outcome: futures.Future[T], deadline: float) -> None:
    if not futures.wait([outcome], max(deadline - time.monotonic(), 0)).done:
        raise TimeoutError("timed out")
