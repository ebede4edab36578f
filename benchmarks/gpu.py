"""Tries this machine's GPUs: faults, bit equality, and the step beside ddp's. It prints a table for a bug report."""

import argparse
import functools
import os
import platform
import signal
import sys
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import torch

from benchmarks.gpu_runs import Accident, Fit, Result
from benchmarks.jobs import JobFailed
from benchmarks.workloads import Gpt, Workload

_BUDGET_S = 440.0
"""With the imports, it ends within 8 minutes, whatever hangs."""
_LONGEST_FIT_S = 120.0
_TINY = Workload(functools.partial(Gpt, layers=1, width=32), length=16, batch_size=4)
_MEDIUM = Workload(functools.partial(Gpt, layers=8, width=512), length=256, batch_size=16)


class Mismatch(Exception):
    pass


def _kill() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def _spoil_the_context() -> None:
    torch.zeros(2, device="cuda")[torch.tensor([5], device="cuda")].item()


class Trial:
    def __init__(self, gpus: int, timed: Workload) -> None:
        self.gpus, self.replicas, self.name = gpus, min(max(gpus, 2), 3), "unknown GPU"
        self._timed = timed
        self._deadline = time.monotonic() + _BUDGET_S
        self._baselines: dict[str, Result | JobFailed] = {}

    def checks(self) -> dict[str, Callable[[], str]]:
        check = functools.partial
        return {
            "The leader is killed": check(self._fault, 0, _kill),
            "A step beside ddp's": check(self._beside_ddp, "native"),
            "A kill, among 2 x 2 workers of FSDP2": check(self._fault, 1, _kill, shards=2),
            "A replica freezes": check(self._fault, 1, _freeze),
            "A kernel fails": check(self._fault, 1, _spoil_the_context),
            "A kill, under the waiting policy": check(self._fault, 1, _kill, batch_policy="wait"),
            "A kill, over gloo": check(self._fault, 1, _kill, process_group_backend="gloo"),
            "A kill, with 16-mixed": check(self._fault, 1, _kill, "16-mixed"),
            "A step beside ddp's, with the ordered sum": check(self._beside_ddp, "ordered"),
            "A step beside ddp's, with FSDP2 over all GPUs": check(self._beside_ddp, "ordered", shards=self.gpus),
        }

    def _fault(
        self, slot: int, strike: Callable[[], None], precision: str = "32-true", shards: int = 0, **arguments: Any
    ) -> str:
        fit = functools.partial(Fit, _TINY, 2 if shards else self.replicas, 12, shards=shards)
        options = {"deterministic": True, "precision": precision}
        run = self._run(fit(arguments, options, [Accident(slot, 4, strike)]))
        backend = {key: value for key, value in arguments.items() if key == "process_group_backend"}
        reference = self._baseline(f"{precision} {backend} {shards}", fit(backend, options))
        lost, healed = ([event["replica"] for event in run.events[name]] for name in ("lost", "healed"))
        if lost != [slot] or healed != [slot]:
            causes = [event["cause"] for event in run.events["lost"]]
            raise Mismatch(f"only replica {slot} was struck, but {lost} were lost and {healed} healed\n{causes}")
        if run.digest != reference.digest:
            raise Mismatch("the weights differ from those of a run without faults")
        pause_s = sum(event["stall_seconds"] for event in run.events["recovered"])
        return f"healed, with the same bits; steps paused for {pause_s:.2f} s"

    def _beside_ddp(self, reduction: str, shards: int = 0) -> str:
        ours = self._run(Fit(self._timed, 1 if shards else self.gpus, 60, {"reduction": reduction}, shards=shards))
        ddp = self._baseline("ddp", Fit(self._timed, self.gpus, 60, None))
        if ours.events["lost"]:
            raise Mismatch(f"a replica was lost: {ours.events['lost'][0]['cause']}")
        times = f"{ours.step_s * 1e3:.1f} ms to {ddp.step_s * 1e3:.1f} ({ours.step_s / ddp.step_s:.2f} times)"
        return f"{times}; at most {ours.peak_bytes / 1e6:,.1f} MB on a GPU to {ddp.peak_bytes / 1e6:,.1f}"

    def _baseline(self, key: str, fit: Fit) -> Result:
        if key not in self._baselines:
            try:
                self._baselines[key] = self._run(fit)
            except JobFailed as error:
                self._baselines[key] = JobFailed(f"the run to compare with {error}")
        if isinstance(result := self._baselines[key], JobFailed):
            raise result
        return result

    def _run(self, fit: Fit) -> Result:
        if (remaining_s := self._deadline - time.monotonic()) <= 0:
            raise JobFailed("was not run, since the time was up")
        result = fit.run(min(remaining_s, _LONGEST_FIT_S))
        self.name = result.gpu
        return result


def _machine(trial: Trial) -> str:
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.version.cuda else None
    versions = {"torch": torch.__version__, "CUDA": torch.version.cuda, "NCCL": nccl, "Lightning": version("lightning")}
    software = ", ".join(f"{name} {number}" for name, number in versions.items() if number)
    sharing = ", which share it" if trial.gpus == 1 else ""
    return (
        f"{trial.gpus} x {trial.name}; Python {platform.python_version()}, {software}. "
        f"Faults strike one of {trial.replicas} replicas{sharing}; steps are timed with a replica on each GPU."
    )


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="time a tiny model, and not one of 25 M parameters")
    tiny = parser.parse_args().tiny
    if not (gpus := torch.cuda.device_count()):
        parser.error(f"torch {torch.__version__} sees no CUDA device. `make test-gpu SIMULATED=1` needs none.")
    trial, began, rows, details = Trial(gpus, _TINY if tiny else _MEDIUM), time.monotonic(), [], []
    for name, check in trial.checks().items():
        print(f"{name} ...", file=sys.stderr, flush=True)
        try:
            rows.append((name, "passed", check()))
        except (JobFailed, Mismatch) as error:
            rows.append((name, "FAILED", str(error).partition("\n")[0]))
            details.append(f"\n{name}:\n\n````text\n{error}\n````")
    print(f"\n{_machine(trial)} It took {time.monotonic() - began:.0f} s.\n")
    for row in (("Check", "Verdict", "Result"), ("---",) * 3, *rows):
        print(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |")
    print(*details, sep="\n")
    return 1 if details else 0


if __name__ == "__main__":
    sys.exit(main())
