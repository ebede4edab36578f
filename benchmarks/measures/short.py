"""How much longer a device-like step takes while one of six replicas stays away."""

import math
import os
import signal
import statistics
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, at_most, median_of
from benchmarks.lightning_jobs import LightningJob, ours
from benchmarks.links import set_scene
from benchmarks.workloads import SMALL_DEVICE, Sequences

REPLICAS = 6
ACCUMULATED = 5
_EPOCH_STEPS = 15
_TIMED_STEPS = 2


class _Paces(NamedTuple):
    healthy_s: float
    short_s: float
    dropped: int = 0


def short(effort: Effort) -> Findings:
    """a step while 1 of 6 replicas stays away, over a healthy one: with takeover and accumulation, and elastic"""
    scene = set_scene(SMALL_DEVICE)
    ways: dict[str, Callable[[int], _Paces]] = {f"takeover of {ACCUMULATED} batches": _takeover, "elastic": _elastic}
    runs: dict[str, list[_Paces]] = {name: [] for name in ways}
    for number in range(effort.stretches):
        for name, way in ways.items():
            runs[name].append(way(number % REPLICAS))
    for name, paces in runs.items():
        healthy_s, short_s, dropped = map(statistics.median, zip(*paces, strict=True))
        detail = f"{scene}; {1000 * short_s:.0f} ms against {1000 * healthy_s:.0f} ms"
        if dropped:
            detail += f"; {dropped:g} of an epoch's {_EPOCH_STEPS * REPLICAS} batches dropped, and not counted"
        ratios = [each.short_s / each.healthy_s for each in paces]
        yield at_most(1.25, median_of(f"Step without 1 of {REPLICAS} replicas, {name}", ratios, "x", detail))


def _takeover(victim: int) -> _Paces:
    job = ours(SMALL_DEVICE, REPLICAS, batch_policy="fixed", max_respawns=0)
    job.accumulate_grad_batches = ACCUMULATED
    with job:
        healthy_s = job.time_steps(_TIMED_STEPS, warm_up=1)
        os.kill(job.latest[victim].pid, signal.SIGKILL)
        return _Paces(healthy_s, _time_without(job, victim, job.step + 1, _TIMED_STEPS) / _TIMED_STEPS)


def _elastic(victim: int) -> _Paces:
    """Times a whole epoch, since what its steps go without has to be made up by its end."""
    job = ours(SMALL_DEVICE, REPLICAS, batch_policy="elastic", max_respawns=0)
    job.dataset = lambda _: Sequences(SMALL_DEVICE.length, _EPOCH_STEPS * REPLICAS * SMALL_DEVICE.batch_size)
    with job:
        healthy_s = job.time_steps(_EPOCH_STEPS - 7, warm_up=3)
        os.kill(job.latest[victim].pid, signal.SIGKILL)
        epoch = math.ceil((job.step + 2) / _EPOCH_STEPS)
        epoch_s = _time_without(job, victim, epoch * _EPOCH_STEPS, _EPOCH_STEPS)
        job.wait_until(lambda: job.step > (epoch + 1) * _EPOCH_STEPS, "the next epoch")  # for the event
        dropped = sum(event["batches"] for event in job.events("dropped") if event["epoch"] == epoch)
    return _Paces(healthy_s, epoch_s / (_EPOCH_STEPS - dropped / REPLICAS), dropped)


def _time_without(job: LightningJob, victim: int, after_step: int, count: int) -> float:
    commits = job.reached[(victim + 1) % REPLICAS]
    job.wait_until(lambda: after_step + count in commits, f"step {after_step + count} without replica {victim}")
    return commits[after_step + count].time - commits[after_step].time
