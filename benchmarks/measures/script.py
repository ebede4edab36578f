"""How soon a replacement is back under `start_method="script"`."""

from statistics import median

import psutil
from typing_extensions import override

from benchmarks import script as program
from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import events_in
from benchmarks.links import set_scene
from benchmarks.workloads import SMALL_DEVICE

REPLICAS = 3


class _Program(Job):
    """Its name is its start method."""

    @override
    def launch(self) -> None:
        self.run_module(program.__name__, self.folder, self.replicas, self.name)

    def wait_for_warm(self, count: int) -> psutil.Process:
        self.wait_until(lambda: len(events_in(self.folder, "warm")) >= count, "a warm process")
        return psutil.Process(events_in(self.folder, "warm")[-1]["process"])

    def time_return(self, slot: int, point: float) -> float:
        struck = self.wait_for_point(point, self.time_steps(2, warm_up=0))
        return replace(self, slot).time - struck


def script(effort: Effort) -> Findings:
    """from a kill to the replacement's first step when replicas run the script again, over a forked one's time"""
    scene, rounds = set_scene(SMALL_DEVICE), effort.stretches
    label, forked_s, warm_s = "From a kill to the replacement's first step", [], []
    with _Program("fork", REPLICAS) as forks, _Program("script", REPLICAS) as scripts:
        for number in range(rounds):
            # The fork's turn comes first, since a warm process takes a core while it is renewed.
            memory = scripts.wait_for_warm(number + 1).memory_full_info().uss
            forked_s.append(forks.time_return(number % REPLICAS, (number + 0.5) / rounds))
            warm_s.append(scripts.time_return(number % REPLICAS, (number + 0.5) / rounds))
        ratios = [warm / forked for warm, forked in zip(warm_s, forked_s, strict=True)]
        detail = f"{scene}; {median(warm_s):.2f} s against {median(forked_s):.2f} s"
        yield at_most(2, median_of(f"{label}, a script's over a fork's", ratios, "x", detail))
        yield Row("Memory of the warm process", memory / 1e6, "MB", "what no other process shares")
