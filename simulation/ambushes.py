"""Faults that wait for a process to pass a point of the protocol."""

from collections.abc import Callable

from simulation.kernel import Kernel, Process
from simulation.scenario import Fault, Point

LONGEST_AMBUSH_S = 0.4

Strike = Callable[[Fault, Process | None, Point | None], None]


class Ambushes:
    def __init__(self, kernel: Kernel, jitter: float) -> None:
        self._kernel = kernel
        self._jitter = jitter
        self._armed: list[tuple[Fault, Strike]] = []

    def arm(self, fault: Fault, strike: Strike) -> None:
        """If nobody passes its point for a while, it strikes anyone."""

        def expire() -> None:
            if (fault, strike) in self._armed:
                self._armed.remove((fault, strike))
                strike(fault, None, None)

        self._armed.append((fault, strike))
        self._kernel.later(LONGEST_AMBUSH_S if fault.point else 0.0, expire)

    def passes(self, point: Point) -> None:
        """The running process has come to `point`."""
        kernel = self._kernel
        for fault, strike in self._armed:
            if fault.point is point and kernel.rng.random() < 0.6 and not kernel.stopped:
                self._armed.remove((fault, strike))
                strike(fault, kernel.current.process, point)
                kernel.wait(0.0)
                return
        if self._jitter and kernel.rng.random() < self._jitter:
            kernel.sleep(kernel.rng.random() * 0.004)
