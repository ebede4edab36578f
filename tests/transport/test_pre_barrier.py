import os
import socket
import subprocess
import sys
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

from lightning_ft.errors import ConfigurationError, PreBarrierTimeout
from lightning_ft.transport.pre_barrier import pre_barrier
from tests.transport.processes import PATIENCE_S, await_condition, resources, tell

TIMEOUT_S = 1.5


@pytest.fixture(autouse=True)
def port(monkeypatch):
    """A job of three ranks. The port stays bound, but not listening, so that nothing else is given it."""
    with socket.socket() as reservation:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("127.0.0.1", 0))
        port = reservation.getsockname()[1]
        variables = {"RANK": 0, "WORLD_SIZE": 3, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        for name, value in {**variables, "GLOO_SOCKET_IFNAME": "lo"}.items():
            monkeypatch.setenv(name, str(value))
        yield port


@pytest.fixture
def agent(monkeypatch, port, server):
    monkeypatch.setenv("TORCHELASTIC_USE_AGENT_STORE", "True")
    monkeypatch.setenv("MASTER_PORT", str(server.port))
    return server


def attend(pipe, rank, timeout=PATIENCE_S):
    os.environ["RANK"] = str(rank)
    pre_barrier(timeout)


def time_out(pipe, rank):
    start = time.monotonic()
    with pytest.raises(PreBarrierTimeout) as caught:
        attend(pipe, rank, timedelta(seconds=TIMEOUT_S))
    assert time.monotonic() - start < TIMEOUT_S + 2
    return str(caught.value)


def listeners(child):
    return [tuple(each.laddr) for each in psutil.Process(child.pid).net_connections() if each.status == "LISTEN"]


def await_arrival(port, rank):
    store = dist.TCPStore("127.0.0.1", port)
    key = "lightning_ft/pre_barrier/0/arrived/count"
    await_condition(lambda: store.add(key, 0) > rank)


def sum_of_ranks():
    total = torch.tensor(dist.get_rank())
    dist.all_reduce(total)
    return total.item()


@pytest.mark.parametrize(("address", "size"), [("127.0.0.1", 3), ("localhost", 5)])
def test_it_can_be_called_before_twice_and_after_init_process_group(fork, monkeypatch, address, size):
    monkeypatch.setenv("MASTER_ADDR", address)
    monkeypatch.setenv("WORLD_SIZE", str(size))

    def script(pipe, rank):
        os.environ["RANK"] = str(rank)
        variables = dict(os.environ)
        pre_barrier(PATIENCE_S)
        before = resources()
        pre_barrier(PATIENCE_S)
        await_condition(lambda: all(now <= then for now, then in zip(resources(), before, strict=True)))
        dist.init_process_group("gloo")
        pre_barrier(PATIENCE_S)
        pre_barrier(PATIENCE_S)
        assert os.environ == variables
        tell(pipe, sum_of_ranks())
        pipe.recv()

    assert [child.receive() for child in [fork(script, rank) for rank in range(size)]] == [sum(range(size))] * size


def test_it_names_a_sleeping_rank_on_every_present_rank(fork):
    fork(lambda pipe: pipe.recv())
    expected = (
        f"1 of 3 ranks did not arrive within 1.5 s: 1. Present: 0, 2 (host {socket.gethostname()}).\n"
        "Check that rank's log, or raise the timeout of pre_barrier()."
    )
    assert [child.receive() for child in [fork(time_out, 0), fork(time_out, 2)]] == [expected] * 2


def test_it_names_a_missing_rank_0(fork):
    for child in [fork(time_out, 1), fork(time_out, 2)]:
        assert "did not arrive within 1.5 s: 0." in child.receive()


@pytest.mark.parametrize("fault", ["freeze", "end"])
def test_it_names_a_rank_0_that_is_lost_while_it_hosts_the_store(fork, port, fault):
    host = fork(attend, 0)
    await_condition(lambda: ("127.0.0.1", port) in listeners(host))
    early = fork(time_out, 1)
    await_arrival(port, 1)
    getattr(host, fault)()
    for child in [early, fork(time_out, 2)]:
        assert "did not arrive within 1.5 s: 0." in child.receive()


def test_it_names_a_rank_that_froze_after_it_arrived(fork, agent):
    frozen = fork(attend, 1)
    await_arrival(agent.port, 0)
    frozen.freeze()
    for child in [fork(time_out, 0), fork(time_out, 2)]:
        assert "did not arrive within 1.5 s: 1. Present: 0, 2" in child.receive()


def test_a_frozen_agent_is_not_blamed_on_a_rank(fork, agent):
    agent.freeze()
    assert f"The store at 127.0.0.1:{agent.port} did not answer" in fork(time_out, 1).receive()


def test_ranks_can_try_again_after_a_timeout(fork):
    def persist(pipe, rank):
        tell(pipe, time_out(pipe, rank))
        attend(pipe, rank)

    early = [fork(persist, 0), fork(persist, 1)]
    for child in early:
        child.receive()
    for child in [*early, fork(attend, 2)]:
        child.receive()


def test_restarted_ranks_are_not_confused_by_what_the_dead_left_in_the_agents_store(fork, agent):
    dead = fork(attend, 1)
    await_arrival(agent.port, 0)
    dead.end()
    early = [fork(attend, 0), fork(attend, 2)]
    await_arrival(agent.port, 2)
    for child in [*early, fork(attend, 1)]:
        child.receive()
    for child in [fork(attend, rank) for rank in range(3)]:
        child.receive()


def test_two_processes_with_one_rank_are_told_so(fork, agent):
    def clash(pipe):
        with pytest.raises((ConfigurationError, PreBarrierTimeout)) as caught:
            attend(pipe, 1, TIMEOUT_S)
        return str(caught.value)

    assert any("also has RANK=1" in child.receive() for child in [fork(clash), fork(clash)])


def test_a_failure_of_gloo_is_told_from_an_absence(fork, monkeypatch):
    def misconfigured(pipe):
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch0"
        return time_out(pipe, 1)

    monkeypatch.setenv("WORLD_SIZE", "2")
    healthy, broken = fork(time_out, 0), fork(misconfigured)
    assert "nonesuch0" in broken.receive()
    assert healthy.receive().startswith("All 2 ranks arrived, but rank 0 could not meet them over gloo")


def test_a_port_in_use_is_a_configuration_error(fork, monkeypatch, server):
    def script(pipe):
        with pytest.raises(ConfigurationError, match=f"cannot host the store at 127.0.0.1:{server.port}"):
            pre_barrier()

    monkeypatch.setenv("MASTER_PORT", str(server.port))
    fork(script).receive()


def test_a_single_rank_passes_at_once(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "1")
    pre_barrier()


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("RANK", "", "needs RANK in the environment"),
        ("MASTER_ADDR", " ", "needs MASTER_ADDR in the environment"),
        ("RANK", "3", "RANK='3': expected a whole number from 0 to 2"),
        ("RANK", "-1", "RANK='-1'"),
        ("WORLD_SIZE", "0", "WORLD_SIZE='0'"),
        ("WORLD_SIZE", "two", "WORLD_SIZE='two'"),
        ("MASTER_PORT", "65536", "MASTER_PORT='65536'"),
    ],
)
def test_bad_variables_are_refused(monkeypatch, name, value, message):
    monkeypatch.setenv(name, value)
    with pytest.raises(ConfigurationError, match=message):
        pre_barrier()


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5", None])
def test_a_bad_timeout_is_refused(timeout):
    with pytest.raises(ConfigurationError, match="timeout="):
        pre_barrier(timeout)


def test_it_works_under_torchrun(tmp_path, port):
    script = tmp_path / "script.py"
    script.write_text(
        "import torch.distributed as dist\n"
        "from lightning_ft.transport.pre_barrier import pre_barrier\n"
        "pre_barrier(60)\n"
        "dist.init_process_group('gloo')\n"
        "pre_barrier(60)\n"
        "dist.barrier()\n"
        "dist.destroy_process_group()\n"
    )
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result = subprocess.run(
        [*launcher, f"--master-port={port}", str(script)],
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stderr
