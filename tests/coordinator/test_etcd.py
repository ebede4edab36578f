"""What only etcd has: several members, leases, TLS and users."""

import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from base64 import b64encode
from contextlib import closing

import pytest
import trustme

from lightning_ft.coordinator.etcd import EtcdCoordinator
from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.errors import ConfigurationError
from tests.cluster.servers import Etcd
from tests.coordinator.test_contract import answer
from tests.harness import fit, wait_until

OUR_KEYS = {"key": b64encode(b"lightning_ft/").decode(), "range_end": b64encode(b"lightning_ft0").decode()}


def certificates(folder):
    folder.mkdir()
    authority = trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name in ("server", "client"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    return folder


def test_a_majority_serves_and_a_minority_does_not(tmp_path, client):
    with Etcd(tmp_path, members=3) as etcd:
        leader = etcd.leader()
        leader_first = f"etcd://{','.join([etcd.endpoints[leader], *etcd.endpoints])}/run"
        coordinator = client(leader_first, timeout=1.5)
        assert answer(lambda: coordinator.swap("key", None, b"1")) == b"1"
        etcd.kill(leader)
        assert answer(lambda: coordinator.swap("key", b"1", b"2")) == b"2"
        etcd.kill(etcd.leader())
        with pytest.raises(CoordinatorUnavailable):
            coordinator.read(["key"])


def test_members_that_are_dead_or_frozen_are_passed_over_within_one_call(tmp_path, client):
    with Etcd(tmp_path / "a") as dead, Etcd(tmp_path / "b") as frozen, Etcd(tmp_path / "c") as healthy:
        dead.kill()
        frozen.freeze()
        url = f"etcd://{','.join(dead.endpoints + frozen.endpoints + healthy.endpoints)}/run"
        assert client(url, timeout=4).swap("key", None, b"a") == b"a"


def test_all_keys_of_a_run_hang_on_one_lease_of_seven_days(tmp_path, client):
    with Etcd(tmp_path) as etcd:
        for key in ("a", "b"):
            client(etcd.url()).swap(key, None, b"1")
        (lease,) = {entry["lease"] for entry in etcd.post("kv/range", OUR_KEYS)["kvs"]}
        assert int(etcd.post("lease/timetolive", {"ID": lease})["grantedTTL"]) == 7 * 24 * 3600


def test_an_idle_run_expires_while_a_busy_one_stays(tmp_path):
    with Etcd(tmp_path) as etcd:
        busy, idle = (EtcdCoordinator(CoordinatorUrl.parse(etcd.url(run)), 30, 3) for run in ("busy", "idle"))
        with closing(busy), closing(idle):
            for run in (busy, idle):
                run.swap("view", None, b"1")
            wait_until(lambda: busy.swap("beat", None, b"1") and idle.read(["view"]) == [None])
            assert busy.read(["view"]) == [b"1"]
            assert idle.swap("view", None, b"2") == b"2"


def test_a_full_quota_is_named_and_the_cure_in_the_message_works(tmp_path, client):
    if not shutil.which("etcdctl"):
        pytest.skip("needs etcdctl, from etcd-client")
    with Etcd(tmp_path, flags={"quota-backend-bytes": 2**20}) as etcd:
        running, value = client(etcd.url()), None
        with pytest.raises(CoordinatorUnavailable, match=r"filled its quota.*--auto-compaction-retention") as raised:
            while True:
                value = running.swap("beat", value, os.urandom(2**15))
        with pytest.raises(ConfigurationError, match="filled its quota"):
            fit(tmp_path, devices=1, strategy={"coordinator": etcd.url("new")})

        def run(command):
            arguments = [*command.split(), f"--endpoints={etcd.endpoints[0]}"]
            return subprocess.run(arguments, check=True, capture_output=True, text=True, timeout=60).stdout

        compact, status, *rest = re.findall(r"`(.*?)`", str(raised.value))
        revision = re.search(r'"Revision" : (\d+)', run(status))[1]
        for command in (compact.replace("REVISION", revision), *rest):
            run(command)
        assert running.swap("beat", running.read(["beat"])[0], b"1") == b"1"


def test_tls_with_client_certificates(tmp_path, client):
    ours, theirs = certificates(tmp_path / "ours"), certificates(tmp_path / "theirs")
    with Etcd(tmp_path, tls=ours) as etcd:
        assert client(etcd.url()).swap("key", None, b"a") == b"a"
        with pytest.raises(ConfigurationError, match=r"TLS with the coordinator .* failed"):
            client(etcd.url().replace(f"{ours}/ca.pem", f"{theirs}/ca.pem")).read(["key"])
        # Under TLS 1.3 the server's reason races with its closing of the connection.
        with pytest.raises((ConfigurationError, CoordinatorUnavailable)):
            client(etcd.url().partition("&")[0]).read(["key"])
        with pytest.raises(ConfigurationError, match="cannot be loaded"):
            client(etcd.url().replace("ca.pem", "absent.pem"))


def test_tls_to_a_plain_server_is_named(tmp_path, client):
    with Etcd(tmp_path) as etcd, pytest.raises((ConfigurationError, CoordinatorUnavailable), match=r"serves? TLS"):
        client(etcd.url().replace("etcd:", "etcds:")).read(["key"])


@pytest.mark.parametrize("unread", [socket.MSG_PEEK, 0], ids=["reset", "closed"])
@pytest.mark.parametrize("scheme", ["etcds", "etcd"])
def test_either_way_of_hanging_up_on_tls_gets_the_hint(client, scheme, unread):
    """A plain etcd does one or the other, by how much of the greeting it has read."""

    def hang_up():
        with server.accept()[0] as connection:
            connection.recv(2**16, unread)

    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        (thread := threading.Thread(target=hang_up)).start()
        with pytest.raises(CoordinatorUnavailable) as raised:
            client(f"{scheme}://127.0.0.1:{server.getsockname()[1]}/run").read(["key"])
        thread.join()
    assert ("serve TLS" in str(raised.value)) == (scheme == "etcds")


def test_credentials(tmp_path, client):
    with Etcd(tmp_path) as etcd:
        for name, password in {"root": "root", "trainer": "p@ss/word", "guest": "guest"}.items():
            etcd.post("auth/user/add", {"name": name, "password": password})
            etcd.post("auth/role/add", {"name": name})
            etcd.post("auth/user/grant", {"user": name, "role": name})
        etcd.post("auth/role/grant", {"name": "trainer", "perm": {"permType": "READWRITE", **OUR_KEYS}})
        etcd.post("auth/enable", {})

        def login(credentials):
            return client(etcd.url().replace("://", f"://{credentials}"))

        coordinator = login("trainer:p%40ss%2Fword@")
        assert coordinator.swap("key", None, b"a") == b"a"
        for credentials in ("", "trainer:not-the-one@", "guest:guest@"):
            with pytest.raises(ConfigurationError, match="turned us away") as refusal:
                login(credentials).read(["key"])
            assert "not-the-one" not in str(refusal.value)
        with pytest.raises(ConfigurationError, match="Set LIGHTNING_FT_ETCD_PASSWORD"):
            login("trainer@")
        os.environ["LIGHTNING_FT_ETCD_PASSWORD"] = "p@ss/word"
        assert login("trainer@").read(["key"]) == [b"a"]
        etcd.kill()  # which ends every login
        etcd.start(0)
        assert answer(lambda: coordinator.swap("key", b"a", b"b")) == b"b"


def test_the_missing_extra_is_named(client, monkeypatch):
    for module in ("etcd", "etcd_cluster"):
        monkeypatch.delitem(sys.modules, f"lightning_ft.coordinator.{module}")
    monkeypatch.setitem(sys.modules, "etcd3gw.client", None)
    with pytest.raises(ConfigurationError, match=r"\[etcd\]"):
        client("etcd://127.0.0.1:1/run")
