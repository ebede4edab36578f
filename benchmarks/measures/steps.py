"""What a healthy step costs."""

import statistics
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Plot, Row, at_most, median_of
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import LightningJob, ddp, ours
from benchmarks.links import limit_loopback
from benchmarks.measures.peers import interleave
from benchmarks.peers.jobs import TorchftJob
from benchmarks.workloads import MLP, SMALL_GPT, Workload

REPLICAS = 2
_FIRST_STEPS = 3
"""DDP lays its buckets out anew in its second step, and we watch what the first three change."""
OURS, _DDP, _TORCHFT = "lightning_ft", "Lightning ddp", "torchft, tuned"


def device(effort: Effort) -> Findings:
    """a healthy device-like step at 25 M parameters and 1 Gbit/s, against Lightning ddp (needs root, ip and tc)"""
    limit_loopback(gbit_s=1)
    workload = effort.large_device
    size = f"{workload.size()}, 1 Gbit/s"
    for replicas in (2, 4):
        jobs = {reduction: ours(workload, replicas, reduction=reduction) for reduction in ("ordered", "native")}
        times = take_turns({**jobs, _DDP: ddp(workload, replicas)}, effort.stretches, steps=min(effort.steps // 2, 2))
        for reduction in jobs:
            label = f"Healthy step, device-like, {replicas} replicas, {reduction}, over ddp"
            row = at_most(1.0, ratio(label, {OURS: times[reduction], _DDP: times[_DDP]}, _DDP))
            row.target, row.detail = "1.00 within the interval", f"{size}; {row.detail}"
            row.met = row.met or (row.interval is not None and row.interval[0] <= 1.0)
            yield row


def small(effort: Effort) -> Findings:
    """a healthy step of the small GPT, against Lightning ddp and torchft"""
    label = "Healthy step, small GPT"
    torchft = partial(TorchftJob, SMALL_GPT, REPLICAS, tuned=True)
    times = yield from interleave(label, _pair(SMALL_GPT), [torchft], effort.pairs, _timer(effort.steps, warm_up=3))
    row = at_most(1.03, ratio(f"{label}, over Lightning ddp", times, _DDP))
    row.target = "1.00 within the interval, at most 1.03"
    row.met = row.met and (row.interval or [statistics.median(row.samples)])[0] <= 1.0
    yield row
    if _TORCHFT in times:
        yield at_most(1.0, ratio(f"{label}, over torchft", times, _TORCHFT))
    yield _plot("step-small", times)


def large(effort: Effort) -> Findings:
    """a healthy step at 25 M parameters, against Lightning ddp"""
    # DDP lays its buckets out anew in its second step.
    times = yield from interleave(
        "", _pair(effort.large), [], effort.pairs, _timer(max(effort.steps // 4, 2), warm_up=2)
    )
    yield at_most(0.95, ratio("Healthy step, 25 M parameters, over Lightning ddp", times, _DDP))
    yield _plot("step-large", times)


def tiny(effort: Effort) -> Findings:
    """a healthy step of a tiny MLP, which is all overhead, against Lightning ddp"""
    times = yield from interleave("", _pair(MLP), [], effort.pairs, _timer(effort.steps * 10, warm_up=20))
    extra_ms = [1000 * (own - other) for own, other in zip(times[OURS], times[_DDP], strict=True)]
    yield at_most(0.5, median_of("Healthy step, tiny MLP, less Lightning ddp's", extra_ms, "ms", _both(times, _DDP)))
    yield _plot("step-tiny", times)


def _pair(workload: Workload) -> dict[str, Callable[[], Job]]:
    return {OURS: partial(ours, workload, REPLICAS), _DDP: partial(ddp, workload, REPLICAS)}


def _timer(steps: int, warm_up: int) -> Callable[[Job, int], float]:
    def step_s(job: Job, _: int) -> float:
        with job:
            return job.time_steps(steps, warm_up)

    return step_s


def take_turns(jobs: Mapping[str, LightningJob], rounds: int, steps: int) -> dict[str, list[float]]:
    """For steps so long that starting afresh would take most of the time. One job runs while the others are held."""
    times: dict[str, list[float]] = {name: [] for name in jobs}
    with ExitStack() as stack:
        for job in jobs.values():
            job.holds_first_step = True
            stack.enter_context(job).wait_for_arrivals()
            job.time_stretch(_FIRST_STEPS)
        for number in range(rounds):
            for name in reversed(list(jobs)) if number % 2 else jobs:
                times[name].append(jobs[name].time_stretch(steps))
    return times


def ratio(label: str, times: Mapping[str, list[float]], peer: str) -> Row:
    ratios = [own / other for own, other in zip(times[OURS], times[peer], strict=True)]
    return median_of(label, ratios, "x", _both(times, peer))


def _both(times: Mapping[str, list[float]], peer: str) -> str:
    own_ms, other_ms = (1000 * statistics.median(times[name]) for name in (OURS, peer))
    return f"{own_ms:.4g} ms against {other_ms:.4g} ms; {len(times[peer])} pairs"


def _plot(name: str, times: Mapping[str, list[float]]) -> Plot:
    lines = {system: [(n + 1.0, 1000 * s) for n, s in enumerate(samples)] for system, samples in times.items()}
    return Plot(name, "round", "step (ms)", lines)
