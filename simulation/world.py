"""A cluster, and the scheduler that starts the user's program again wherever it ends unfinished."""

import io
import itertools
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import dataclass
from functools import partial
from random import Random

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.errors import UnrelatedFailure
from lightning_ft.membership.records import State
from lightning_ft.membership.sealing import Sealer
from lightning_ft.membership.storage import STATE
from simulation.coordinator import Store, TicketSealer
from simulation.disks import Disk, Files
from simulation.faults import Faults
from simulation.groups import Fabric
from simulation.kernel import Kernel, Process
from simulation.network import Computer, Network
from simulation.oracle import Oracle
from simulation.progress import PATIENCE_S, Progress
from simulation.scenario import Point, Scenario, draw
from simulation.sites import Site


@dataclass(frozen=True)
class Outcome:
    violation: str | None
    size: int
    counts: Counter[str]
    """Of faults, and of what the run went through."""
    trace: list[str]


def simulate(seed: int, *, tracing: bool = False, scenario: Scenario | None = None) -> Outcome:
    rng = Random(seed)
    world = World(Kernel(rng, tracing=tracing), scenario or draw(rng))
    world.kernel.note(repr(world.scenario))
    with redirect_stderr(_Console(world.kernel)):
        world.run()
    return Outcome(
        world.kernel.violation, world.scenario.size, world.faults.fired + world.oracle.seen, world.kernel.trace
    )


class _Console(io.StringIO):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def write(self, text: str) -> int:
        self._kernel.note(f"prints: {text.strip()}")
        return len(text)


class World:
    def __init__(self, kernel: Kernel, scenario: Scenario) -> None:
        self.kernel = kernel
        self.scenario = scenario
        self.sites: list[Site] = []
        self.sealer = Sealer(b"token") if scenario.seals else TicketSealer()
        self.network = Network(kernel)
        self.computers = [
            Computer(f"m{node}", scenario.skew ** kernel.rng.uniform(-1, 1), kernel.rng.uniform(1, 1000))
            for node in range(scenario.machines + scenario.spares)
        ]
        self.store = Store(self.computers[0] if scenario.embedded else Computer("store"), self._on_state)
        self.oracle = Oracle(self)
        self.progress = Progress(self)
        self.faults = Faults(self)
        self.fabric = Fabric(kernel, self.network, self.faults.passes, scenario.settings.transport_timeout)
        disks = [Disk(Files(self._dawdle, self.oracle.changes_disk)) for _ in self.computers]
        self.disks = [disks[0]] * len(disks) if scenario.shared_disk else disks
        self._ids = itertools.count()
        self._launches: Counter[int] = Counter()
        self._is_finished = False

    def run(self) -> None:
        if not self.scenario.embedded:
            self.start_coordinator()
        for node in range(len(self.computers)):
            is_late = self.kernel.rng.random() < (0.3 if self.scenario.settings.initial_replicas else 0.02)
            self.kernel.later(self.kernel.rng.random() * (1.0 if is_late else 0.03), partial(self._launch, node))
        self.kernel.later(self.faults.calm_from + PATIENCE_S, self.progress.runs_out)
        self.kernel.run(until=lambda: self._is_finished and not any(site.alive for site in self.sites))

    def new_id(self) -> str:
        return f"#{next(self._ids)}"

    def start_coordinator(self) -> None:
        self.kernel.note("the coordinator starts, empty")
        self.store.start(Process("store"))

    def crash(self, site: Site, down_s: float, *, powered: bool) -> None:
        site.computer.powered = powered
        site.end()
        self.kernel.later(down_s, partial(self._launch, site.node))

    def exits(self, site: Site, how: str) -> None:
        self.kernel.note(f"exits: {how}")
        self.progress.exits(site, how)
        site.end()
        self._is_finished |= how in ("completed", "too late")
        if self._is_finished:
            self.kernel.later(0.0, lambda: None)  # The kernel then looks whether all is over.
        else:
            self.kernel.later(self.kernel.rng.random() * 0.3, partial(self._launch, site.node))

    def fetch_setup(self, setup: bytes | Endpoint | None, site: Site) -> None:
        if isinstance(setup, tuple):
            library = self.sites[setup[1]]
            if not (library.runs and library.has_setup and self.network.connects(site.computer, library.computer)):
                self.kernel.sleep(self.scenario.settings.heartbeat_timeout * library.alive)
                raise UnrelatedFailure("the set-up record could not be fetched")

    def start(self, site: Site, delay_s: float = 0.0) -> None:
        self.sites.append(site)
        self.kernel.note(f"{site.name} is launched, with {site.ckpt_path}")
        if self.scenario.embedded and site.node == 0:
            self.store.start(site)
        self.kernel.spawn(site, site.main, delay_s)

    def _launch(self, node: int) -> None:
        self.computers[node].powered = True
        # After the end of training, a machine comes back only while there is an evaluation to disturb.
        if not self._is_finished or (self._launches[node] < 3 and any(s.alive and s.call for s in self.sites)):
            self._launches[node] += 1
            self.start(Site(self, node, f"m{node}-{self._launches[node]}"))

    def _on_state(self, sealed: bytes) -> None:
        self.oracle.decides(self.sealer.open(STATE, sealed, State))

    def _dawdle(self) -> None:
        self.faults.passes(Point.SNAPSHOT)
        self.kernel.sleep(self.kernel.rng.random() * 0.04)
