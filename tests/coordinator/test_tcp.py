"""The coordinator on `TCPStore`: its port, its expiry and its command."""

import random
import resource
import signal
import socket
import struct
import subprocess
import sys
import threading
from contextlib import ExitStack, closing, suppress

import psutil
import pytest

from lightning_ft.cli import coordinator as command
from lightning_ft.cli.main import main
from lightning_ft.coordinator import tcp
from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.coordinator.layout import NEW_KEYS
from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.coordinator.tcp import KeyExpiry, StoreServer
from tests.cluster.servers import Standalone
from tests.harness import wait_until

DAY = 24 * 3600


@pytest.fixture
def embedded():
    with closing(StoreServer("127.0.0.1")) as server:
        yield server


def test_stray_bytes_harm_nothing(client):
    noise = random.Random(0)
    strays = [b"", b"GET / HTTP/1.1\r\n\r\n", b"SSH-2.0-client\r\n", b"\x16\x03\x01\x02\x00", b"\0" * 4096]
    strays += [bytes([first]) + noise.randbytes(noise.choice([3, 64, 5000])) for first in [*range(24), 255]]
    strays += [bytes([first]) + struct.pack("=Q", 2**62) for first in range(24)]
    with Standalone() as server, socket.create_connection(server.address) as silent:
        silent.sendall(b"\0")
        coordinator = client(server.url())
        coordinator.swap("key", None, b"kept")
        for stray in strays:
            with socket.create_connection(server.address, timeout=30) as link, suppress(ConnectionError):
                link.sendall(stray)
                link.shutdown(socket.SHUT_WR)
                while link.recv(4096):
                    pass
        assert coordinator.read(["key"]) == client(server.url()).read(["key"]) == [b"kept"]


def test_another_kind_of_server_is_recognised(client):
    def serve():
        with listener.accept()[0] as link:
            link.recv(4096)
            link.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(CoordinatorUnavailable, match="not a TCPStore"):
            client(f"tcp://127.0.0.1:{listener.getsockname()[1]}/run").read(["key"])


def test_a_host_may_be_a_name_and_a_value_megabytes(embedded, client):
    coordinator = client(f"tcp://localhost:{embedded.address[1]}/run")
    old, new = b"a" * 2**22, b"b" * 2**22
    assert coordinator.swap("key", None, old) == old
    assert coordinator.swap("key", old, new) == new
    assert coordinator.read(["key"] * 3) == [new] * 3


def test_a_rendezvous_agrees_with_torchs_client(embedded):
    with closing(StoreClient(embedded.address, 30)) as store:
        store.set("complete", "")
        store.set("0", b"\0record")
        assert (store.add("count", 2), embedded.store.add("count", 1), store.add("count", -4)) == (2, 3, -1)
        assert store.check(["complete", "0"]) and not store.check(["0", "1"])
        assert store.multi_get(["0", "complete"]) == embedded.store.multi_get(["0", "complete"]) == [b"\0record", b""]
        assert (store.delete_key("0"), store.delete_key("0")) == (True, False)
        with pytest.raises(OSError, match="no longer"):
            store.multi_get(["0"])


def test_a_rendezvous_gives_up_on_a_frozen_server():
    with Standalone() as server, closing(StoreClient(server.address, 0.1)) as store:
        server.freeze()
        with pytest.raises(OSError, match=r"127\.0\.0\.1:\d+.*timed out"):
            store.set("key", b"a")


def holds_only(store, *keys):
    return store.check(keys) and store.num_keys() == len(keys)


def test_a_run_expires_seven_days_after_its_last_write(embedded):
    expiry = KeyExpiry(embedded.store)
    embedded.store.set("another program's", "x")
    with closing(embedded.coordinator("idle")) as idle, closing(embedded.coordinator("busy")) as busy:
        for run in (idle, busy):
            run.swap("view", None, b"1")
        expiry.expire(0)
        busy.swap("beat", None, b"1")
        expiry.expire(7 * DAY - 1)
        assert idle.read(["view"]) == [b"1"]
        expiry.expire(7 * DAY)
        assert (idle.read(["view"]), busy.read(["view"])) == ([None], [b"1"])
        expiry.expire(14 * DAY)
    assert holds_only(embedded.store, "another program's", NEW_KEYS)


def test_deleted_keys_are_swept_and_writes_beside_the_sweep_are_kept(embedded):
    def churn():
        with closing(embedded.coordinator("run")) as run:
            for _ in range(300):
                results.append((run.swap("key", None, b"1"), run.read(["key"]), run.swap("key", b"1", None)))

    results, expiry, writer = [], KeyExpiry(embedded.store), threading.Thread(target=churn)
    writer.start()
    while writer.is_alive():
        expiry.expire(0)
    expiry.expire(0)
    assert results == [(b"1", [b"1"], None)] * 300
    assert holds_only(embedded.store, "lightning_ft/v1/run", NEW_KEYS)
    assert embedded.store.get(NEW_KEYS) == b""


def test_the_command_expires_keys(client, monkeypatch):
    monkeypatch.setattr(command, "_EXPIRE_EVERY_S", 0.01)
    monkeypatch.setattr(tcp, "RETENTION_S", 0.05)
    with Standalone() as server:
        coordinator = client(server.url())
        assert coordinator.swap("key", None, b"a") == b"a"
        wait_until(lambda: coordinator.read(["key"]) == [None])


def test_the_command_serves_more_machines_than_the_soft_limit_on_files(client):
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    few = psutil.Process().num_fds() + 50
    with ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (few, hard))
        try:
            server = stack.enter_context(Standalone())
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        assert all(client(server.url()).swap("key", None, b"a") == b"a" for _ in range(100))


def test_the_command_listens_on_loopback_only_and_ends_on_sigterm(client):
    arguments = [sys.executable, "-m", "lightning_ft.cli", "coordinator", "--port", "0"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            assert client(f"{url}/run").swap("key", None, b"a") == b"a"
            links = psutil.Process(process.pid).net_connections()
            assert [link.laddr.ip for link in links if link.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def test_the_command_names_a_port_that_is_taken(embedded, capsys):
    assert main(["coordinator", "--port", str(embedded.address[1])]) == 1
    assert f"cannot listen on 127.0.0.1:{embedded.address[1]}" in capsys.readouterr().err
