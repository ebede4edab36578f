"""Links of limited speed. All who talk over a loopback share its speed, in both directions together."""

import ctypes
import os
import shutil
import subprocess
from functools import partial
from pathlib import Path

from benchmarks.jobs import Machine, Unavailable
from benchmarks.workloads import Workload

_CLONE_NEWNET = 0x40000000


def limit_loopback(gbit_s: float) -> None:
    """Moves this process, and all that it starts from now on, into a new network namespace, which ends with them.

    Each measure has a process of its own, so it may call this first thing.
    """
    _enter_new_namespace()
    _run(_limit("lo", gbit_s))


def machines(count: int, gbit_s: float) -> list[Machine]:
    """Namespaces on a bridge, each of which sends at that speed and may receive faster. This process stays between."""
    switch = _enter_new_namespace()
    _run("ip link add name hub type bridge", "ip link set hub up")
    namespaces = []
    for node in range(count):
        namespaces.append(_enter_new_namespace())
        _run(
            f"ip link add eth0 type veth peer name port{node} netns /proc/{os.getpid()}/fd/{switch}",
            f"ip address add {_address(node)}/24 dev eth0",
            "ip link set eth0 up",
            _limit("eth0", gbit_s),
        )
        _call("setns", switch, _CLONE_NEWNET)
        _run(f"ip link set port{node} master hub up")

    def enter(node: int) -> None:
        _call("setns", namespaces[node], _CLONE_NEWNET)
        os.environ.update(NODE_RANK=str(node), MASTER_ADDR=_address(0), MASTER_PORT="29500", GLOO_SOCKET_IFNAME="eth0")

    return [partial(enter, node) for node in range(count)]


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


def _enter_new_namespace() -> int:
    """Returns a descriptor of it."""
    if not (shutil.which("ip") and shutil.which("tc")):
        raise Unavailable("needs ip and tc, from iproute2")
    _call("unshare", _CLONE_NEWNET)
    _run("ip link set lo up")
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def _address(node: int) -> str:
    return f"10.77.0.{node + 1}"


def _limit(device: str, gbit_s: float) -> str:
    return f"tc qdisc add dev {device} root tbf rate {gbit_s:g}gbit burst 512kb latency 100ms"


def _call(function: str, *arguments: int) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise Unavailable(f"cannot make a network namespace ({os.strerror(ctypes.get_errno())}); that needs root")


def _run(*commands: str) -> None:
    for command in commands:
        done = subprocess.run(command.split(), capture_output=True, text=True, timeout=60)
        if done.returncode != 0:
            raise Unavailable(f"`{command}` failed: {done.stderr.strip()}")
