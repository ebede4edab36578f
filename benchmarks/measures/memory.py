"""The most resident memory that a replica needs."""

from benchmarks.efforts import Effort
from benchmarks.faults import replace
from benchmarks.findings import Findings, Row, at_most
from benchmarks.jobs import Job
from benchmarks.lightning_jobs import ddp, ours
from benchmarks.processes import peak_bytes

_SETTLED_STEP = 6


def memory(effort: Effort) -> Findings:
    """the peak memory of a healthy replica against ddp's, and of a donor and a joiner"""
    with ddp(effort.large, replicas=2) as job:
        stock = _healthy_peak(job)
    with ours(effort.large, replicas=2) as job:
        healthy = _healthy_peak(job)
        job.wait_for_step(replace(job, slot=1).step + 2)
        peaks = {"donor": peak_bytes(job.latest[0].pid), "joiner": peak_bytes(job.latest[1].pid)}
        state_bytes = job.events("healed")[0]["bytes"]
    # Last, because memory that this process has used would count towards every job that it forks.
    gradient_bytes = effort.large.parameter_bytes()
    detail = f"{healthy / 1e6:.0f} MB against {stock / 1e6:.0f} MB"
    yield at_most(1, Row("Peak memory, healthy, beyond ddp's", (healthy - stock) / gradient_bytes, "gradients", detail))
    for role, peak in peaks.items():
        # A second copy of the optimizer's state alone would be two thirds.
        extra = (peak - healthy) / state_bytes
        yield at_most(
            0.5, Row(f"Peak memory, {role}, beyond a healthy replica's", extra, "states", f"{peak / 1e6:.0f} MB")
        )


def _healthy_peak(job: Job) -> int:
    job.wait_for_step(_SETTLED_STEP)
    return max(peak_bytes(commit.pid) for commit in job.latest.values())
