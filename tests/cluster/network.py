"""Hosts on one machine: network namespaces on a bridge, with links that can be cut.

The namespaces have no names and live only through descriptors and the processes inside them, and the bridge has a
namespace of its own. So the machine's network is never touched, and even a killed test leaves nothing behind.
"""

import ctypes
import os
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil
import pytest

SERVERS = "servers"
"""The extra host, for coordinators. The others are numbered from 0."""
INTERFACE = "eth0"

_SWITCH = "switch"
_CLONE_NEWNET = 0x40000000
_OWN_NAMESPACE = "/proc/thread-self/ns/net"


class Network:
    def __init__(self, hosts, ipv6=False):
        self.hosts = [*range(hosts), SERVERS]
        self.ipv6 = ipv6
        self._owner = os.getpid()
        self._descriptors = {}

    def __enter__(self):
        if sys.platform != "linux":
            pytest.skip("network namespaces need Linux")
        if missing := [tool for tool in ("ip", "nft", "nsenter") if not shutil.which(tool)]:
            pytest.skip(f"needs {', '.join(missing)}, from iproute2, nftables and util-linux")
        try:
            for name in [_SWITCH, *self.hosts]:
                self._descriptors[name] = _new_namespace()
            self._wire()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def address(self, host):
        number = self.hosts.index(host) + 1
        return f"fd77::{number:x}" if self.ipv6 else f"10.77.0.{number}"

    def endpoint(self, host, port):
        """As it stands in a URL."""
        return f"[{self.address(host)}]:{port}" if self.ipv6 else f"{self.address(host)}:{port}"

    def enter(self, host):
        """Moves a forked process to the host for good. Threads and sockets that it already has stay behind."""
        _call("setns", self._descriptors[host], _CLONE_NEWNET)
        os.environ.pop("GLOO_SOCKET_IFNAME", None)  # the suite sets it to loopback

    def prefix(self, host):
        """Goes before a command. The command keeps the process id that `Popen` reports."""
        return ["nsenter", f"--net={self._path(host)}", "env", "-u", "GLOO_SOCKET_IFNAME"]

    @contextmanager
    def inside(self, host):
        """Sockets and threads that this thread makes meanwhile belong to the host, and go on doing so."""
        with _returning():
            _call("setns", self._descriptors[host], _CLONE_NEWNET)
            yield

    def processes(self, *hosts):
        """Those that live on the given hosts, or on any. Only what the test started can be there."""
        namespaces = {os.fstat(self._descriptors[host]).st_ino for host in hosts or self.hosts}
        found = []
        for process in psutil.process_iter():
            with suppress(OSError):
                if process.pid != os.getpid() and os.stat(f"/proc/{process.pid}/ns/net").st_ino in namespaces:
                    found.append(process)
        return found

    def kill(self, *hosts):
        """Ends every process on the given hosts, or on all, as a power cut would. Reaping is left to their parents."""
        deadline = time.monotonic() + 60
        while left := self.processes(*hosts):
            assert time.monotonic() < deadline, f"{left} survived SIGKILL"
            for process in left:
                with suppress(psutil.NoSuchProcess):
                    process.kill()

    def cut(self, a, b, one_way=False):
        """Packets from `a` to `b` vanish, and those back too unless `one_way`."""
        self._drop(b, [a])
        if not one_way:
            self._drop(a, [b])

    def isolate(self, host):
        others = [other for other in self.hosts if other != host]
        self._drop(host, others)
        for other in others:
            self._drop(other, [host])

    def restore(self):
        for host in self.hosts:
            self._run(host, ["nft", "-f", "-"], "flush ruleset")

    def _drop(self, receiver, senders):
        # On arrival, since a sender would be told of a drop. Neighbour discovery passes for the same reason.
        addresses = ", ".join(map(self.address, senders))
        rules = [
            "add table inet cuts",
            "add chain inet cuts input { type filter hook input priority 0; }",
            f"add rule inet cuts input {'ip6' if self.ipv6 else 'ip'} saddr {{ {addresses} }} "
            "meta l4proto { tcp, udp } drop",
        ]
        self._run(receiver, ["nft", "-f", "-"], *rules)

    def _wire(self):
        switch = ["link add name hub type bridge mcast_snooping 0", "link set hub up"]
        for port, host in enumerate(self.hosts):
            switch.append(f"link add port{port} type veth peer name {INTERFACE} netns {self._path(host)}")
            switch.append(f"link set port{port} master hub up")
        self._run(_SWITCH, ["ip", "-batch", "-"], *switch)
        for host in self.hosts:
            address = f"{self.address(host)}/64 nodad" if self.ipv6 else f"{self.address(host)}/24"
            steps = ["link set lo up", f"address add {address} dev {INTERFACE}", f"link set {INTERFACE} up"]
            self._run(host, ["ip", "-batch", "-"], *steps)

    def _run(self, host, command, *lines):
        script = "\n".join(lines) + "\n"
        done = subprocess.run([*self.prefix(host), *command], input=script, text=True, capture_output=True, timeout=60)
        assert done.returncode == 0, f"{command[0]} failed on host {host}: {done.stderr}"

    def _path(self, host):
        return f"/proc/{self._owner}/fd/{self._descriptors[host]}"


def _new_namespace():
    try:
        with _returning():
            _call("unshare", _CLONE_NEWNET)
            return os.open(_OWN_NAMESPACE, os.O_RDONLY)
    except PermissionError:
        pytest.skip("making network namespaces needs root (CAP_SYS_ADMIN and CAP_NET_ADMIN)")


@contextmanager
def _returning():
    home = os.open(_OWN_NAMESPACE, os.O_RDONLY)
    try:
        yield
    finally:
        _call("setns", home, _CLONE_NEWNET)
        os.close(home)


def _call(function, *arguments):
    """`os` has these from Python 3.12."""
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")
