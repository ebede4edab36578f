"""How long a kill or a freeze holds up three replicas of the small GPT."""

import inspect
import signal
from functools import partial
from statistics import median

from benchmarks.efforts import Effort
from benchmarks.faults import Recoveries, rehearse
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ours
from benchmarks.measures.peers import attempt
from benchmarks.peers.jobs import TorchftJob, TorchrunJob
from benchmarks.workloads import SMALL_GPT
from lightning_ft import FaultTolerantStrategy

REPLICAS = 3
_TUNED_TIMEOUT_S = 1.0


def kill(effort: Effort) -> Findings:
    """the longest gap after a SIGKILL, and the time to the replacement's first step, against torchft and torchrun"""
    label = "Longest gap after a SIGKILL"
    strike = partial(rehearse, signum=signal.SIGKILL, healthy_steps=min(effort.steps, 8))
    own = strike(ours(SMALL_GPT, REPLICAS), count=effort.kills)
    in_steps = [gap_s / own.healthy_step_s for gap_s in own.gaps_s]
    yield at_most(2.5, median_of(f"{label}, median kill", in_steps, "steps", _describe(own)))
    yield at_most(4.0, Row(f"{label}, worst kill", max(in_steps), "steps", f"{max(own.gaps_s):.2f} s"))
    yield median_of("From a kill to the replacement's first step", own.returns_s, "s")

    tuned = yield from attempt(label, TorchftJob(REPLICAS, tuned=True), partial(strike, count=effort.repeats))
    if tuned:
        yield at_most(1 / 3, _gap_over(f"{label}, over tuned torchft's", own, tuned))
        own_s, other_s = median(own.returns_s), median(tuned.returns_s)
        detail = f"{own_s:.2f} s against {other_s:.2f} s"
        yield at_most(
            1 / 4, Row("From a kill to the replacement's first step, over torchft's", own_s / other_s, "x", detail)
        )
    slow_peers: list[Job] = [TorchftJob(REPLICAS, tuned=False), TorchrunJob(REPLICAS)] if effort.slow_peers else []
    for peer in slow_peers:
        if other := (yield from attempt(label, peer, partial(strike, count=min(effort.repeats, 2)))):
            yield _gap_over(f"{label}, over that of {peer.name}", own, other)


def freeze(effort: Effort) -> Findings:
    """the longest gap after a SIGSTOP, with torchft's beside it"""
    label = "Longest gap after a freeze"
    strike = partial(rehearse, signum=signal.SIGSTOP, healthy_steps=min(effort.steps, 5))
    default_s = inspect.signature(FaultTolerantStrategy).parameters["heartbeat_timeout"].default
    for timeout_s in (default_s, _TUNED_TIMEOUT_S):
        own = strike(ours(SMALL_GPT, REPLICAS, heartbeat_timeout=timeout_s), count=effort.repeats)
        beyond = [(gap_s - timeout_s) / own.healthy_step_s for gap_s in own.gaps_s]
        yield at_most(
            3.0, median_of(f"{label}, beyond heartbeat_timeout={timeout_s:g}", beyond, "steps", _describe(own))
        )
    for tuned in (True, False) if effort.slow_peers else (True,):
        peer = TorchftJob(REPLICAS, tuned=tuned)
        if other := (yield from attempt(label, peer, partial(strike, count=min(effort.repeats, 2) if tuned else 1))):
            yield median_of(f"{label}, {peer.name}", other.gaps_s, "s", _describe(other))


def _gap_over(label: str, own: Recoveries, other: Recoveries) -> Row:
    return Row(label, median(own.gaps_s) / median(other.gaps_s), "x", f"theirs: {_describe(other)}")


def _describe(recoveries: Recoveries) -> str:
    gap_s, step_ms = median(recoveries.gaps_s), 1000 * recoveries.healthy_step_s
    return f"{gap_s:.2f} s, with a step of {step_ms:.0f} ms; {len(recoveries.gaps_s)} faults"
