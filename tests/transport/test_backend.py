"""The deadline, the abort and the rebuilding of the devices' group, between real processes."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from lightning_ft.errors import PreBarrierTimeout
from lightning_ft.transport import nccl
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.device_reduction import DeviceReducer
from lightning_ft.transport.group import Group
from tests.transport.processes import FOREVER_S, PATIENCE_S, signal_self, tell
from tests.transport.stand_in import StandIn

CPU = torch.device("cpu")


def join(server, view, rank, size):
    return Group(server.connect, view, rank, size, timeout=FOREVER_S, fast=True, full_mesh=True)


def mean(group, gradient_backend, *, ordered=True):
    """Of the ranks' numbers, counted from 1."""
    parameters = {"a": torch.zeros(1000, requires_grad=True), "b": torch.zeros(16).half().requires_grad_()}
    for parameter in parameters.values():
        parameter.grad = torch.full_like(parameter, group.rank + 1.0)
    buckets = Buckets(parameters, group.size, CPU, pack_all=True)
    (own, used), reducer = buckets.take(), DeviceReducer(buckets, CPU, group.size, ordered=ordered)
    holdings, factors = [[(rank, rank + 1)] for rank in range(group.size)], buckets.factors(group.size)
    reducer.reserve(factors)
    group.run(gradient_backend.job(lambda t: reducer.reduce(t, {holdings[group.rank][0]: own}, holdings, factors)))
    buckets.install(reducer.totals, used)
    return {round(value, 2) for parameter in parameters.values() for value in parameter.grad.tolist()}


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


def test_a_set_up_that_hangs_is_left_at_its_deadline_and_explained(fork, server):
    class Hangs(StandIn):
        def eager_connect_single_device(self, device):
            threading.Event().wait()  # as NCCL's does when its ranks cannot reach each other

    def member(pipe, rank):
        with pytest.raises(PreBarrierTimeout, match=r"no answer within 0\.3 s.*\n.*NCCL_SOCKET_IFNAME"):
            join(server, "0", rank, 2).run(GradientBackend(CPU, Hangs, 0.3).job())
        tell(pipe)
        pipe.recv()

    for child in [fork(member, rank) for rank in range(2)]:
        child.receive()


def test_the_abort_waits_until_no_thread_is_inside_a_call():
    inside, may_return, history = threading.Event(), threading.Event(), []

    class Slow(StandIn):
        def eager_connect_single_device(self, device):
            inside.set()
            may_return.wait(PATIENCE_S)
            history.append("returned")

        def abort(self):
            history.append("aborted")

    group = DeviceGroup(0, 1, CPU, FOREVER_S)
    with ThreadPoolExecutor() as pool:
        connecting = pool.submit(group.connect, Slow, None, all_to_all=False)
        inside.wait(PATIENCE_S)
        group.close()
        assert not group.await_abort()  # The next view need not wait for it.
        may_return.set()
        assert isinstance(connecting.exception(), GroupBroken)
    assert group.await_abort() and history == ["returned", "aborted"]


def test_a_collective_that_never_ends_breaks_the_group(fork, server):
    def member(pipe, rank):
        gradient_backend, group = GradientBackend(CPU, StandIn, FOREVER_S), join(server, "0", rank, 2)
        group.run(gradient_backend.job())
        gradient_backend._beside[1]._timeout = 0.2  # only now, since the set-up may take longer on a busy machine
        with pytest.raises(GroupBroken) as caught:
            group.run(gradient_backend.job(lambda transport: rank == 1 or transport.all_reduce(torch.ones(1))))
        return str(caught.value)

    waiting, absent = (fork(member, rank) for rank in range(2))
    assert "a collective of the devices did not finish within 0.2 s" in waiting.receive()
    absent.receive()


def test_torchruns_setting_for_the_watchdog_is_overridden(monkeypatch):
    monkeypatch.setattr(os, "environ", {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"})
    assert not GradientBackend.choose(torch.device("cuda", 0), "gloo", 2.5, ordered=True).has_own_backend
    assert not GradientBackend.choose(CPU, None, 2.5, ordered=True).has_own_backend
    assert len(os.environ) == 1
    assert GradientBackend.choose(torch.device("cuda", 0), None, 2.5, ordered=True).has_own_backend
    assert (os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"], os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"]) == ("0", "3")


def test_torchs_headers_still_know_the_settings():
    folders = Path(torch.__file__).parent, Path(sys.prefix)  # a wheel's, and conda's
    header = next(path for each in folders for path in each.glob("include/torch/csrc/*/c10d/ProcessGroupNCCL.hpp"))
    assert [name for name in nccl._SETTINGS if f'"{name}"' not in header.read_text()] == []
