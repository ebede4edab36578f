"""The computers, the network, the coordinator and the disks, and what can be seen of the processes on them."""

import itertools
import math
from collections import Counter

from lightning_ft.membership.records import Host
from lightning_ft.membership.sealing import Sealer
from lightning_ft.membership.views import ReplicaId, View
from simulation.ambushes import Ambushes
from simulation.coordinator import Client, Store, TicketSealer
from simulation.devices import Symptom
from simulation.disks import Disk, Files
from simulation.groups import Fabric
from simulation.kernel import Kernel, Process
from simulation.network import Computer, Network
from simulation.scenario import Kind, Point, Scenario


class Cluster:
    def __init__(self, kernel: Kernel, scenario: Scenario) -> None:
        self.kernel = kernel
        self.scenario = scenario
        self.supervisors: list[SupervisorProcess] = []
        self.sealer = Sealer(b"token") if scenario.seals else TicketSealer(pads=scenario.seems_large)
        self.network = Network(kernel)
        self.ambushes = Ambushes(kernel, scenario.jitter)
        self.passes = self.ambushes.passes
        self.computers = [
            Computer(f"m{node}", scenario.skew ** kernel.rng.uniform(-1, 1), kernel.rng.uniform(1, 1000))
            for node in range(scenario.machines + scenario.spares)
        ]
        self.store = Store(self.computers[0] if scenario.embedded else Computer("store"))
        self.fabric = Fabric(kernel, self.network, self.passes, scenario.settings.transport_timeout)
        self.troubles: Counter[tuple[Kind, Point | None]] = Counter()
        """Those that last, with where they strike."""
        disks = [Disk(Files(self._dawdle, lambda: self.troubles[Kind.FULL_DISK, None] > 0)) for _ in self.computers]
        self.disks = [disks[0]] * len(disks) if scenario.shared_disk else disks
        self.bad_devices: list[dict[int, Symptom]] = [{} for _ in self.computers]
        """By node and local rank."""
        self._ids = itertools.count()

    def new_id(self) -> str:
        return f"#{next(self._ids)}"

    def start_coordinator(self) -> None:
        self.kernel.note("the coordinator starts, empty")
        self.store.start(Process("store"))

    def _dawdle(self) -> None:
        self.passes(Point.SNAPSHOT)
        self.kernel.sleep(self.kernel.rng.random() * 0.04)


class SupervisorProcess(Process):
    """One call of `fit` or `test` on one computer."""

    def __init__(self, cluster: Cluster, node: int, name: str, call: int) -> None:
        super().__init__(name)
        self.cluster = cluster
        self.node = node
        self.call = call
        self.computer, self.disk = cluster.computers[node], cluster.disks[node]
        self.host = Host(name, name, self.computer.name, len(cluster.supervisors), 0)
        self.coordinator = Client(cluster.kernel, cluster.network, cluster.store, self.computer, cluster.passes)
        self.newest_at_launch = self.disk.latest()
        """What the program passes as `ckpt_path`."""
        self.launched_at, self.ended_at = cluster.kernel.now, math.inf
        self.has_setup = False
        self.outcome: object = None
        """How it has left its loop, if it has."""
        self.listens = False
        cluster.supervisors.append(self)

    def now(self) -> float:
        return self.cluster.kernel.now * self.computer.clock_rate + self.computer.clock_offset_s

    def rouse(self) -> None:
        if self.listens:
            self.listens = False
            self.cluster.kernel.wake(self.threads[0], self.cluster.kernel.rng.random() * 0.003)


class ReplicaProcess(Process):
    def __init__(self, site: SupervisorProcess, replica_id: ReplicaId) -> None:
        super().__init__(f"{site.name}/{replica_id.slot}.{replica_id.incarnation}")
        self.site = site
        self.id = replica_id
        self.view: View | None = None
        self.is_stalled = False
        self.drifted_at: int | None = None
        """The step in which its weights were changed behind the others' backs."""
        self.miscomputes = False
