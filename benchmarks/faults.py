"""Strikes a job with real signals, and times how it gets over them. The same code serves every system."""

import itertools
import os
import signal
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

import psutil

from benchmarks.commits import Commit
from benchmarks.jobs import Job

_STEPS_AFTER = 3
"""A recovery counts as over when all have committed this many steps together again."""


@dataclass(frozen=True)
class Recovery:
    slot: int
    point: float
    """How far into a step the fault came, from 0 to 1."""
    healthy_step_s: float
    gap_s: float
    """The longest time that any other slot went without a new step."""
    return_s: float
    """From the fault to the replacement's first step."""

    @property
    def gap_steps(self) -> float:
        return self.gap_s / self.healthy_step_s


def rehearse(job: Job, signum: signal.Signals, points: Mapping[int, float], healthy_steps: int) -> list[Recovery]:
    """Strikes each key's slot, counted round, at that point of a step. The job is ended afterwards."""
    recoveries: list[Recovery] = []
    with job:
        for turn, point in points.items():
            healthy_s = job.time_steps(healthy_steps, warm_up=0 if recoveries else 3)
            struck = job.wait_for_point(point, healthy_s)
            slot, step = turn % job.replicas, job.step
            return_s = replace(job, slot, signum).time - struck
            job.wait_for_step(job.step + _STEPS_AFTER)
            gap_s = max(_longest_gap(job, other, step) for other in range(job.replicas) if other != slot)
            recoveries.append(Recovery(slot, point, healthy_s, gap_s, return_s))
    return recoveries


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
