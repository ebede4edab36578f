"""Counts a job's traffic and connections by the kernel's own records, so that no code of ours is taken at its word."""

import re
import shutil
import subprocess
from collections import Counter
from typing import NamedTuple

import psutil

from benchmarks.jobs import Job, Unavailable


class Traffic(NamedTuple):
    requests: int
    bytes: int
    """In both directions."""


class CoordinatorTraffic:
    """Packets with data that reach the embedded coordinator. Its clients wait for answers, so each is a request."""

    def __init__(self, job: Job) -> None:
        if shutil.which("ss") is None:
            raise Unavailable("needs ss, from iproute2")
        self._job = job
        listeners = [c for c in psutil.Process(job.roots[0].pid).net_connections() if c.status == psutil.CONN_LISTEN]
        self._ports = {listener.laddr.port for listener in listeners}
        if not self._ports:
            raise job.failure("has no coordinator listening in its supervisor")
        self._seen: dict[str, Traffic] = {}

    def new(self) -> Traffic:
        """Since the last call, on the connections that are still open."""
        ports = " or ".join(f"sport = :{port}" for port in self._ports)
        command = ["ss", "--tcp", "--info", "--numeric", "--no-header", "--oneline", "state", "established", ports]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        before = self._seen
        self._seen = {
            line.split()[3]: Traffic(_total("data_segs_in", line), _total("bytes_(?:acked|received)", line))
            for line in lines
        }
        pairs = [(now, before.get(client, Traffic(0, 0))) for client, now in self._seen.items()]
        return Traffic(sum(a.requests - b.requests for a, b in pairs), sum(a.bytes - b.bytes for a, b in pairs))

    def most_peer_connections(self) -> int:
        """Of any one replica, to anything but the coordinator."""
        counts = Counter(
            connection.pid
            for connection in psutil.net_connections("tcp")
            if connection.status == psutil.CONN_ESTABLISHED and connection.raddr
            if connection.raddr.port not in self._ports
        )
        return max(counts[commit.pid] for commit in self._job.latest.values())


def _total(counters: str, line: str) -> int:
    """`ss` leaves out a counter that is 0."""
    return sum(map(int, re.findall(rf"\b{counters}:(\d+)", line)))
