"""Operations on a channel: with absent ranks, on lazy connections, and against peers that make other calls."""

import functools

import pytest
import torch

from lightning_ft.errors import CollectiveMismatch
from lightning_ft.transport import folds
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.exchanges import AllGather, AllToAll, Barrier, Broadcast, Gather, Scatter
from lightning_ft.transport.folds import AllReduce, Reduce, ReduceScatter
from lightning_ft.transport.operations import describe_header
from lightning_ft.transport.point_to_point import Message, SendReceive
from lightning_ft.transport.scratch import Scratch
from tests.transport.threads import Ranks

WORLD = range(5)
each_count = pytest.mark.parametrize("count", [3, 3000, 600_001], ids=["inline", "whole", "shares"])


def noise(seed, count):
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


def perform(ranks, members, make):
    """By global rank, the results of the operation that `make(rank)` gives, or its mismatch."""

    def work(channel):
        try:
            operation = make(members[channel.rank])
            return operation and operation.perform(channel, members)
        except CollectiveMismatch as error:
            return str(error)

    return dict(zip(members, ranks.run(work), strict=True))


def same(tensors, expected):
    return len(tensors) == len(expected) and all(map(torch.equal, tensors, expected))


@pytest.fixture(autouse=True)
def _several_rounds(monkeypatch):
    monkeypatch.setattr(folds, "_ROUND_BYTES", 1 << 20)


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


@each_count
@pytest.mark.parametrize(("members", "full_mesh"), [((0, 1, 2, 3, 4), True), ((3, 0, 4, 1, 2), False)])
def test_a_sum_is_in_the_order_of_the_ranks_on_any_view(members, full_mesh, count):
    expected = functools.reduce(torch.add, [noise(rank, count) for rank in WORLD])
    with Ranks(5, full_mesh=full_mesh) as ranks:
        results = perform(ranks, members, lambda rank: AllReduce(rank, WORLD, noise(rank, count), "SUM"))
    assert all(same(result, [expected]) for result in results.values())


@each_count
def test_the_first_present_rank_stands_in_for_the_absent(three, count):
    members, own = (1, 2, 4), [noise(rank, count) for rank in WORLD]
    parts = [own[1], own[1], own[2], own[1], own[4]]
    total = functools.reduce(torch.add, parts)
    for make, expected in (
        (lambda rank: AllReduce(rank, WORLD, own[rank], "AVG"), lambda rank: [total / 5]),
        (lambda rank: Reduce(rank, WORLD, own[rank], "SUM", 2), lambda rank: [total] if rank == 2 else []),
        (lambda rank: Reduce(rank, WORLD, own[rank], "SUM", 0), lambda rank: []),
        (lambda rank: ReduceScatter(rank, WORLD, [own[rank]] * 5, "SUM"), lambda rank: [total]),
        (lambda rank: AllGather(rank, WORLD, own[rank], [count] * 5), lambda rank: parts),
        (lambda rank: AllToAll(rank, WORLD, [own[rank]] * 5, [count] * 5), lambda rank: parts),
        (lambda rank: Gather(rank, WORLD, own[rank], 4), lambda rank: parts if rank == 4 else []),
        (lambda rank: Gather(rank, WORLD, own[rank], 3), lambda rank: []),
        (lambda rank: Broadcast(rank, WORLD, own[rank], 3), lambda rank: [own[1]]),
        (lambda rank: Scatter(rank, WORLD, own[rank], 0, []), lambda rank: [own[1]]),
        (lambda rank: Scatter(rank, WORLD, own[rank], 2, own), lambda rank: [own[rank]]),
        (
            lambda rank: SendReceive(rank, [Message(0, 0, total)], [Message(3, 0, own[rank])]),
            lambda rank: [own[rank]],
        ),
    ):
        for rank, results in perform(three, members, make).items():
            assert same(results, expected(rank)), make(rank).name
            assert not {result.data_ptr() for result in results} & {tensor.data_ptr() for tensor in own}
    assert same(own, [noise(rank, count) for rank in WORLD])


def test_a_stand_in_of_another_size_is_cut_or_filled_up():
    results = AllGather(1, range(3), torch.ones(2), [1, 2, 3]).alone()
    assert [result.tolist() for result in results] == [[1], [1, 1], [1, 1, 0]]


