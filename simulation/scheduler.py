"""Starts the user's program on each computer, and again wherever it ends unfinished."""

from collections import Counter
from functools import partial

from lightning_ft.errors import FaultToleranceError, UnrelatedFailure
from lightning_ft.membership.client import CallIsOver
from simulation.cluster import Cluster
from simulation.oracle import Oracle
from simulation.progress import Progress
from simulation.replicas import ProgramError
from simulation.sites import Site


class Scheduler:
    def __init__(self, cluster: Cluster, oracle: Oracle, progress: Progress) -> None:
        self.sites: list[Site] = []
        self._cluster = cluster
        self._kernel = cluster.kernel
        self._oracle = oracle
        self._progress = progress
        self._launches: Counter[int] = Counter()
        self._is_finished = False

    @property
    def is_over(self) -> bool:
        return self._is_finished and not any(site.alive for site in self.sites)

    def begin(self) -> None:
        cluster, rng = self._cluster, self._kernel.rng
        if not cluster.scenario.embedded:
            cluster.start_coordinator()
        for node in range(len(cluster.computers)):
            is_late = rng.random() < (0.3 if cluster.scenario.settings.initial_replicas else 0.02)
            self._kernel.later(rng.random() * (1.0 if is_late else 0.03), partial(self._launch, node))

    def crash(self, site: Site, down_s: float, *, powered: bool) -> None:
        site.computer.powered = powered
        site.end()
        self._kernel.later(down_s, partial(self._launch, site.node))

    def _launch(self, node: int) -> None:
        self._cluster.computers[node].powered = True
        # After the end of training, a machine comes back only while there is an evaluation to disturb.
        if not self._is_finished or (self._launches[node] < 3 and any(s.alive and s.call for s in self.sites)):
            self._launches[node] += 1
            self._start(Site(self._cluster, self._oracle, node, f"m{node}-{self._launches[node]}"))

    def _start(self, site: Site, delay_s: float = 0.0) -> None:
        self.sites.append(site)
        self._kernel.note(f"{site.name} is launched, with {site.newest_at_launch and site.newest_at_launch.name}")
        if self._cluster.scenario.embedded and site.node == 0:
            self._cluster.store.start(site)
        self._kernel.spawn(site, partial(self._run, site), delay_s)

    def _run(self, site: Site) -> None:
        try:
            finish = site.supervisor.run()
        except CallIsOver:
            self._exits(site, "too late")
        except (FaultToleranceError, UnrelatedFailure, FileNotFoundError, ProgramError, SystemExit) as error:
            self._kernel.note(f"raises {error!r}")
            self._exits(site, "stopped" if type(error) is SystemExit else "failed")
        else:
            if not site.call:
                self._oracle.finishes(site, finish)
            self._exits(site, "completed")
            if self._cluster.scenario.evaluates and not site.call:
                evaluation = Site(self._cluster, self._oracle, site.node, f"{site.name}e", finish)
                self._start(evaluation, self._kernel.rng.random() * 0.2)

    def _exits(self, site: Site, how: str) -> None:
        self._kernel.note(f"exits: {how}")
        self._progress.exits(site, how)
        site.end()
        self._cluster.bad_devices[site.node].clear()  # It is started again on another computer.
        self._is_finished |= how in ("completed", "too late")
        if self._is_finished:
            self._kernel.later(0.0, lambda: None)  # The kernel then looks whether all is over.
        else:
            self._kernel.later(self._kernel.rng.random() * 0.3, partial(self._launch, site.node))
