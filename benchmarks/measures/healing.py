"""How long a replacement takes to receive the state, against the wire's own time."""

import statistics
from functools import partial

import torch
import torch.distributed as dist
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ours


class _BareTransfers(Job):
    """In each step rank 0 sends one tensor over gloo."""

    def __init__(self, size_bytes: int, *, new_memory: bool) -> None:
        super().__init__("a bare transfer", replicas=2)
        self._size_bytes = size_bytes
        self._new_memory = new_memory

    @override
    def launch(self) -> None:
        for rank in range(self.replicas):
            self.fork(partial(self._transfer, rank))

    def _transfer(self, rank: int) -> None:
        dist.init_process_group("gloo", f"file://{self.folder}/store", rank=rank, world_size=self.replicas)
        tensor, step = torch.ones(self._size_bytes, dtype=torch.uint8), 0
        while True:
            if rank == 0:
                dist.send(tensor, 1)
            else:
                dist.recv(torch.empty_like(tensor) if self._new_memory else tensor, 0)
            step += 1
            self.commits.append(rank, step, self.replicas)


def heal(effort: Effort) -> Findings:
    """healing 300 MB of state, against a bare gloo transfer of as many bytes"""
    with ours(effort.large, replicas=2) as job:
        for number in range(effort.repeats + 1):
            job.wait_for_step(job.step + 1)
            replace(job, number % job.replicas)
        heals = job.events("healed")
    size_bytes, heal_s = heals[0]["bytes"], statistics.median(event["seconds"] for event in heals)
    for new_memory in (False, True):
        with _BareTransfers(size_bytes, new_memory=new_memory) as bare:
            bare_s = bare.time_steps(effort.steps // 2, warm_up=1)
        detail = f"{size_bytes / 1e6:.0f} MB in {heal_s:.3f} s against {bare_s:.3f} s; {len(heals)} heals"
        label = "Healing, over a bare transfer" + (" into new memory" if new_memory else "")
        row = Row(label, heal_s / bare_s, "x", detail)
        yield row if new_memory else at_most(1.5, row)
