"""Strikes a job with real signals, and times how it gets over them. The same code serves every system."""

import itertools
import os
import random
import signal
import statistics
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.commits import Commit
from benchmarks.jobs import Job

_STEPS_AFTER = 3
"""A recovery counts as over when all have committed this many steps together again."""


@dataclass(frozen=True)
class Recoveries:
    healthy_step_s: float
    gaps_s: list[float]
    """For each fault, the longest time that any other slot went without a new step."""
    returns_s: list[float]
    """From each fault to the replacement's first step."""


def rehearse(job: Job, signum: signal.Signals, count: int, healthy_steps: int) -> Recoveries:
    """Strikes each slot in turn, at a random point of a step. The job is ended afterwards."""
    healthy_s, gaps_s, returns_s = [], [], []
    points = random.Random(0)
    with job:
        for number in range(count):
            healthy_s.append(job.time_steps(healthy_steps, warm_up=1 if number else 3))
            job.wait_for_time(time.monotonic() + points.random() * healthy_s[-1])
            slot, step, struck = number % job.replicas, job.step, time.monotonic()
            returns_s.append(replace(job, slot, signum).time - struck)
            job.wait_for_step(job.step + _STEPS_AFTER)
            gaps_s.append(max(_longest_gap(job, other, step) for other in range(job.replicas) if other != slot))
    return Recoveries(statistics.median(healthy_s), gaps_s, returns_s)


def replace(job: Job, slot: int, signum: signal.Signals = signal.SIGKILL) -> Commit:
    """Strikes the replica in `slot`, and returns its replacement's first step beyond the victim's last."""
    victim, step = psutil.Process(job.latest[slot].pid), job.step
    os.kill(victim.pid, signum)
    if signum == signal.SIGSTOP:
        # torchft leaves a frozen process to its users' scheduler.
        job.wait_until(lambda: job.step >= step + _STEPS_AFTER, "a step without the frozen replica")
        with suppress(psutil.NoSuchProcess):
            victim.kill()
    steps = job.reached[slot].values()
    job.wait_until(lambda: next(reversed(steps)).pid != victim.pid, f"a step of the replacement in slot {slot}")
    *_, first = itertools.takewhile(lambda commit: commit.pid != victim.pid, reversed(steps))
    return first


def _longest_gap(job: Job, slot: int, since_step: int) -> float:
    times = [commit.time for commit in job.reached[slot].values() if commit.step >= since_step - 1]
    return max(after - before for before, after in itertools.pairwise(times))
