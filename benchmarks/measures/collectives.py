"""What a program's own collective costs in a training step."""

import json
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.lightning_jobs import LightningJob, ddp, ours
from benchmarks.workloads import MLP, Workload

REPLICAS = 2
_WARM_UP = 2

_Times = Mapping[str, Mapping[str, float]]
"""Seconds for one call: by size, and then by clock."""


class _TimeAllReduce(Callback):
    """Between the forward and backward passes of the second step, where neither system has a transfer under way."""

    def __init__(self, folder: Path, calls: Mapping[int, int]) -> None:
        """`calls`: how many to time, by megabytes."""
        self._folder, self._calls = folder, calls

    @override
    def on_before_backward(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step == 1:
            times = {megabytes: _time_calls(megabytes, count) for megabytes, count in self._calls.items()}
            (self._folder / f"times-{trainer.global_rank}").write_text(json.dumps(times))


def all_reduce(effort: Effort) -> Findings:
    """torch.distributed.all_reduce inside a step, against stock gloo under Lightning ddp"""
    calls = {1: effort.steps * 20, 100: max(effort.steps // 2, 2)}
    times: dict[Callable, list[_Times]] = {ours: [], ddp: []}
    for number in range(effort.pairs):
        for system in (ddp, ours) if number % 2 else (ours, ddp):
            times[system].append(_run(system, calls))

    def ratio(label: str, megabytes: int, clock: str) -> Row:
        own, stock = ([run[str(megabytes)][clock] for run in times[system]] for system in (ours, ddp))
        own_ms, stock_ms = 1000 * statistics.median(own), 1000 * statistics.median(stock)
        detail = f"{own_ms:.4g} ms against {stock_ms:.4g} ms; {len(own)} pairs"
        return median_of(label, [a / b for a, b in zip(own, stock, strict=True)], "x", detail)

    for megabytes in calls:
        yield at_most(1.3, ratio(f"all_reduce of {megabytes} MB, over stock gloo", megabytes, "wall"))
        yield ratio(f"all_reduce of {megabytes} MB, processor time over stock gloo's", megabytes, "processor")


def _run(system: Callable[[Workload, int], LightningJob], calls: Mapping[int, int]) -> _Times:
    job = system(MLP, REPLICAS)
    job.callbacks = lambda folder: [_TimeAllReduce(folder, calls)]
    with job:
        job.wait_for_step(2)
        return json.loads((job.folder / "times-0").read_text())


def _time_calls(megabytes: int, count: int) -> dict[str, float]:
    """Means, and for the processor that of all the process's threads."""
    tensor = torch.zeros(megabytes * 10**6 // 4)
    for _ in range(_WARM_UP):
        dist.all_reduce(tensor)
    began, used = time.perf_counter(), time.process_time()
    for _ in range(count):
        dist.all_reduce(tensor)
    return {"wall": (time.perf_counter() - began) / count, "processor": (time.process_time() - used) / count}
