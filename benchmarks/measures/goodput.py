"""How much of its fault-free rate a job keeps while its replicas are killed."""

import math
import os
import signal
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Plot, Row, at_least
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ours
from benchmarks.measures.peers import attempt
from benchmarks.peers.jobs import TorchftJob, TorchrunJob
from benchmarks.processes import is_alive
from benchmarks.workloads import SMALL_GPT

REPLICAS = 3
KILL_EVERY_S = 5.0


@dataclass(frozen=True)
class _Ordeal:
    percent: float
    detail: str
    curve: list[tuple[float, float]]
    """Seconds since the first kill, and the fault-free seconds that the work done by then would have taken."""


def goodput(effort: Effort) -> Findings:
    """samples committed a second with a kill every 5 s, over the fault-free rate, against torchft and torchrun"""
    label = f"Goodput, a kill every {KILL_EVERY_S:g} s for {effort.goodput_s:g} s"
    endure = partial(_endure, seconds=effort.goodput_s, healthy_steps=2 * effort.steps)
    own = endure(job := ours(SMALL_GPT, REPLICAS))
    yield at_least(90, Row(label, own.percent, "%", own.detail))
    lines = {"no faults": [(0.0, 0.0), (effort.goodput_s, effort.goodput_s)], job.name: own.curve}
    for peer in (TorchftJob(REPLICAS, tuned=True), TorchrunJob(REPLICAS)):
        if other := (yield from attempt(label, peer, endure)):
            yield Row(
                f"{label}, {peer.name}", other.percent, "%", other.detail, "below ours", other.percent < own.percent
            )
            lines[peer.name] = other.curve
    yield Plot("goodput", "seconds since the first kill", "work done (fault-free seconds)", lines)


def _endure(job: Job, seconds: float, healthy_steps: int) -> _Ordeal:
    due = math.ceil(seconds / KILL_EVERY_S)
    with job:
        before_s = job.time_steps(healthy_steps, warm_up=3)
        start, kills = time.monotonic(), 0
        for number in range(due):
            job.wait_for_time(start + number * KILL_EVERY_S)
            kills += _kill_one(job, number)
        job.wait_for_time(start + seconds)
        step_s = (before_s + job.time_steps(healthy_steps, warm_up=3)) / 2

    commits = sorted(commit for steps in job.reached for commit in steps.values())
    first_commits = {commit.step: commit for commit in reversed(commits)}
    work_s, curve = 0.0, [(0.0, 0.0)]
    for commit in sorted(first_commits.values()):
        if start < commit.time <= start + seconds:
            work_s += step_s * commit.batches / job.replicas
            curve.append((commit.time - start, work_s))
    detail = f"{kills} of {due} kills found a victim; a fault-free step takes {1000 * step_s:.0f} ms"
    return _Ordeal(100 * work_s / seconds, detail, [*curve, (seconds, work_s)])


def _kill_one(job: Job, turn: int) -> bool:
    """A process that is still starting is spared, and so is the last that holds the state."""
    training = [commit.pid for _, commit in sorted(job.latest.items()) if is_alive(commit.pid)]
    if len(training) < 2:
        return False
    with suppress(ProcessLookupError):
        os.kill(training[turn % len(training)], signal.SIGKILL)
    return True