@each_count
def test_a_subgroup_involves_and_connects_only_its_own_ranks(count):
    def make(rank):
        return AllReduce(rank, (0, 3), noise(rank, count), "SUM") if rank in (0, 3) else None

    with Ranks(5, full_mesh=False) as ranks:
        results = perform(ranks, WORLD, make)
        assert ranks.run(lambda channel: channel.awaited.copy()) == [{3}, set(), set(), {0}, set()]
    assert same(results[0], [noise(0, count) + noise(3, count)]) and same(results[3], results[0])


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (AllReduce(2, range(3), torch.ones(900_000), "SUM"), "all_reduce (SUM) of float32[900000]"),
        (AllReduce(2, range(3), torch.ones(3000, dtype=torch.int32), "SUM"), "all_reduce (SUM) of int32[3000]"),
        (AllReduce(2, range(3), torch.ones(3000), "MAX"), "all_reduce (MAX) of float32[3000]"),
        (Broadcast(2, range(3), torch.ones(3000), 2), "broadcast of float32[3000] from rank 2"),
        (Barrier(2, range(3)), "barrier"),
    ],
)
def test_every_rank_is_told_of_a_mismatch(three, odd, words):
    said = perform(three, range(3), lambda rank: AllReduce(rank, range(3), noise(0, 3000), "SUM") if rank < 2 else odd)
    usual, other = (f"torch.distributed's {w} among ranks 0-2" for w in ("all_reduce (SUM) of float32[3000]", words))
    assert said[1].startswith(f"Rank 1 is at {usual}, but rank 2 is at {other}.")
    assert said[2].startswith(f"Rank 2 is at {other}, but rank 0 is at {usual}.")


def test_splits_that_do_not_fit_are_a_mismatch_for_bystanders_too(three):
    def make(rank):
        return AllToAll(rank, range(3), [torch.ones(3000)] * 3, [3000, 7 if rank == 2 else 3000, 3000])

    (said,) = set(perform(three, range(3), make).values())
    assert "sends float32[3000], but rank 2 is at the same, and expects float32[7]" in said


@pytest.mark.parametrize(("tag", "count"), [(0, 7), (1, 3000)])
def test_a_message_that_is_not_expected_is_a_mismatch(three, tag, count):
    calls = [
        SendReceive(0, [Message(1, 0, torch.ones(3000))], []),
        SendReceive(1, [], [Message(0, tag, torch.ones(count))]),
        None,
    ]
    said = perform(three, range(3), calls.__getitem__)
    assert all(f"recv of float32[{count}] with tag {tag}" in said[rank] for rank in (0, 1))


@pytest.mark.parametrize("full_mesh", [True, False])
def test_a_round_and_a_collective_recognise_each_other(full_mesh):
    def work(channel):
        if channel.rank:
            return [describe_header(message) for message in channel.all_gather(b"a round")]
        with pytest.raises(CollectiveMismatch, match="but rank 1 is at one of the strategy's own exchanges"):
            AllReduce(0, WORLD, torch.ones(3000), "SUM").perform(channel, WORLD)

    with Ranks(5, full_mesh=full_mesh) as ranks:
        assert ranks.run(work)[1:] == [["all_reduce", None, None, None, None]] * 4


def test_an_operation_is_performed_again_after_its_group_broke():
    count = 3_000_000
    operations = [AllReduce(rank, range(2), noise(rank, count), "SUM") for rank in range(2)]

    def break_after_a_transfer(channel):
        deliver = channel.deliver

        def last_transfer(sends, expected):
            deliver(sends, expected)
            channel.fail("a peer was lost")

        channel.deliver = last_transfer
        return operations[channel.rank].perform(channel, range(2))

    with Ranks(2) as ranks, pytest.raises(GroupBroken):
        ranks.run(break_after_a_transfer)
    with Ranks(2) as ranks:
        assert same(perform(ranks, range(2), operations.__getitem__)[0], [noise(0, count) + noise(1, count)])


def test_scratch_memory_is_used_again_only_when_nobody_holds_it():
    scratch = Scratch()
    kept = scratch.take(100_000, torch.float32)[:1]
    address = kept.data_ptr()
    other = scratch.take(100_000, torch.float32)
    assert other.data_ptr() != address
    del kept
    assert scratch.take(50_000, torch.int64).data_ptr() == address
