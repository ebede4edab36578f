"""Without a full mesh, no rank may have more than O(log N) connections, whatever it does."""

import itertools
import math
import socket

import psutil
import pytest
import torch

from lightning_ft.transport import hypercube, multicast
from lightning_ft.transport.multicast import Parcel
from tests.transport.threads import Ranks


@pytest.mark.parametrize("size", [1, 2, 3, 6, 16, 31, 1000])
def test_routes_use_only_the_all_gathers_connections_and_form_a_tree(size):
    def partners(rank):
        corner = hypercube.neighbours(rank, size) if rank < hypercube.corners(size) else []
        return {*corner, hypercube.companion(rank, size)}

    for source in {0, size // 2, size - 1}:
        parents = {}
        for target in range(size):
            route = hypercube.route(source, target, size)
            assert (route[0], route[-1]) == (source, target) and len(route) <= math.log2(size) + 3
            for sender, taker in itertools.pairwise(route):
                assert taker in partners(sender) and parents.setdefault(taker, sender) == sender


def connections():
    return {each for each in psutil.Process().net_connections() if each.raddr}


def test_a_large_group_gathers_reduces_and_multicasts_over_few_connections(monkeypatch):
    monkeypatch.setattr(multicast, "_BATCH_BYTES", 1000)
    size, source = 37, 34
    receivers = [frozenset(range(size)) - {source}, frozenset({7, 36}), frozenset(), frozenset({2})]
    originals = [torch.randn(700), torch.arange(300), torch.ones(5), torch.tensor([True])]
    parcels = [Parcel(tensor.dtype, len(tensor), source, to) for tensor, to in zip(originals, receivers, strict=True)]

    def work(channel):
        assert channel.all_gather(bytes([channel.rank]) * 99) == [bytes([rank]) * 99 for rank in range(size)]
        total = torch.ones(1000)
        channel.all_reduce(total)
        assert total.eq(size).all()
        wanted = {n: original for n, original in enumerate(originals) if channel.rank in receivers[n]}
        received = {n: torch.zeros_like(original) for n, original in wanted.items()}
        multicast.multicast(channel, parcels, dict(enumerate(originals)) if channel.rank == source else received)
        torch.testing.assert_close(received, wanted, rtol=0, atol=0)
        channel.all_gather(b"")

    before = connections()
    with Ranks(size, full_mesh=False) as ranks:
        ranks.run(work)
        # By the kernel's count. Each connection is accepted by one rank's listener, and made by another rank.
        opened = connections() - before
        peers = ranks.run(lambda channel: len(channel.awaited))
    assert len(opened) == sum(peers)
    assert max(peers) <= math.log2(size) + 3


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("host", ["127.0.0.2", "::1"])
def test_a_group_listens_on_the_given_host_and_an_interrupt_shuts_its_connections(host):
    if ":" in host and not has_ipv6():
        pytest.skip("this machine has no IPv6 loopback")
    before = connections()
    with Ranks(3, host=host) as ranks:
        assert ranks.run(lambda channel: channel.all_gather(b"x")) == [[b"x"] * 3] * 3
        opened = connections() - before
        assert len(opened) == 6 and all(host in (each.laddr.ip, each.raddr.ip) for each in opened)
        ranks.groups[0].interrupt("evicted")
        assert sum(each.status == psutil.CONN_ESTABLISHED for each in connections() - before) <= 2
