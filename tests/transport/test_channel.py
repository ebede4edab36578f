import pytest
import torch

from lightning_ft.transport.group import Group
from tests.transport.processes import FOREVER_S

SHAPES = [(1, True), (2, True), (2, False), (3, True), (4, True), (4, False), (5, False), (7, False)]


@pytest.fixture
def everywhere(fork, server):
    """Runs work on each rank of a new group, and returns the results."""

    def run(work, size, full_mesh=True, fast=True):
        def member(pipe, rank):
            group = Group(server.connect, "g", rank, size, timeout=FOREVER_S, fast=fast, full_mesh=full_mesh)
            result = group.run(work)
            group.close()  # a rank that leaves at once must not cut off a slower one
            return result

        return [child.receive() for child in [fork(member, rank) for rank in range(size)]]

    return run


@pytest.mark.parametrize(("size", "full_mesh"), SHAPES)
def test_all_gather_takes_any_lengths(everywhere, size, full_mesh):
    lengths = [0, 1, 1200, 1201, 0, 0, 3_000_000, 5, 70_000]

    def payload(turn, rank):
        return bytes([turn * 16 + rank]) * lengths[(turn + rank) % len(lengths)]

    def work(channel):
        for turn in range(len(lengths)):
            assert channel.all_gather(payload(turn, channel.rank)) == [payload(turn, rank) for rank in range(size)]

    everywhere(work, size, full_mesh)


@pytest.mark.parametrize(("size", "full_mesh"), [(3, True), (5, False)])
def test_nobody_leaves_all_gather_before_all_have_entered(everywhere, server, size, full_mesh):
    def work(channel):
        store = server.connect()
        for turn in range(30):
            store.add(f"entered/{turn}", 1)
            channel.all_gather(b"")
            assert store.add(f"entered/{turn}", 0) == size

    everywhere(work, size, full_mesh)


@pytest.mark.parametrize(("size", "full_mesh"), SHAPES)
def test_transfer_matches_in_order_for_any_dtype(everywhere, size, full_mesh):
    def tensors(sender, receiver):
        value = sender * 10 + receiver
        return [
            torch.full((500_000,), value, dtype=torch.float64),
            torch.empty(0),
            torch.full((3, 2), value, dtype=torch.bfloat16),
            torch.tensor(value),
            torch.tensor([True, sender > receiver]),
            torch.full((2,), value, dtype=torch.complex64),
        ]

    def work(channel):
        # Each rank starts with another peer, which would deadlock lazy connections made in the order given.
        peers = [(channel.rank + hops) % size for hops in range(1, size)]
        expected = [(peer, tensor) for peer in peers for tensor in tensors(peer, channel.rank)]
        receives = [(peer, torch.zeros_like(tensor)) for peer, tensor in expected]
        channel.transfer([(peer, tensor) for peer in peers for tensor in tensors(channel.rank, peer)], receives)
        channel.confirm(peers)
        assert all(torch.equal(got, wanted) for (_, got), (_, wanted) in zip(receives, expected, strict=True))

    everywhere(work, size, full_mesh)


def test_what_gloo_cannot_take_is_staged(everywhere):
    """A strided tensor goes the way of one on a GPU."""

    def work(channel):
        peers = [peer for peer in range(3) if peer != channel.rank]
        own, table = (torch.arange(6.0) + 10 * channel.rank)[::2], torch.zeros(3, 3)
        channel.transfer([(peer, own) for peer in peers], [(peer, table[:, peer]) for peer in peers])
        table[:, channel.rank] = own
        channel.all_reduce(table[:, 1])
        return table.T.tolist()

    assert everywhere(work, 3) == [[[0, 2, 4], [30, 36, 42], [20, 22, 24]]] * 3


@pytest.mark.parametrize(("size", "full_mesh"), [(1, True), (3, True), (5, False)])
def test_all_reduce_sums_in_place(everywhere, size, full_mesh):
    def work(channel):
        tensor = torch.full((100_000,), channel.rank + 1.0)
        channel.all_reduce(tensor)
        return tensor.unique().tolist()

    assert everywhere(work, size, full_mesh) == [[size * (size + 1) / 2]] * size


def test_a_bad_argument_is_refused_and_breaks_nothing(everywhere):
    def work(channel):
        for peer in (channel.rank, -1, 2):
            with pytest.raises(ValueError, match="has no peer"):
                channel.transfer(sends=[(peer, torch.ones(1))])
        with pytest.raises(ValueError, match="dense tensor with values"):
            channel.transfer(receives=[(1 - channel.rank, torch.ones(2, 2).to_sparse())])
        with pytest.raises(ValueError, match="dense tensor with values"):
            channel.all_reduce(torch.ones(1, device="meta"))
        return channel.all_gather(b"ok")

    assert everywhere(work, 2, fast=False) == [[b"ok", b"ok"]] * 2
