"""A loopback of limited speed. All who talk over it share that speed, in both directions together."""

import ctypes
import os
import shutil
import subprocess
from pathlib import Path

from benchmarks.jobs import Unavailable
from benchmarks.workloads import Workload

_CLONE_NEWNET = 0x40000000


def limit_loopback(gbit_s: float) -> None:
    """Moves this process, and all that it starts from now on, into a new network namespace, which ends with them.

    Each measure has a process of its own, so it may call this first thing.
    """
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("needs ip and tc, from iproute2")
    if ctypes.CDLL(None, use_errno=True).unshare(_CLONE_NEWNET) != 0:
        raise Unavailable(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}); that needs root")
    for command in ("ip link set lo up", f"tc qdisc add dev lo root tbf rate {gbit_s:g}gbit burst 512kb latency 100ms"):
        done = subprocess.run(command.split(), capture_output=True, text=True, timeout=60)
        if done.returncode != 0:
            raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")


def set_scene(workload: Workload, gbit_s: float = 10) -> str:
    """For a measure that can do without the limit. Returns the model's size and the link's speed, for its rows."""
    try:
        limit_loopback(gbit_s)
    except Unavailable:
        return f"{workload.size()}, an unlimited loopback"
    return f"{workload.size()}, {gbit_s:g} Gbit/s"


def loopback_bytes() -> int:
    """What this process's loopback has carried so far."""
    rows = (line.split() for line in Path("/proc/self/net/dev").read_text().replace(":", " ").splitlines())
    return next(int(row[1]) for row in rows if row[0] == "lo")
