"""What sharded replicas cost, beside Lightning's own strategy with hybrid sharding (HSDP)."""

import ctypes
import os
import socket
from functools import partial
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most
from benchmarks.lightning_jobs import LightningJob, WorkloadModule
from benchmarks.links import limit_loopback
from benchmarks.measures.steps import OURS, ratio, take_turns
from benchmarks.processes import peak_bytes
from benchmarks.workloads import Workload
from lightning_ft import FaultTolerantModelParallelStrategy

REPLICAS, WORKERS = 2, 2
_HSDP = "Lightning HSDP"
_SETTLED_STEP = 6


def step(effort: Effort) -> Findings:
    """a healthy device-like step of 2 x 2 FSDP2 workers, against Lightning's HSDP (needs root, ip and tc)"""
    workload = effort.large_device
    for gbit_s in (1, 10):
        limit_loopback(gbit_s)
        jobs = {OURS: _ours(workload, _Sharded), _HSDP: _stock(workload, _Sharded)}
        times = take_turns(jobs, effort.stretches, steps=1)
        row = at_most(1.1, ratio(f"Healthy step, device-like, 2 x 2 sharded, {gbit_s} Gbit/s, over HSDP", times, _HSDP))
        row.detail = f"{workload.size()}; {row.detail}"
        yield row


def memory(effort: Effort) -> Findings:
    """what a worker of 2 x 2 allocates, healthy and after a heal, against its share of the state"""
    workload = effort.large_device
    workload = Workload(partial(workload.architecture, seconds=0), workload.length, workload.batch_size)  # type: ignore[call-arg]
    held, peaks = {}, {}
    for name, job in ((_HSDP, _stock(workload, _WithAdam)), (OURS, _ours(workload, _WithAdam))):
        job.callbacks = lambda folder: [_Allocations(folder)]
        with job:
            job.wait_for_step(_SETTLED_STEP)
            if name == OURS:
                job.wait_for_step(replace(job, slot=1).step + 2)
            held[name] = max(int(line) for line in (job.folder / _Allocations.FILE).read_text().split())
            peaks[name] = max(peak_bytes(commit.pid) for commit in job.latest.values())
    share = 4 * workload.parameter_bytes() / WORKERS  # weights, gradients and two moments
    detail = f"{held[OURS] / 1e6:.0f} MB for {share / 1e6:.0f} MB; HSDP: {held[_HSDP] / share:.2f}"
    yield at_most(1.1, Row("Memory of a sharded worker, over its share of the state", held[OURS] / share, "x", detail))
    detail = f"{peaks[OURS] / 1e6:.0f} MB against {peaks[_HSDP] / 1e6:.0f} MB, with a heal"
    yield Row("Peak resident memory of a sharded worker, over HSDP's", peaks[OURS] / peaks[_HSDP], "x", detail)


class _Sharded(WorkloadModule):
    """Built on the meta device, so that no process ever holds all of it."""

    def __init__(self, workload: Workload) -> None:
        with torch.device("meta"):
            super().__init__(workload.network())

    @override
    def configure_model(self) -> None:
        mesh: Any = self.device_mesh
        if isinstance(self.trainer.strategy, ModelParallelStrategy):
            mesh = init_device_mesh("cpu", (REPLICAS, WORKERS), mesh_dim_names=("replicate", "shard"))
        else:
            mesh = mesh["data_parallel"]
        for part in (*(each for each in self.network.modules() if isinstance(each, nn.Linear)), self.network):
            fully_shard(part, mesh=mesh)


class _WithAdam(_Sharded):
    @override
    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-4)


class _Mallinfo(ctypes.Structure):
    """Glibc's `mallinfo2`."""

    _fields_ = (("before", ctypes.c_size_t * 4), ("mapped", ctypes.c_size_t), ("unused", ctypes.c_size_t * 2))
    _fields_ += (("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))  # type: ignore[assignment]


class _Allocations(Callback):
    """All that a worker has allocated since its set-up, when it holds most: after the update, with the gradients."""

    FILE = "allocations"

    def __init__(self, folder: Path) -> None:
        self._path = folder / self.FILE

    @override
    def setup(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        os.environ["ALLOCATED_AT_SET_UP"] = str(self._now())  # An attribute would be sent to a replacement.

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        with self._path.open("a") as file:
            print(self._now() - int(os.environ["ALLOCATED_AT_SET_UP"]), file=file)

    @staticmethod
    def _now() -> int:
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = _Mallinfo
        found = mallinfo()
        return int(found.in_use + found.mapped)


def _ours(workload: Workload, module: type[_Sharded]) -> LightningJob:
    job = LightningJob(OURS, workload, REPLICAS * WORKERS, lambda: FaultTolerantModelParallelStrategy(WORKERS, 1))
    job.module = partial(module, workload)
    return job


def _stock(workload: Workload, module: type[_Sharded]) -> LightningJob:
    """Its ranks are forked here, as a cluster's launcher would have started them."""
    size = REPLICAS * WORKERS
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    job = LightningJob(_HSDP, workload, size, lambda: ModelParallelStrategy(size, 1))
    job.machines = [partial(os.environ.update, address, LOCAL_RANK=str(rank)) for rank in range(size)]
    job.module, job.nodes = partial(module, workload), 1
    return job
