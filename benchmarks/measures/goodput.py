"""How much of its fault-free rate a device-like job keeps while its replicas are killed."""

import math
import os
import signal
import statistics
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Plot, Row, at_least, median_of
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ours
from benchmarks.links import set_scene
from benchmarks.measures.peers import interleave
from benchmarks.peers.jobs import TorchftJob, TorchrunJob
from benchmarks.processes import is_alive
from benchmarks.workloads import SMALL_DEVICE

REPLICAS = 6
KILL_EVERY_S = 5.0
_POLICIES = {"takeover": ("fixed", 92), "waiting": ("wait", 88)}
"""Each with its `batch_policy` and its target."""

Curve = list[tuple[float, float]]
"""Seconds since the last step before the first kill, and the fault-free seconds that the work done by then is worth."""


@dataclass(frozen=True)
class _Stretch:
    curve: Curve
    healthy_step_s: float
    kills: int

    @property
    def percent(self) -> float:
        seconds, work_s = self.curve[-1]
        return 100 * work_s / seconds


def goodput(effort: Effort) -> Findings:
    """samples committed a second with a kill every 5 s, over the fault-free rate, against torchft and torchrun"""
    scene = set_scene(SMALL_DEVICE)
    label = f"Goodput, {REPLICAS} replicas, a kill every {KILL_EVERY_S:g} s"
    systems = {name: partial(ours, SMALL_DEVICE, REPLICAS, batch_policy=each[0]) for name, each in _POLICIES.items()}
    peers: list[Callable[[], Job]] = [partial(TorchftJob, SMALL_DEVICE, REPLICAS, tuned=True)]
    peers += [partial(TorchrunJob, SMALL_DEVICE, REPLICAS)] if effort.slow_peers else []
    runs = yield from interleave(label, systems, peers, effort.stretches, partial(_endure, effort))
    our_lowest = min(statistics.median(each.percent for each in runs[name]) for name in systems)
    for name, stretches in runs.items():
        row = _row(f"{label}, {name}", stretches, scene)
        if name in systems:
            yield at_least(_POLICIES[name][1], row)
        else:
            row.target, row.met = "below both of ours", statistics.median(row.samples) < our_lowest
            yield row
    lines = {"no faults": [(0.0, 0.0), (effort.goodput_s, effort.goodput_s)]}
    lines |= {name: stretches[0].curve for name, stretches in runs.items()}
    yield Plot("goodput", "seconds since the first kill", "work done (fault-free seconds)", lines)


def _row(label: str, stretches: list[_Stretch], scene: str) -> Row:
    percents = [each.percent for each in stretches]
    step_ms = 1000 * statistics.median(each.healthy_step_s for each in stretches)
    kills = sum(each.kills for each in stretches)
    detail = f"{scene}; a healthy step of {step_ms:.0f} ms; {statistics.mean(percents):.1f}% over all {kills} kills"
    return median_of(label, percents, "%", detail)


def _endure(effort: Effort, job: Job, number: int) -> _Stretch:
    due = math.ceil(effort.goodput_s / KILL_EVERY_S)
    with job:
        step_s = job.time_steps(min(effort.steps, 10), warm_up=3)
        first_kill, kills = job.wait_for_point((number + 0.5) / effort.stretches, step_s), 0
        for turn in range(due):
            job.wait_for_time(first_kill + turn * KILL_EVERY_S)
            kills += _kill_one(job, number + turn)
        job.wait_for_time(first_kill + effort.goodput_s + step_s)

    commits = sorted(commit for steps in job.reached for commit in steps.values())
    firsts = sorted({commit.step: commit for commit in reversed(commits)}.values())
    start = max(commit.time for commit in firsts if commit.time <= first_kill)
    works = [(commit.time - start, step_s * commit.batches / job.replicas) for commit in firsts if commit.time > start]
    return _Stretch(work_until(effort.goodput_s, works), step_s, kills)


def work_until(seconds: float, steps: list[tuple[float, float]]) -> Curve:
    """Of steps, each with its end and its worth. The one that is cut off counts in part, or a stretch would lose 2%."""
    curve = [(0.0, 0.0)]
    for ended, worth_s in steps:
        began, work_s = curve[-1]
        if ended >= seconds:
            return [*curve, (seconds, work_s + worth_s * (seconds - began) / (ended - began))]
        curve.append((ended, work_s + worth_s))
    return [*curve, (seconds, curve[-1][1])]


def _kill_one(job: Job, turn: int) -> bool:
    """A process that is still starting is spared, and so is the last that holds the state."""
    training = [commit.pid for _, commit in sorted(job.latest.items()) if is_alive(commit.pid)]
    if len(training) < 2:
        return False
    with suppress(ProcessLookupError):
        os.kill(training[turn % len(training)], signal.SIGKILL)
    return True
