"""Puts one seed's cluster, faults and oracle together, and runs them."""

import io
from collections import Counter
from contextlib import redirect_stderr
from dataclasses import dataclass
from random import Random
from unittest.mock import patch

from lightning_ft.transport import packing
from simulation.cluster import Cluster
from simulation.devices import with_bad_devices
from simulation.faults import Faults
from simulation.kernel import Kernel
from simulation.oracle import Oracle
from simulation.progress import PATIENCE_S, Progress
from simulation.scenario import Scenario, draw
from simulation.scheduler import Scheduler
from simulation.sharding import with_sharded_replicas


@dataclass(frozen=True)
class Outcome:
    violation: str | None
    size: int
    counts: Counter[str]
    """Of faults, and of what the run went through."""
    trace: list[str]


def simulate(seed: int, *, tracing: bool = False, sharded: bool = False, scenario: Scenario | None = None) -> Outcome:
    kernel = Kernel(Random(seed), tracing=tracing)
    if scenario is None:
        scenario = draw(kernel.rng)
        scenario = with_bad_devices(with_sharded_replicas(kernel.rng, scenario) if sharded else scenario)
    cluster = Cluster(kernel, scenario)
    kernel.note(repr(cluster.scenario))
    oracle = Oracle(cluster)
    progress = Progress(cluster, oracle)
    scheduler = Scheduler(cluster, oracle, progress)
    faults = Faults(cluster, scheduler, oracle, progress)
    kernel.later(faults.calm_from + PATIENCE_S, progress.runs_out)
    # The toy's weights count as large, so that followers send their share of them.
    with redirect_stderr(_Console(kernel)), patch.object(packing, "SMALL_BYTES", 16):
        scheduler.begin()
        kernel.run(until=lambda: scheduler.is_over)
    oracle.seen["changes read in place of a state"] += getattr(cluster.sealer, "changes_opened", 0)
    return Outcome(kernel.violation, cluster.scenario.size, faults.fired + oracle.seen, kernel.trace)


class _Console(io.StringIO):
    def __init__(self, kernel: Kernel) -> None:
        super().__init__()
        self._kernel = kernel

    def write(self, text: str) -> int:
        self._kernel.note(f"prints: {text.strip()}")
        return len(text)
