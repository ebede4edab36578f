"""A group whose ranks are on different hosts, with packets that vanish."""

import threading

import psutil
import pytest
import torch
from torch.distributed import FileStore

from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.group import Group
from tests.cluster.network import Network
from tests.transport.processes import FOREVER_S, PATIENCE_S, await_condition, tell


def is_calling():
    return any(each.status == psutil.CONN_SYN_SENT for each in psutil.Process().net_connections())


@pytest.mark.parametrize("ipv6", [False, True], ids=["ipv4", "ipv6"])
@pytest.mark.parametrize("full_mesh", [True, False], ids=["mesh", "lazy"])
@pytest.mark.parametrize("moment", ["before they connect", "in a transfer"])
def test_an_interrupt_frees_the_caller_and_the_thread_when_the_link_is_cut(fork, tmp_path, ipv6, full_mesh, moment):
    def member(pipe, rank):
        def work(channel):
            channel.all_gather(b"")
            tell(pipe)
            pipe.recv()
            posted.set()
            channel.transfer([(1 - rank, torch.ones(1 << 22))], [(1 - rank, torch.empty(1 << 22))])

        def evict():
            if moment == "in a transfer":
                posted.wait()
            else:
                # Either rank may be the one that calls.
                await_condition(lambda: (is_calling() and called.touch()) or called.exists())
            group.interrupt("evicted")

        network.enter(rank)
        store, posted, called = FileStore(str(tmp_path / "store"), -1), threading.Event(), tmp_path / "called"
        options = {"timeout": FOREVER_S, "fast": True, "full_mesh": full_mesh, "host": network.address(rank)}
        group = Group(lambda: store, "g", rank, 2, **options)
        threading.Thread(target=evict).start()
        with pytest.raises(GroupBroken, match="evicted"):
            group.run(work)
        assert group.wait_released(PATIENCE_S / 2)

    with Network(hosts=2, ipv6=ipv6) as network:
        if moment == "before they connect":
            network.cut(0, 1)
        children = [fork(member, rank) for rank in range(2)]
        if moment == "in a transfer":
            for child in children:
                child.receive()
            network.cut(0, 1)
            for child in children:
                child.send()
        for child in children:
            child.receive()
