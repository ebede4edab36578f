"""A training job of any system, seen from outside: it trains without end, and the benchmark watches and strikes it."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.process import BaseProcess
from pathlib import Path

from typing_extensions import Self

from benchmarks import processes
from benchmarks.commits import Commit, CommitLog

_POLL_S = 0.02
_PATIENCE_S = 100.0

Machine = Callable[[], object]
"""Moves the process that calls it there."""


class JobFailed(Exception):
    pass


class Unavailable(Exception):
    """This machine lacks something that the measure needs."""


class Job:
    """It runs inside a `with` block. A subclass says how it is launched."""

    def __init__(self, name: str, replicas: int) -> None:
        self.name = name
        self.replicas = replicas
        self.latest: dict[int, Commit] = {}
        """By slot."""
        self.reached: list[dict[int, Commit]] = [{} for _ in range(replicas)]
        """By slot and step, the first commit: a step that is redone is no progress."""
        self.roots: list[BaseProcess] = []

    def launch(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        self.folder = Path(tempfile.mkdtemp(prefix="lightning-ft-benchmark-"))
        self.commits = CommitLog(self.folder / "commits")
        try:
            self.launch()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        processes.end(self.roots)
        shutil.rmtree(self.folder, ignore_errors=True)

    def fork(self, work: Callable[[], object]) -> BaseProcess:
        self.roots.append(processes.fork(work, self.folder / "console"))
        return self.roots[-1]

    def run_module(self, *arguments: object, **variables: str) -> BaseProcess:
        """In a fresh interpreter."""
        command = [sys.executable, "-m", *map(str, arguments)]
        return self.fork(lambda: os.execve(command[0], command, os.environ | variables))

    def tend(self) -> None:
        for root in self.roots:
            if not root.is_alive():
                raise self.failure(f"ended with status {root.exitcode}")

    def failure(self, what: str) -> JobFailed:
        console = (self.folder / "console").read_text(errors="replace")
        return JobFailed(f"{self.name} {what}\nThe end of its output:\n{console[-3000:]}")

    @property
    def step(self) -> int:
        """The furthest step so far."""
        return max(next(reversed(steps), 0) for steps in self.reached)

    def wait_until(self, condition: Callable[[], object], what: str) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            for commit in self.commits.read_new():
                self.latest[commit.slot] = commit
                if commit.step > next(reversed(self.reached[commit.slot]), 0):
                    self.reached[commit.slot][commit.step] = commit
            if condition():
                return
            if time.monotonic() > deadline:
                raise self.failure(f"did not get to {what} within {_PATIENCE_S:g} s")
            self.tend()
            time.sleep(_POLL_S)

    def wait_for_time(self, moment: float) -> None:
        self.wait_until(lambda: time.monotonic() >= moment - _POLL_S, "the end of a pause")
        time.sleep(max(moment - time.monotonic(), 0))

    def wait_for_point(self, share: float, step_s: float) -> float:
        """Until a healthy step of that length is next so far along. Returns that moment."""
        now = time.monotonic()
        moment = now + (self.latest[0].time + share * step_s - now) % step_s
        self.wait_for_time(moment)
        return moment

    def wait_for_step(self, step: int) -> None:
        """Until every slot has committed it or a later one, with the whole batch."""

        def all_there() -> bool:
            return sum(c.step >= step and c.batches == self.replicas for c in self.latest.values()) == self.replicas

        self.wait_until(all_there, f"step {step} on all replicas")

    def time_steps(self, count: int, warm_up: int) -> float:
        """The mean of the next healthy steps, in seconds. A median would hide costs that come now and then."""
        self.wait_for_step(self.step + 1)
        first = self.step + warm_up
        self.wait_for_step(first + count)
        timed = [commit for commit in self.reached[0].values() if commit.step >= first]
        return (timed[-1].time - timed[0].time) / (timed[-1].step - timed[0].step)
