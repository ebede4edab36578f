"""What skipping the initial sync saves on a slow link."""

import statistics

from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.lightning_jobs import ours
from benchmarks.links import limit_loopback, loopback_bytes


def start(effort: Effort) -> Findings:
    """the start with equal seeds against init_sync=True, on a 1 Gbit/s link (needs root, ip and tc)"""
    limit_loopback(gbit_s=1)
    seconds: dict[bool | str, list[float]] = {"auto": [], True: []}
    sent: dict[bool | str, int] = {}
    carried: dict[bool | str, int] = {}
    for number in range(effort.pairs):
        for mode in reversed(seconds) if number % 2 else seconds:
            job = ours(effort.large, replicas=2, init_sync=mode)
            job.holds_first_step, before = True, loopback_bytes()
            with job:
                arrivals = job.wait_for_arrivals()
                seconds[mode].append(max(arrivals).time - job.began)
                sent[mode] = max(sent.get(mode, 0), *(event["bytes"] for event in job.events("init_sync")))
                carried[mode] = loopback_bytes() - before
    detail = f"the link carried {carried['auto'] / 1e6:.2f} MB, against {carried[True] / 1e6:.0f} MB"
    yield at_most(0, Row("Start with equal seeds, weights sent", sent["auto"], "bytes", detail))
    ratios = [own / other for own, other in zip(seconds["auto"], seconds[True], strict=True)]
    detail = f"{statistics.median(seconds['auto']):.2f} s against {statistics.median(seconds[True]):.2f} s"
    yield at_most(1, median_of("Start with equal seeds, over init_sync=True at 1 Gbit/s", ratios, "x", detail))
