"""Computers, with their clocks, and which of them can reach which."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from simulation.kernel import Kernel


@dataclass(eq=False)
class Computer:
    name: str
    clock_rate: float = 1.0
    clock_offset_s: float = 0.0
    powered: bool = True


Path = tuple[Computer, Computer]


class Network:
    def __init__(self, kernel: Kernel) -> None:
        self.slowdowns = 0
        self.cuts: Counter[Path] = Counter()
        self._kernel = kernel
        self._on_repair: list[Callable[[], object]] = []

    def carries(self, source: Computer, target: Computer) -> bool:
        return source.powered and target.powered and not (self.cuts and (source, target) in self.cuts)

    def connects(self, one: Computer, other: Computer) -> bool:
        return self.carries(one, other) and self.carries(other, one)

    def latency_s(self) -> float:
        return self._kernel.rng.random() * (0.08 if self.slowdowns else 0.002)

    def cut(self, paths: Iterable[Path], duration_s: float) -> None:
        cuts = Counter(paths)
        self.cuts += cuts

        def repair() -> None:
            self._kernel.note(f"repaired: {', '.join(f'{a.name}>{b.name}' for a, b in list(cuts)[:6])}")
            self.cuts -= cuts
            self.announce_repair()

        self._kernel.later(duration_s, repair)

    def after_next_repair(self, action: Callable[[], object]) -> None:
        self._on_repair.append(action)

    def announce_repair(self) -> None:
        actions, self._on_repair = self._on_repair, []
        for action in actions:
            action()
