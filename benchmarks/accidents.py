"""Mixes an operator's accidents with kills, and runs the same command again whenever it ends.

python -m benchmarks.accidents --accidents 300
"""

import os

os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", RES_OPTIONS="attempts:0")

import argparse
import functools
import importlib
import json
import random
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

from benchmarks import processes
from benchmarks.mishaps import BOARD, HOOKS, train
from benchmarks.soak_programs import PROGRAMS, Program
from lightning_ft.errors import EXIT_RESUMABLE
from lightning_ft.snapshots import SnapshotFolder

_HANG_S = 120.0
_SWITCHES = ("bug_in", "leaders_raise", "leaders_die", "full_log_disk", "full_checkpoint_disk", "poisoned_slot")


class _Operator:
    """Causes one accident at a time to a run with all its replicas, and checks what has come of it."""

    def __init__(self, make: Callable[[], Program], folder: Path, seed: int) -> None:
        self.launches = 0
        self._command = functools.partial(train, make, folder, -1)
        self._folder = folder
        self._snapshots = SnapshotFolder(folder / "snapshots")
        self._random = random.Random(seed)
        self.job = self._launch()
        self._accidents: dict[Callable[[], None], int] = {
            self.kill: 20,
            self.kill_several: 8,
            self.sigterm_to_the_last_holder: 8,
            self.stop: 6,
            self.stop_in_validation: 8,
            self.stop_whose_snapshot_fails_twice: 4,
            self.bug: 12,
            self.leaders_out_of_memory: 5,
            self.leaders_killed: 3,
            self.full_log_disk: 6,
            self.full_checkpoint_disk: 6,
            self.failed_snapshot: 4,
            self.second_job: 5,
            self.nan_gradient: 3,
            self.kill_the_job: 2,
        }

    def strike(self) -> str:
        (accident,) = self._random.choices(list(self._accidents), list(self._accidents.values()))
        print(f"step {BOARD.step}: {accident.__name__}", file=sys.stderr, flush=True)
        self.await_whole_steps()
        accident()
        for name in _SWITCHES:
            setattr(BOARD, name, 0)
        if not self.job.is_alive():
            self.job = self._launch()
        self.await_whole_steps()
        if BOARD.redone_from >= 0:
            self._fail(f"steps from {BOARD.redone_from} were done again")
        return accident.__name__.replace("_", " ")

    def await_whole_steps(self) -> None:
        goal = BOARD.whole_steps + self._random.randint(2, 6)
        self._await(lambda: BOARD.whole_steps >= goal, "steps with all replicas")

    def kill(self) -> None:
        self._signal(self._replicas()[:1], signal.SIGKILL)

    def kill_several(self) -> None:
        self._signal(self._replicas()[: self._random.randint(2, 3)], signal.SIGKILL)

    def sigterm_to_the_last_holder(self) -> None:
        last, *others = self._replicas()
        self._signal(others, signal.SIGKILL)
        self._signal([last], signal.SIGTERM)
        self._await(lambda: not processes.is_alive(last.pid), "it to leave")

    def stop(self) -> None:
        self._perhaps_kill()
        signum = self._random.choice([signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
        os.kill(self.job.pid or 0, signum)
        self._expect_the_end(1 if signum == signal.SIGINT else EXIT_RESUMABLE)

    def stop_in_validation(self) -> None:
        before = BOARD.validations
        self._await(lambda: BOARD.validations > before, "a validation")
        self.stop()

    def stop_whose_snapshot_fails_twice(self) -> None:
        BOARD.failing_snapshots = 2
        self.stop()
        BOARD.failing_snapshots = 0

    def bug(self) -> None:
        BOARD.bug_in = 1 + self._random.randrange(len(HOOKS))
        self._perhaps_kill()
        self._expect_the_end(1)

    def leaders_out_of_memory(self) -> None:
        BOARD.leaders_raise = True
        self._expect_the_end(1)

    def leaders_killed(self) -> None:
        """Each from one step on. Replacements may carry the run further, until all are lost with those steps."""
        BOARD.leaders_die = first = BOARD.step + 3
        self._await(lambda: not self.job.is_alive() or BOARD.step > first + 10, "the end, or ten more steps")
        if self.job.is_alive():
            furthest, BOARD.leaders_die = BOARD.step, 0
            self._await(lambda: not self.job.is_alive() or BOARD.step > furthest + 2, "the run to recover")
        if not self.job.is_alive():
            self._expect_the_end(EXIT_RESUMABLE, but=BOARD.step - first)
        BOARD.redone_from = -1

    def full_log_disk(self) -> None:
        before, replicas, BOARD.full_log_disk = BOARD.refused_rows, self._replicas(), True
        self._await(lambda: BOARD.refused_rows > before, "a row to be refused")
        self.await_whole_steps()
        if not all(processes.is_alive(replica.pid) for replica in replicas):
            self._fail("the logger's full disk has killed a replica")
        self._perhaps_kill()
        self.await_whole_steps()

    def full_checkpoint_disk(self) -> None:
        BOARD.full_checkpoint_disk = True
        self._perhaps_kill()
        self._expect_the_end(1)

    def failed_snapshot(self) -> None:
        BOARD.failing_snapshots = 1
        self._await(lambda: not BOARD.failing_snapshots, "a snapshot")

    def second_job(self) -> None:
        console = self._folder / "second console"
        console.write_text("")
        second = processes.fork(self._command, console)
        second.join(_HANG_S)
        status = second.exitcode
        processes.end([second])
        if status != 1 or str(self.job.pid) not in console.read_text():
            self._fail(f"a second job was not refused with the first one's pid (status {status})")

    def nan_gradient(self) -> None:
        """The steps since the last finite snapshot go with the weights."""
        BOARD.poisoned_slot = 1 + self._random.randrange(len(self._replicas()))
        self.await_whole_steps()
        self.await_whole_steps()
        os.kill(self.job.pid or 0, signal.SIGTERM)
        self._expect_the_end(1, but=BOARD.step + 100)
        if f"came from replica {BOARD.poisoned_slot - 1} " not in (self._folder / "console").read_text()[-2000:]:
            self._fail("the replica with the bad gradient was not named")

    def kill_the_job(self) -> None:
        processes.end([self.job])
        BOARD.step = self._saved_step

    @property
    def _saved_step(self) -> int:
        newest = self._snapshots.latest()
        return newest.step if newest else 0

    def _launch(self) -> BaseProcess:
        self.launches += 1
        return processes.fork(self._command, self._folder / "console")

    def _replicas(self) -> list[psutil.Process]:
        replicas = [each for each in psutil.Process(self.job.pid).children() if processes.is_alive(each.pid)]
        return self._random.sample(replicas, len(replicas))

    def _perhaps_kill(self) -> None:
        if self._random.random() < 0.4:
            self.kill()

    @staticmethod
    def _signal(replicas: list[psutil.Process], signum: int) -> None:
        for replica in replicas:
            with suppress(psutil.NoSuchProcess):
                replica.send_signal(signum)

    def _expect_the_end(self, status: int, *, but: int = 0) -> None:
        """`but`: how many steps may be gone, because no live replica has held them."""
        self.job.join(_HANG_S)
        if self.job.exitcode != status:
            self._fail(f"the exit status is {self.job.exitcode}, and not {status}")
        if (saved := self._saved_step) < BOARD.step - but:
            self._fail(f"the run has ended at step {BOARD.step}, and its newest snapshot is of step {saved}")
        BOARD.step = saved

    def _await(self, condition: Callable[[], bool], what: str) -> None:
        deadline = time.monotonic() + _HANG_S
        while not condition():
            if (not self.job.is_alive() and not condition()) or time.monotonic() > deadline:
                self._fail(f"the run has ended or hangs, while the soak waited for {what}")
            time.sleep(0.001)

    def _fail(self, finding: str) -> None:
        raise SystemExit(f"At step {BOARD.step}, {finding}. See {self._folder / 'console'}.")


def _train_to_the_end(make: Callable[[], Program], folder: Path, steps: int, timeout_s: float) -> str:
    job = processes.fork(functools.partial(train, make, folder, steps), folder / "console")
    job.join(timeout_s)
    processes.end([job])
    return (folder / "hash").read_text()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accidents", description=__doc__)
    parser.add_argument("--program", choices=PROGRAMS, default="mingpt", help="contrastive waits for replacements")
    parser.add_argument("--accidents", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs", "accidents", time.strftime("%Y%m%dT%H%M%S")))
    arguments = parser.parse_args(argv)
    make = functools.partial(PROGRAMS[arguments.program], None)
    harmed, unharmed = arguments.out / "accidents", arguments.out / "none"
    for folder in (harmed, unharmed):
        folder.mkdir(parents=True)
    importlib.import_module("torch._dynamo")  # Or each launch would take seconds to.

    began, BOARD.redone_from = time.monotonic(), -1
    operator = _Operator(make, harmed, arguments.seed)
    try:
        struck = Counter(operator.strike() for _ in range(arguments.accidents))
        operator.stop()
    finally:
        processes.end([operator.job])
    seconds, steps = time.monotonic() - began, BOARD.step + 10
    hashes = [_train_to_the_end(make, folder, steps, _HANG_S + seconds) for folder in (harmed, unharmed)]

    events = [json.loads(line) for path in harmed.glob("ft_events/*.jsonl") for line in path.read_text().splitlines()]
    print(
        f"{struck.total()} accidents in {seconds:.0f} s, {steps} steps and {operator.launches} launches: {dict(struck)}"
    )
    print(f"replicas lost: {sum(event['event'] == 'lost' for event in events)}")
    flaws = sorted((event["step"], event["cause"]) for event in events if event["event"] == "inexact")
    for step, cause in flaws[:1]:
        print(f"no longer claimed to be exact from step {step}, because {cause}")
    print(f"with accidents: {hashes[0]}\nwithout:        {hashes[1]}")
    return 0 if hashes[0] == hashes[1] and not flaws else 1


if __name__ == "__main__":
    sys.exit(main())
