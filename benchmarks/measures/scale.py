"""What the coordinator is asked, and how the start and a change of view grow with the replicas."""

import gc
import math
import os
import signal
import statistics
import time
from typing import Any, NamedTuple

from benchmarks import light_members
from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Plot, Row, at_most
from benchmarks.lightning_jobs import LightningJob, ours
from benchmarks.sockets import CoordinatorTraffic
from benchmarks.workloads import MLP

_ORDERED_UP_TO = 32
_ESTIMATED_REPLICAS = 10_000
_MOST_MB_OF_A_CHANGE = 10


class _Costs(NamedTuple):
    start_s: float
    start_requests: float
    start_bytes: float
    connections: float
    change_s: float
    change_requests: float
    change_bytes: float


def requests(effort: Effort) -> Findings:
    """the coordinator's requests on a healthy step"""
    window_s = max(effort.steps / 5, 1.0)
    with _held(replicas=2) as job:
        job.wait_for_arrivals()
        traffic = CoordinatorTraffic(job)
        # A supervisor asks more often for some seconds after a change, which would hide requests of the steps.
        job.wait_for_time(time.monotonic() + min(effort.steps, 5))
        status, _ = _count(job, traffic, window_s)
        job.release()
        job.wait_for_step(3)
        stepping, steps = _count(job, traffic, window_s)
    detail = f"{stepping} in {steps} steps, against {status} in as long a time without a step"
    # Heartbeats go by the clock, so the two counts differ by a few.
    row = Row("Coordinator requests for a healthy step", (stepping - status) / max(steps, 1), "", detail)
    yield at_most(0.02, row)


def scale(effort: Effort) -> Findings:
    """the start and a change of view with 4 to 32 processes, with fast_rendezvous on and off"""
    costs: dict[str, dict[int, _Costs]] = {"on": {}, "off": {}}
    for count in effort.replica_counts:
        for switch, by_count in costs.items():
            runs = [_measure(count, fast_rendezvous=switch == "on") for _ in range(effort.repeats)]
            by_count[count] = _Costs(*map(statistics.median, zip(*runs, strict=True)))
            yield from _rows(f"{count} replicas, fast_rendezvous {switch}", by_count[count])
    few, many = effort.replica_counts[0], effort.replica_counts[-1]
    growth = costs["on"][many].change_requests / costs["on"][few].change_requests
    exponent = math.log(growth) / math.log((many - 1) / (few - 1))
    detail = f"from {few} to {many} replicas; 1 is linear, 2 quadratic"
    yield at_most(1.2, Row("Requests of a view change grow with the replicas to the power", exponent, "", detail))
    for field, axis in (("change_s", "seconds"), ("change_requests", "requests")):
        lines = {
            f"fast_rendezvous {switch}": [(float(count), getattr(cost, field)) for count, cost in by_count.items()]
            for switch, by_count in costs.items()
        }
        yield Plot(f"view-change-{axis}", "replicas", f"{axis} of a view change", lines)


def connections(effort: Effort) -> Findings:
    """a replica's connections above the range of the ordered reduction"""
    count = effort.beyond_ordered
    cost = _measure(count, reduction="auto" if count > _ORDERED_UP_TO else "native")
    yield from _rows(f"{count} replicas, native reduction", cost)
    row = Row(f"Connections of a replica to its peers, {count} replicas", cost.connections, "", "the limit is 2 log2 N")
    yield at_most(2 * math.ceil(math.log2(count)), row)
    estimate = cost.change_requests / (count - 1) * _ESTIMATED_REPLICAS
    detail = f"an estimate: in proportion to the requests at {count}"
    yield Row(f"View change with gloo's rendezvous, {_ESTIMATED_REPLICAS:,} replicas", estimate, "requests", detail)


def members(effort: Effort) -> Findings:
    """the view protocol against a real store, with 1,024 light members"""
    gc.disable()  # It would walk every member's copy of the state, again and again.
    many = effort.light_members
    costs = {size: light_members.measure(size) for size in sorted({max(many // part, 4) for part in (16, 4, 1)})}
    few, *_ = costs
    names = ("a second of heartbeats", "a view change", "a view change after many losses and replacements")
    for index, name in enumerate(names):
        traffic = {size: cost[index] for size, cost in costs.items()}
        each = ", ".join(f"{cost.bytes / size / 1e3:.1f} kB of {size:,}" for size, cost in traffic.items())
        detail = f"{traffic[many].requests:,.0f} requests; for each member, {each}"
        row = Row(f"{many:,} light members: {name}", traffic[many].bytes / 1e6, "MB", detail)
        yield at_most(_MOST_MB_OF_A_CHANGE, row) if index else row
        if index:
            exponent = math.log(traffic[many].bytes / traffic[few].bytes) / math.log(many / few)
            detail = f"from {few} to {many:,}; 1 is linear, 2 quadratic"
            yield at_most(1.1, Row(f"Bytes of {name} grow with the members to the power", exponent, "", detail))
        share = _ESTIMATED_REPLICAS / many
        detail = f"an estimate, in proportion; {traffic[many].requests * share:,.0f} requests"
        yield Row(f"{_ESTIMATED_REPLICAS:,} members: {name}", traffic[many].bytes * share / 1e6, "MB", detail)


def _held(replicas: int, **settings: Any) -> LightningJob:
    job = ours(MLP, replicas, **settings)
    job.holds_first_step = True
    return job


def _count(job: LightningJob, traffic: CoordinatorTraffic, seconds: float) -> tuple[int, int]:
    traffic.new()
    step = job.step
    job.wait_for_time(time.monotonic() + seconds)
    return traffic.new().requests, job.step - step


def _measure(count: int, **settings: Any) -> _Costs:
    # Without a replacement, a kill makes exactly one new view.
    with _held(count, max_respawns=0, **settings) as job:
        arrived = max(job.wait_for_arrivals()).time
        traffic = CoordinatorTraffic(job)
        start = traffic.new()
        last_started = max(event["time"] for event in job.events("started")) - time.time() + time.monotonic()
        job.release()
        job.wait_for_step(3)
        most_connections = traffic.most_peer_connections()

        traffic.new()
        killed = time.monotonic()
        os.kill(job.latest[count - 1].pid, signal.SIGKILL)

        def steps_without_victim() -> list[float]:
            # The step after the victim's last may have been complete when it died.
            step = job.latest[count - 1].step + 2
            return [steps[step].time for steps in job.reached[:-1] if step in steps]

        job.wait_until(lambda: len(steps_without_victim()) == count - 1, "a step without the killed replica")
        change_s = max(steps_without_victim()) - killed
        return _Costs(arrived - last_started, *start, most_connections, change_s, *traffic.new())


def _rows(label: str, cost: _Costs) -> Findings:
    detail = f"{cost.start_requests:,.0f} requests, {cost.start_bytes / 1e3:,.0f} kB"
    detail += f"; up to {cost.connections:.0f} peer connections a replica"
    yield Row(f"Pre-barrier and first view, {label}", cost.start_s, "s", detail)
    detail = f"{cost.change_requests:,.0f} requests, {cost.change_bytes / 1e3:,.0f} kB"
    yield Row(f"View change, {label}", cost.change_s, "s", detail)
