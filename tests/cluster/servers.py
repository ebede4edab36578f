"""Real coordinators, in processes of their own: on loopback, or on the hosts of a `Network`."""

import json
import multiprocessing
import os
import shutil
import signal
import ssl
import subprocess
import sys
import urllib.request
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest

from lightning_ft.cli.main import main
from lightning_ft.coordinator.url import format_endpoint
from lightning_ft.lifetime import die_with_parent
from tests.cluster.network import SERVERS
from tests.harness import wait_until
from tests.ports import reserve_port


def freeze(pid):
    """Returns once every thread has stopped, which a signal alone does not promise."""
    os.kill(pid, signal.SIGSTOP)
    threads = psutil.Process(pid).threads
    wait_until(lambda: all(psutil.Process(thread.id).status() == psutil.STATUS_STOPPED for thread in threads()))


class Standalone:
    """`lightning-ft coordinator`. It is forked, which saves seconds of imports at each start."""

    def __init__(self, network=None, host=SERVERS):
        self._network, self._host = network, host
        self.address = (network.address(host) if network else "127.0.0.1", reserve_port())
        self._process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def url(self, run="run"):
        return f"tcp://{format_endpoint(self.address)}/{run}"

    @property
    def pid(self):
        return self._process.pid

    def start(self):
        """Empty, and on the same port as before. Returns once it listens."""
        reading, writing = os.pipe()
        self._process = multiprocessing.get_context("fork").Process(target=self._serve, args=(writing,))
        self._process.start()
        os.close(writing)
        with open(reading) as output:
            line = output.readline()
        assert line.startswith("Listening on "), f"the coordinator did not start: {line!r}"

    def kill(self):
        self._process.kill()
        self._process.join()

    def restart(self):
        self.kill()
        self.start()

    def freeze(self):
        freeze(self.pid)

    def thaw(self):
        os.kill(self.pid, signal.SIGCONT)

    def _serve(self, output):
        die_with_parent()
        if self._network:
            self._network.enter(self._host)
        with open(output, "w") as sys.stdout:
            os._exit(main(["coordinator", "--host", self.address[0], "--port", str(self.address[1])]))


class Etcd:
    """Member i runs on `hosts[i]` of the network (by default all on SERVERS), or on loopback.

    `tls` is a folder with ca.pem, server.pem and client.pem (keys included); clients then need a certificate.
    """

    def __init__(self, folder, members=1, network=None, hosts=None, tls=None, flags=None):
        self._folder, self._network, self._tls = Path(folder), network, tls
        self._flags = flags or {}
        self._hosts = hosts or [SERVERS] * members
        addresses = [network.address(host) if network else "127.0.0.1" for host in self._hosts]
        self.endpoints = [format_endpoint((address, reserve_port())) for address in addresses]
        self._peers = [f"http://{format_endpoint((address, reserve_port()))}" for address in addresses]
        self._processes = {}
        self._frozen = set()

    def __enter__(self):
        if not shutil.which("etcd"):
            pytest.skip("needs etcd, from etcd-server")
        try:
            for member in range(len(self._hosts)):
                self.start(member)
            self.leader()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for member in list(self._processes):
            self.kill(member)

    def url(self, run="run"):
        if not self._tls:
            return f"etcd://{','.join(self.endpoints)}/{run}"
        files = f"cacert={self._tls}/ca.pem&cert={self._tls}/client.pem&key={self._tls}/client.pem"
        return f"etcds://{','.join(self.endpoints)}/{run}?{files}"

    def start(self, member, empty=False):
        """A killed member comes back with its data, unless `empty`. `leader()` waits until it serves."""
        data, clients = self._folder / f"etcd{member}", f"{self._scheme}://{self.endpoints[member]}"
        if empty:
            shutil.rmtree(data)
        options = {
            "name": f"m{member}",
            "data-dir": data,
            "listen-client-urls": clients,
            "advertise-client-urls": clients,
            "listen-peer-urls": self._peers[member],
            "initial-advertise-peer-urls": self._peers[member],
            "initial-cluster": ",".join(f"m{index}={peer}" for index, peer in enumerate(self._peers)),
            "bcrypt-cost": 4,
            **self._flags,
        }
        if len(self._hosts) == 1:  # nobody can outvote it, so it need not wait a second to elect itself
            options |= {"heartbeat-interval": 10, "election-timeout": 100}
        if self._tls:
            server = f"{self._tls}/server.pem"
            options |= {"cert-file": server, "key-file": server, "trusted-ca-file": f"{self._tls}/ca.pem"}
            options |= {"client-cert-auth": "true"}
        prefix = self._network.prefix(self._hosts[member]) if self._network else []
        self._folder.mkdir(parents=True, exist_ok=True)
        with open(self._log(member), "ab") as log:
            command = [*prefix, "etcd", *(f"--{name}={value}" for name, value in options.items())]
            self._processes[member] = subprocess.Popen(command, stdout=log, stderr=log, preexec_fn=die_with_parent)

    def kill(self, member=0):
        process = self._processes.pop(member)
        process.kill()
        process.wait()
        self._frozen.discard(member)

    def restart(self):
        """All members, empty."""
        self.__exit__()
        for member in range(len(self._hosts)):
            self.start(member, empty=True)
        self.leader()

    def freeze(self, member=0):
        freeze(self._processes[member].pid)
        self._frozen.add(member)

    def thaw(self, member=0):
        self._processes[member].send_signal(signal.SIGCONT)
        self._frozen.discard(member)

    def leader(self):
        """Waits until all running members follow the same one of them, and returns its number."""
        return wait_until(self._agreed_leader)[0]

    def post(self, path, request, member=0):
        """A request to the member's JSON gateway, from its own host."""
        context = None
        if self._tls:
            context = ssl.create_default_context(cafile=f"{self._tls}/ca.pem")
            context.load_cert_chain(f"{self._tls}/client.pem")
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context)
        url = f"{self._scheme}://{self.endpoints[member]}/v3/{path}"
        with (
            self._network.inside(self._hosts[member]) if self._network else nullcontext(),
            urllib.request.build_opener(*handlers).open(url, json.dumps(request).encode(), timeout=10) as answer,
        ):
            return json.load(answer)

    @property
    def _scheme(self):
        return "https" if self._tls else "http"

    def _log(self, member):
        return self._folder / f"etcd{member}.log"

    def _agreed_leader(self):
        for member, process in self._processes.items():
            assert process.poll() is None, f"etcd ended: {self._log(member).read_text()[-2000:]}"
        try:
            states = {m: self.post("maintenance/status", {}, m) for m in self._processes.keys() - self._frozen}
        except OSError:
            return []
        followed = {state.get("leader") for state in states.values()}
        return [member for member, state in states.items() if followed == {state["header"]["member_id"]}]
