"""How long a kill or a freeze holds up three device-like replicas."""

import inspect
import signal
from collections.abc import Callable
from functools import partial
from statistics import median

from benchmarks.efforts import Effort
from benchmarks.faults import Recovery, rehearse
from benchmarks.findings import Findings, Plot, Row, at_most, median_of
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import LightningJob, ours
from benchmarks.links import set_scene
from benchmarks.measures.peers import interleave
from benchmarks.peers.jobs import TorchftJob, TorchrunJob
from benchmarks.workloads import SMALL_DEVICE
from lightning_ft import FaultTolerantStrategy

REPLICAS = 3
_OURS = "lightning_ft"
_TUNED_TIMEOUT_S = 1.0
_ours = partial(ours, SMALL_DEVICE, REPLICAS)
_torchft = partial(TorchftJob, SMALL_DEVICE, REPLICAS)


def kill(effort: Effort) -> Findings:
    """the longest gap after a SIGKILL, and the time to the replacement's first step, against torchft and torchrun"""
    scene = set_scene(SMALL_DEVICE)
    label, rounds = "Longest gap after a SIGKILL", effort.stretches

    def strike(job: Job, number: int) -> list[Recovery]:
        # All rounds together strike at evenly spaced points of a step. A peer takes too long for more than one a round.
        count = effort.kills if isinstance(job, LightningJob) else rounds
        points = {turn + number: (turn * rounds + number + 0.5) / count for turn in range(count // rounds)}
        return rehearse(job, signal.SIGKILL, points, healthy_steps=min(effort.steps, 5))

    peers: list[Callable[[], Job]] = [partial(_torchft, tuned=True)]
    peers += [partial(TorchrunJob, SMALL_DEVICE, REPLICAS)] if effort.slow_peers else []
    runs = yield from interleave(label, {_OURS: _ours}, peers, rounds, strike)
    kills = {name: _joined(each) for name, each in runs.items()}
    own = kills.pop(_OURS)
    yield at_most(2.5, median_of(f"{label}, median kill", _in_steps(own), "steps", f"{scene}; {_describe(own)}"))
    worst = max(own, key=lambda each: each.gap_steps)
    detail = f"{worst.gap_s:.2f} s; slot {worst.slot}, {worst.point:.0%} into a step"
    yield at_most(3.0, Row(f"{label}, worst kill", worst.gap_steps, "steps", detail))
    for name, other in kills.items():
        yield _behind(own, median_of(f"{label}, {name}", _in_steps(other), "steps", _describe(other)))
    for name, each in {_OURS: own, **kills}.items():
        yield median_of(f"From a kill to the replacement's first step, {name}", [kill.return_s for kill in each], "s")
    curve = sorted((each.point, each.gap_steps) for each in own)
    yield Plot("kill", "point of the step at which the kill came", "longest gap (steps)", {_OURS: curve})


def freeze(effort: Effort) -> Findings:
    """the longest gap after a SIGSTOP, with torchft's beside it"""
    scene = set_scene(SMALL_DEVICE)
    label = "Longest gap after a freeze"

    def strike(job: Job, number: int) -> list[Recovery]:
        return rehearse(job, signal.SIGSTOP, {number: (number + 0.5) / effort.repeats}, min(effort.steps, 5))

    default_s = inspect.signature(FaultTolerantStrategy).parameters["heartbeat_timeout"].default
    timeouts_s = {f"heartbeat_timeout={each:g}": each for each in (default_s, _TUNED_TIMEOUT_S)}
    systems = {name: partial(_ours, heartbeat_timeout=timeout_s) for name, timeout_s in timeouts_s.items()}
    runs = yield from interleave(label, systems, [partial(_torchft, tuned=True)], effort.repeats, strike)
    if effort.slow_peers:
        runs |= yield from interleave(label, {}, [partial(_torchft, tuned=False)], 1, strike)
    for name, freezes in ((name, _joined(each)) for name, each in runs.items()):
        if name in timeouts_s:
            beyond = [(each.gap_s - timeouts_s[name]) / each.healthy_step_s for each in freezes]
            yield at_most(3.0, median_of(f"{label}, beyond {name}", beyond, "steps", f"{scene}; {_describe(freezes)}"))
        else:
            yield median_of(f"{label}, {name}", [each.gap_s for each in freezes], "s", _describe(freezes))


def _joined(runs: list[list[Recovery]]) -> list[Recovery]:
    return [recovery for run in runs for recovery in run]


def _in_steps(recoveries: list[Recovery]) -> list[float]:
    return [each.gap_steps for each in recoveries]


def _behind(own: list[Recovery], row: Row) -> Row:
    row.target, row.met = "above ours", median(row.samples) > median(_in_steps(own))
    return row


def _describe(recoveries: list[Recovery]) -> str:
    gap_s, step_s = median(each.gap_s for each in recoveries), median(each.healthy_step_s for each in recoveries)
    return f"{gap_s:.2f} s, with a step of {1000 * step_s:.0f} ms; {len(recoveries)} faults"
