"""The deadline, the abort and the rebuilding of the devices' group, between real processes."""

import os
import signal
import threading
from pathlib import Path

import pytest
import torch

from lightning_ft.errors import PreBarrierTimeout
from lightning_ft.transport import nccl
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.group import Group
from lightning_ft.transport.reduction import Reducer
from tests.transport.processes import FOREVER_S, PATIENCE_S, signal_self, tell
from tests.transport.stand_in import StandIn

CPU = torch.device("cpu")


def join(server, view, rank, size):
    return Group(server.connect, view, rank, size, timeout=FOREVER_S, fast=True, full_mesh=True)


def gradient(shard):
    return [torch.full((1000,), shard + 1.0), torch.full((3,), shard + 1.0, dtype=torch.float16)]


def mean(group, gradient_backend, *, ordered=True):
    """Of the ranks' numbers, counted from 1."""
    reducer = Reducer([torch.zeros_like(flat) for flat in gradient(0)], group.size, ordered=ordered)
    holdings, own = [[(rank, rank + 1)] for rank in range(group.size)], gradient(group.rank)
    factors = [1 / group.size] * 2
    group.run(gradient_backend.job(lambda t: reducer.reduce(t, {holdings[group.rank][0]: own}, holdings, factors)))
    return {round(value, 2) for total in reducer.totals for value in total.tolist()}


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_it_is_aborted_and_rebuilt_when_a_peer_is_lost_in_a_collective(fork, server, fault, ordered):
    def member(pipe, rank):
        history, armed = [], threading.Event()

        class Recorded(StandIn):
            def __init__(self, *arguments):
                super().__init__(*arguments)
                history.append(f"built for {self.size}")

            def abort(self):
                super().abort()
                history.append(f"aborted for {self.size}")

            def __getattribute__(self, name):
                if name in ("allreduce", "alltoall_base") and armed.is_set():
                    armed.clear()
                    signal_self(fault) if rank == 2 else tell(pipe)
                return super().__getattribute__(name)

        gradient_backend, group = GradientBackend(CPU, Recorded, FOREVER_S), join(server, "0", rank, 3)
        assert mean(group, gradient_backend, ordered=ordered) == mean(group, gradient_backend, ordered=ordered) == {2}
        group.run(lambda channel: channel.all_gather(b""))
        armed.set()
        notice = threading.Thread(target=lambda: (pipe.recv(), group.interrupt("the view has ended")))
        notice.start()
        with pytest.raises(GroupBroken):
            mean(group, gradient_backend, ordered=ordered)
        notice.join()
        group = join(server, "1", rank, 2)
        assert mean(group, gradient_backend, ordered=ordered) == {1.5}
        tell(pipe, history)
        pipe.recv()

    *survivors, victim = (fork(member, rank) for rank in range(3))
    victim.await_freeze() if fault == signal.SIGSTOP else victim.await_death()
    for survivor in survivors:
        survivor.receive()
    for survivor in survivors:
        survivor.send()
    assert [survivor.receive() for survivor in survivors] == [["built for 3", "aborted for 3", "built for 2"]] * 2


def test_nobody_keeps_a_result_while_a_peers_kernel_may_have_been_aborted(fork, server):
    """An aborted kernel reports success, and may have sent garbage on. Here all collectives end without an error."""

    def member(pipe, rank):
        gradient_backend, group = GradientBackend(CPU, StandIn, FOREVER_S), join(server, "0", rank, 2)
        group.run(gradient_backend.job())

        def work(transport):
            transport.all_reduce(torch.ones(1))
            tell(pipe)
            pipe.recv()
            if rank == 1:
                group.interrupt("evicted")

        with pytest.raises(GroupBroken):
            group.run(gradient_backend.job(work))

    children = [fork(member, rank) for rank in range(2)]
    for child in children:
        child.receive()
    for child in children:
        child.send()
    for child in children:
        child.receive()


def test_a_set_up_that_hangs_is_aborted_at_its_deadline_and_explained(fork, server):
    def member(pipe, rank):
        aborted = threading.Event()

        class Hangs(StandIn):
            def eager_connect_single_device(self, device):
                super().eager_connect_single_device(device)
                threading.Event().wait()  # as NCCL's does when its ranks cannot reach each other

            def abort(self):
                aborted.set()

        gradient_backend, group = (
            GradientBackend(CPU, Hangs, 0.5 if rank == 0 else FOREVER_S),
            join(server, "0", rank, 2),
        )
        if rank == 1:
            threading.Thread(target=lambda: (pipe.recv(), group.interrupt("the view has ended"))).start()
        with pytest.raises(GroupBroken):
            group.run(gradient_backend.job())
        assert aborted.wait(PATIENCE_S)
        if rank == 0:
            with pytest.raises(PreBarrierTimeout, match=r"did not connect within 0\.5 s.*\n.*NCCL_SOCKET_IFNAME"):
                gradient_backend.job()

    first, second = (fork(member, rank) for rank in range(2))
    first.receive()
    second.send()
    second.receive()


def test_a_backend_that_never_works_is_given_up_with_its_error(fork, server):
    def refuse(store, rank, size):
        raise RuntimeError("Duplicate GPU detected")

    def member(pipe):
        gradient_backend = GradientBackend(CPU, refuse, FOREVER_S)
        for view in range(3):
            peer = join(server, str(view), 1, 2)
            threading.Thread(target=peer.run, args=[lambda channel: channel.all_gather(b"")]).start()
            with pytest.raises(GroupBroken, match="Duplicate GPU"):
                join(server, str(view), 0, 2).run(gradient_backend.job())
        with pytest.raises(PreBarrierTimeout, match=r"could not set NCCL up: .*Duplicate GPU detected"):
            gradient_backend.job()

    fork(member).receive()


def test_a_collective_that_never_ends_breaks_the_group(fork, server):
    def member(pipe, rank):
        gradient_backend, group = GradientBackend(CPU, StandIn, FOREVER_S), join(server, "0", rank, 2)
        group.run(gradient_backend.job())
        gradient_backend._group._timeout = 0.2  # only now, since the set-up may take longer on a busy machine
        with pytest.raises(GroupBroken) as caught:
            group.run(gradient_backend.job(lambda transport: rank == 1 or transport.all_reduce(torch.ones(1))))
        return str(caught.value)

    waiting, absent = (fork(member, rank) for rank in range(2))
    assert "a collective did not finish within 0.2 s" in waiting.receive()
    absent.receive()


def test_torchruns_setting_for_the_watchdog_is_overridden(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    assert not GradientBackend.choose(torch.device("cuda", 0), "gloo", 2.5).has_own_backend
    assert not GradientBackend.choose(CPU, None, 2.5).has_own_backend
    assert len(os.environ) == 1
    assert GradientBackend.choose(torch.device("cuda", 0), None, 2.5).has_own_backend
    assert (os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"], os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"]) == ("0", "3")


def test_torchs_headers_still_know_the_settings():
    header = Path(torch.__file__).parent / "include/torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp"
    assert [name for name in nccl._SETTINGS if f'"{name}"' not in header.read_text()] == []
