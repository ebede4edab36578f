"""What skipping the initial sync saves on a slow link."""

import ctypes
import os
import shutil
import statistics
import subprocess
from pathlib import Path

from benchmarks import processes
from benchmarks.efforts import Effort
from benchmarks.findings import Findings, Row, at_most, median_of
from benchmarks.jobs import Unavailable
from benchmarks.lightning_jobs import ours

_CLONE_NEWNET = 0x40000000


def start(effort: Effort) -> Findings:
    """the start with equal seeds against init_sync=True, on a 1 Gbit/s link (needs root, ip and tc)"""
    _check_slow_link()
    seconds: dict[bool | str, list[float]] = {"auto": [], True: []}
    sent: dict[bool | str, int] = {}
    carried: dict[bool | str, int] = {}
    for number in range(effort.pairs):
        for mode in reversed(seconds) if number % 2 else seconds:
            job = ours(effort.large, replicas=2, init_sync=mode)
            job.prepare, job.holds_first_step = _enter_slow_link, True
            with job:
                arrivals = job.wait_for_arrivals()
                seconds[mode].append(max(arrivals).time - job.began)
                sent[mode] = max(sent.get(mode, 0), *(event["bytes"] for event in job.events("init_sync")))
                carried[mode] = _loopback_bytes(arrivals[0].pid)
    detail = f"the link carried {carried['auto'] / 1e6:.2f} MB, against {carried[True] / 1e6:.0f} MB"
    yield at_most(0, Row("Start with equal seeds, weights sent", sent["auto"], "bytes", detail))
    ratios = [own / other for own, other in zip(seconds["auto"], seconds[True], strict=True)]
    detail = f"{statistics.median(seconds['auto']):.2f} s against {statistics.median(seconds[True]):.2f} s"
    yield at_most(1, median_of("Start with equal seeds, over init_sync=True at 1 Gbit/s", ratios, "x", detail))


def _enter_slow_link() -> None:
    """Moves this process into a new network namespace, which ends with it, and throttles that one's loopback."""
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    for command in ("ip link set lo up", "tc qdisc add dev lo root tbf rate 1gbit burst 512kb latency 100ms"):
        subprocess.run(command.split(), check=True, timeout=60)


def _check_slow_link() -> None:
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("needs ip and tc, from iproute2")
    probe = processes.fork(_enter_slow_link, Path(os.devnull))
    probe.join()
    if probe.exitcode != 0:
        raise Unavailable("cannot make and throttle a network namespace; that needs root")


def _loopback_bytes(pid: int) -> int:
    rows = (line.split() for line in Path(f"/proc/{pid}/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo")
