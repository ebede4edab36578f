"""Whether ten times the steps, the faults or the data cost more than ten times the time, or any more memory."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

import psutil
from torch import Tensor
from typing_extensions import override

from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most
from benchmarks.lightning_jobs import LightningJob, ddp, ours
from benchmarks.processes import peak_bytes
from benchmarks.workloads import MLP, Sequences

_STEPS, _FAULTS, _SAMPLES = 400, 5, 1_000_000
_MEMORY_NOISE = 1.05
_WIDE_MLP = dataclasses.replace(MLP, batch_size=2048)
"""Gets deep into a long epoch in seconds."""


class _Traced(Sequences):
    """Records which process loaded which batch, by its first sample."""

    def __init__(self, samples: int, folder: Path) -> None:
        super().__init__(_WIDE_MLP.length, samples)
        self._folder = folder

    @override
    def __getitems__(self, indices: Sequence[int]) -> Tensor:
        with open(self._folder / f"loaded-{os.getpid()}", "a") as file:
            file.write(f"{indices[0]}\n")
        return super().__getitems__(indices)


def growth(effort: Effort) -> Findings:
    """ten times the steps, the faults and the dataset"""
    yield from _steps(max(round(_STEPS * effort.growth), 2))
    yield from _faults(max(round(_FAULTS * effort.growth), 1))
    yield from _dataset(round(_SAMPLES * effort.growth))


def _steps(few: int) -> Findings:
    costs = []
    with ours(MLP, replicas=2) as job:
        for steps in (few, 10 * few):
            job.wait_for_step(steps)
            costs.append((job.reached[0][steps].time - job.began, _resident_bytes(job)))
    yield from _tenfold(f"{10 * few:,} steps over {few:,}", *costs)


def _faults(few: int) -> Findings:
    costs = []
    with ours(MLP, replicas=3) as job:
        job.wait_for_step(1)
        for number in range(1, 10 * few + 1):
            back = replace(job, number % job.replicas)
            job.wait_for_step(back.step + 1)
            if number in (few, 10 * few):
                costs.append((back.time - job.began, _resident_bytes(job)))
    yield from _tenfold(f"{10 * few} faults over {few}", *costs)


def _dataset(few: int) -> Findings:
    """Each run trains a quarter of the epoch, and then a replacement has to seek to there."""
    seconds = []
    for samples in (few, 10 * few):
        with _over(ours(_WIDE_MLP, replicas=2), samples) as job:
            job.wait_for_step(max(samples // (4 * job.replicas * _WIDE_MLP.batch_size), 1))
            own_bytes, victim = peak_bytes(job.latest[0].pid), job.latest[1].pid
            back = replace(job, slot=1)
            seconds.append(back.time - job.began)
            skipped, loaded = (set((job.folder / f"loaded-{pid}").read_text().split()) for pid in (victim, back.pid))
    with _over(ddp(_WIDE_MLP, replicas=2), 10 * few) as job:
        job.wait_for_step(2)
        stock_bytes = peak_bytes(job.latest[0].pid)
    detail = f"{seconds[1]:.1f} s against {seconds[0]:.1f} s"
    yield at_most(10, Row(f"Time, {10 * few:,} samples over {few:,}", seconds[1] / seconds[0], "x", detail))
    detail = f"{own_bytes / 1e6:.0f} MB against {stock_bytes / 1e6:.0f} MB"
    yield at_most(
        _MEMORY_NOISE, Row(f"Peak memory with {10 * few:,} samples, over ddp's", own_bytes / stock_bytes, "x", detail)
    )
    label = f"Skipped batches that a replacement loads, {10 * few:,} samples"
    yield at_most(0, Row(label, len(skipped & loaded), "", f"of {len(skipped):,} that it skipped"))


def _over(job: LightningJob, samples: int) -> LightningJob:
    job.dataset = lambda folder: _Traced(samples, folder)
    return job


def _resident_bytes(job: LightningJob) -> int:
    """Of the supervisor and the largest replica."""
    replicas = (psutil.Process(commit.pid).memory_info().rss for commit in job.latest.values())
    return psutil.Process(job.roots[0].pid).memory_info().rss + max(replicas)


def _tenfold(label: str, few: tuple[float, int], many: tuple[float, int]) -> Findings:
    yield at_most(10, Row(f"Time, {label}", many[0] / few[0], "x", f"{many[0]:.1f} s against {few[0]:.1f} s"))
    detail = f"{many[1] / 1e6:.0f} MB against {few[1] / 1e6:.0f} MB"
    yield at_most(_MEMORY_NOISE, Row(f"Memory, {label}", many[1] / few[1], "x", detail))
