"""Simulated time, and processes that take turns in it. One seed decides everything."""

import heapq
import itertools
import traceback
from collections.abc import Callable
from random import Random
from typing import NoReturn

from greenlet import GreenletExit, getcurrent, greenlet


class Process:
    """What a signal acts on. It may have several threads."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.alive = True
        self.pauses = 0
        self.paused_since = 0.0
        self.threads: list[Thread] = []

    @property
    def runs(self) -> bool:
        return self.alive and not self.pauses


class Thread:
    def __init__(self, process: Process, body: Callable[[], None]) -> None:
        self.process = process
        self.greenlet = greenlet(body)
        self.ticket = 0
        """Counts its waits, so that an alarm for an earlier one is ignored."""
        self.overdue = False


class Kernel:
    def __init__(self, rng: Random, *, tracing: bool) -> None:
        self.rng = rng
        self.now = 0.0
        self.tracing = tracing
        self.trace: list[str] = []
        self.violation: str | None = None
        self.stopped = False
        self.current = Thread(Process("world"), lambda: None)
        self._idle = self.current
        self._hub = getcurrent()
        self._agenda: list[tuple[float, int, Thread | Callable[[], object], int]] = []
        self._order = itertools.count()
        self._threads: list[Thread] = []

    def note(self, line: str) -> None:
        if self.tracing and not self.stopped:
            self.trace.append(f"{self.now:8.4f}  {self.current.process.name:<10} {line}")

    def fail(self, violation: str) -> None:
        """Ends the schedule at its next turn. An exception would have to pass through the code under test."""
        if not self.stopped:
            self.note(f"VIOLATION: {violation}")
            self.violation, self.stopped = violation, True

    def spawn(self, process: Process, body: Callable[[], None], delay_s: float = 0.0) -> Thread:
        def guarded() -> None:
            try:
                body()
            except Exception as error:
                self.note(traceback.format_exc())
                self.fail(f"crash: {process.name} raised {error!r}")

        thread = Thread(process, guarded)
        thread.greenlet.parent = self._hub
        process.threads.append(thread)
        self._threads.append(thread)
        self.wake(thread, delay_s)
        return thread

    def later(self, delay_s: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), action, 0))

    def wake(self, thread: Thread, delay_s: float = 0.0) -> None:
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._order), thread, thread.ticket))

    def wait(self, timeout_s: float) -> None:
        """Until the timeout or a `wake`. In a killed process it never returns."""
        if self.stopped and self.current is self._idle:
            self._unwind()
        self.wake(self.current, timeout_s)
        self._hub.switch()

    def sleep(self, seconds: float) -> None:
        deadline = self.now + seconds
        self.wait(seconds)
        while self.now < deadline:
            self.wait(deadline - self.now + 1e-9)

    def resume(self, process: Process) -> None:
        process.pauses -= 1
        for thread in process.threads:
            if thread.overdue:
                self.wake(thread, self.rng.random() * 1e-3)

    def run(self, until: Callable[[], bool]) -> None:
        """`until` is asked after each action that was planned with `later`."""
        agenda = self._agenda
        while agenda and not self.stopped:
            self.now, _, item, ticket = heapq.heappop(agenda)
            if not isinstance(item, Thread):
                item()
                self.stopped |= until()
            elif item.ticket == ticket and item.process.alive:
                item.overdue = item.process.pauses > 0
                if not item.overdue:
                    item.ticket += 1
                    self.current = item
                    item.greenlet.switch()
                    self.current = self._idle
        self.stopped = True
        for thread in self._threads:
            thread.greenlet.throw()

    @staticmethod
    def _unwind() -> NoReturn:
        raise GreenletExit
