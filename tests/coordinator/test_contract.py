"""What the protocol relies on, held against every kind of coordinator."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.coordinator.tcp import StoreServer
from tests.cluster.servers import Etcd, Standalone
from tests.harness import wait_until


class Embedded:
    def __enter__(self):
        self._server = StoreServer("127.0.0.1")
        return self

    def __exit__(self, *_):
        self.kill()

    def url(self, run="run"):
        return f"tcp://127.0.0.1:{self._server.address[1]}/{run}"

    def kill(self):
        self._server.close()

    def restart(self):
        self.kill()
        self._server = StoreServer(*self._server.address)


@pytest.fixture(params=["embedded", "standalone", "etcd"])
def server(request, tmp_path):
    with {"embedded": Embedded, "standalone": Standalone, "etcd": lambda: Etcd(tmp_path)}[request.param]() as server:
        yield server


def answer(call):
    """Tries until the coordinator answers."""

    def attempt():
        try:
            return [call()]
        except CoordinatorUnavailable:
            return []

    return wait_until(attempt)[0]


def test_compare_and_set(server, client):
    one, other = client(server.url()), client(server.url())
    assert one.read([]) == []
    assert one.read(["key"]) == [None]
    assert one.swap("key", b"guess", b"a") is None
    assert one.swap("key", None, b"a") == b"a"
    assert other.swap("key", None, b"b") == b"a"
    assert other.swap("key", b"stale", None) == b"a"
    assert other.swap("key", b"a", b"a") == b"a"
    assert other.swap("key", b"a", b"b") == b"b"
    assert one.read(["absent", "key", "key"]) == [None, b"b", b"b"]
    assert one.swap("key", b"b", None) is None
    assert other.swap("key", b"b", b"c") is None
    assert other.read(["key"]) == [None]
    assert other.swap("key", None, b"d") == b"d"


def test_any_bytes_are_a_value_and_an_empty_one_is_not_absent(server, client):
    coordinator, held = client(server.url()), None
    for value in (b"", b"!", b"=", bytes(range(256)), b"x" * 900_000, b"y" * 900_000, b""):
        assert coordinator.swap("kéy/1", held, value) == value
        assert coordinator.swap("kéy/1", None, b"intruder") == value
        assert coordinator.swap("kéy/1", b"z" * 900_000, b"intruder") == value
        assert coordinator.read(["kéy/1"]) == [value]
        held = value


def test_many_keys_are_read_at_once(server, client):
    coordinator, written = client(server.url()), {0: b"0", 299: b"299", 999: b"999"}
    for slot, value in written.items():
        coordinator.swap(f"slot/{slot}", None, value)
    assert coordinator.read([f"slot/{slot}" for slot in range(1000)]) == [written.get(slot) for slot in range(1000)]


def test_each_value_has_one_successor(server, client):
    def race(name):
        coordinator, held, seen = client(server.url()), None, []
        for number in range(20):
            held = coordinator.swap("view", held, b"%d" % (int(held.split()[0]) + 1 if held else 0) + b" %d" % name)
            seen.append(held)
            assert int(held.split()[0]) >= number
        return seen

    with ThreadPoolExecutor(4) as pool:
        values = {value for seen in pool.map(race, range(4)) for value in seen}
    assert sorted(int(value.split()[0]) for value in values) == list(range(len(values)))


def test_runs_stay_apart(server, client):
    runs = {name: client(server.url(name)) for name in ("a", "ab", "A")}
    for name, coordinator in runs.items():
        assert coordinator.swap("bc" if name == "a" else "c", None, name.encode()) == name.encode()
    assert [run.read(["bc", "c"]) for run in runs.values()] == [[b"a", None], [None, b"ab"], [None, b"A"]]


def test_a_dead_server_is_named(server, client):
    coordinator = client(server.url())
    coordinator.swap("key", None, b"a")
    server.kill()
    for call in (lambda: coordinator.read(["key"]), lambda: coordinator.swap("key", b"a", b"b")):
        with pytest.raises(CoordinatorUnavailable, match=r"127\.0\.0\.1:\d+"):
            call()


def test_the_same_client_goes_on_with_a_server_that_restarted_empty(server, client):
    coordinator = client(server.url())
    coordinator.swap("key", None, b"old")
    server.restart()
    assert answer(lambda: coordinator.swap("key", b"old", b"next")) is None
    assert coordinator.swap("key", None, b"new") == b"new"


@pytest.mark.parametrize("server", ["standalone", "etcd"], indirect=True)
def test_calls_to_a_frozen_server_end_and_late_answers_mislead_nobody(server, client):
    patient, connected, fresh = client(server.url()), client(server.url(), 0.2), client(server.url(), 0.2)
    patient.swap("a", None, b"A")
    patient.swap("b", None, b"B")
    answer(lambda: connected.swap("c", None, b"C"))
    server.freeze()
    for call in (lambda: connected.read(["a"]), lambda: connected.swap("c", b"C", b"D"), lambda: fresh.read(["a"])):
        with pytest.raises(CoordinatorUnavailable, match="timed out"):
            call()
    server.thaw()
    assert answer(lambda: connected.read(["b"])) == answer(lambda: fresh.read(["b"])) == [b"B"]
