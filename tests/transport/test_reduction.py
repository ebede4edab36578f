"""The ordered sum, over real gloo groups whose ranks are threads."""

import copy
import functools

import pytest
import torch
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from lightning_ft.transport import reduction
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import ALIGNMENT, Buckets
from lightning_ft.transport.device_reduction import DeviceReducer
from lightning_ft.transport.reduction import PartialSums, Reducer
from tests.transport.processes import PATIENCE_S
from tests.transport.stand_in import StandIn
from tests.transport.threads import Ranks

CPU = torch.device("cpu")
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.complex64]


@pytest.fixture(scope="module")
def ranks_of():
    groups = functools.cache(Ranks)
    yield groups
    for size in range(1, 6):
        groups(size).close()


def tree_sum(leaves):
    """The definition, written another way: neighbours are added level by level, and absent shards are skipped."""
    while len(leaves) > 1:
        pairs = [[leaf for leaf in leaves[first : first + 2] if leaf is not None] for first in range(0, len(leaves), 2)]
        leaves = [functools.reduce(torch.add, pair) if pair else None for pair in pairs]
    return leaves[0]


def scaled(tensor, factor):
    return torch.view_as_complex(torch.view_as_real(tensor) * factor) if tensor.is_complex() else tensor * factor


def reduce(ranks, gradients, owners, order, factor, *, ordered=True):
    """Returns each rank's totals. `order` is that in which the shards were computed."""
    sums = [PartialSums(len(owners)) for _ in range(ranks.size)]
    for shard in order:
        if owners[shard] is not None:
            sums[owners[shard]].add(shard, [flat.clone() for flat in gradients[shard]])
    holdings = [sorted(own.subtrees) for own in sums]

    def work(channel):
        own = sums[channel.rank].subtrees
        before = {subtree: [flat.clone() for flat in flats] for subtree, flats in own.items()}
        reducer = Reducer([torch.full_like(flat, torch.nan) for flat in gradients[0]], len(owners), ordered=ordered)
        reducer.reduce(channel, own, holdings, dict.fromkeys(range(len(gradients[0])), factor))
        channel.all_gather(b"")
        torch.testing.assert_close(own, before, rtol=0, atol=0)  # they have to survive for another attempt
        return reducer.totals

    return ranks.run(work)


@seed(0)
@settings(max_examples=100, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_the_sum_has_the_same_bits_whoever_computed_which_shard(ranks_of, monkeypatch, data):
    size = data.draw(st.integers(1, 5), label="live members")
    owner = st.integers(0, size - 1)
    owner = owner | st.none() if data.draw(st.booleans(), label="elastic") else owner
    owners = data.draw(st.lists(owner, min_size=1, max_size=13).filter(lambda o: set(o) != {None}), label="owners")
    order = data.draw(st.permutations(range(len(owners))), label="order")
    layout = data.draw(st.lists(st.tuples(st.sampled_from(DTYPES), st.integers(0, 90)), min_size=1, max_size=4))
    monkeypatch.setattr(reduction, "_ROUND_BYTES", data.draw(st.sampled_from([301, 1 << 20]), label="bytes in a round"))
    monkeypatch.setattr(reduction, "_SWAP_WHOLE_BYTES", data.draw(st.sampled_from([0, 1 << 20])))
    monkeypatch.setattr(reduction, "_LEAST_SHARE_BYTES", 1)
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
    gradients = [[torch.randn(length, dtype=dtype, generator=generator) for dtype, length in layout] for _ in owners]
    factor = 1 / sum(owner is not None for owner in owners)

    expected = [
        scaled(tree_sum([None if o is None else g[index] for o, g in zip(owners, gradients, strict=True)]), factor)
        for index in range(len(layout))
    ]
    for totals in reduce(ranks_of(size), gradients, owners, order, factor):
        torch.testing.assert_close(totals, expected, rtol=0, atol=0)


@functools.cache
def backend_of(rank, size):
    return GradientBackend(CPU, StandIn, PATIENCE_S)


@seed(0)
@settings(max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_the_sum_on_devices_has_those_bits_too(ranks_of, data):
    size = data.draw(st.integers(1, 4), label="live members")
    others = data.draw(st.lists(st.integers(0, size - 1) | st.none(), max_size=9 if size > 1 else 0))
    owners = data.draw(st.permutations([*range(size), *others]), label="owners")
    lengths = data.draw(st.dictionaries(st.sampled_from(DTYPES), st.integers(0, 70), min_size=1, max_size=3))
    torch.manual_seed(0)
    gradients = [[torch.randn(n * ALIGNMENT, dtype=dtype) for dtype, n in lengths.items()] for _ in owners]
    gradients[0][0][:2] = torch.tensor([torch.inf, -0.0])[: len(gradients[0][0])]
    buckets = Buckets(dict(enumerate(gradients[0])), len(owners), CPU, pack_all=True)
    sums = [PartialSums(len(owners)) for _ in range(size)]
    for shard, owner in enumerate(owners):
        if owner is not None:
            sums[owner].add(shard, [flat.clone() for flat in gradients[shard]])
    holdings, factors = [sorted(own.subtrees) for own in sums], dict.fromkeys(range(len(lengths)), 0.3)

    def work(channel):
        reducer, own = DeviceReducer(buckets, CPU, len(owners), ordered=True), sums[channel.rank].subtrees
        before = copy.deepcopy(own)
        reducer.reserve(factors)
        backend_of(channel.rank, size).job(lambda group: reducer.reduce(group, own, holdings, factors))(channel)
        torch.testing.assert_close(own, before, rtol=0, atol=0)
        return [total[: len(flat)] for total, flat in zip(reducer.totals.values(), gradients[0], strict=True)]

    on_host = reduce(ranks_of(size), gradients, owners, range(len(owners)), 0.3)
    torch.testing.assert_close(ranks_of(size).run(work), on_host, rtol=0, atol=0)


@seed(0)
@settings(max_examples=25, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(st.data())
def test_the_parts_of_a_shard_are_added_one_after_the_other(ranks_of, data):
    size = data.draw(st.integers(2, 4), label="live members")
    holders = data.draw(st.lists(st.integers(0, size - 1), min_size=2, max_size=12), label="of the lost shard's parts")
    torch.manual_seed(0)
    shards, parts = list(torch.randn(size, 5 * ALIGNMENT)), list(torch.randn(len(holders), 5 * ALIGNMENT))
    sums = [{(rank + 1, rank + 2): [shards[rank]]} for rank in range(size)]
    for index, holder in enumerate(holders):
        sums[holder][0, 1, index] = [parts[index]]
    holdings, expected = [sorted(own) for own in sums], tree_sum([functools.reduce(torch.add, parts), *shards])
    buckets = Buckets({"weight": expected}, size + 1, CPU, pack_all=True)

    def work(channel):
        arguments = sums[channel.rank], holdings, {0: 1.0}
        on_host = Reducer([buckets.allocate(0)], size + 1, ordered=True)
        on_host.reduce(channel, *arguments)
        on_device = DeviceReducer(buckets, CPU, size + 1, ordered=True)
        on_device.reserve([0], pieces=size + len(parts))
        backend_of(channel.rank, size).job(lambda group: on_device.reduce(group, *arguments))(channel)
        channel.all_gather(b"")
        return [reducer.totals[0][: len(expected)] for reducer in (on_host, on_device)]

    torch.testing.assert_close(ranks_of(size).run(work), [[expected] * 2] * size, rtol=0, atol=0)


def test_another_order_would_show():
    leaves = list(torch.randn(4, 90, generator=torch.Generator().manual_seed(0)))
    assert not torch.equal(tree_sum(leaves), functools.reduce(torch.add, leaves))


def test_the_native_sum_is_close_and_the_same_on_all(ranks_of):
    gradients = [[torch.randn(50), torch.randn(7, dtype=torch.complex64)] for _ in range(4)]
    first, *others = reduce(ranks_of(3), gradients, [0, 1, 2, 0], range(4), 0.25, ordered=False)
    torch.testing.assert_close(first, [sum(flats) / 4 for flats in zip(*gradients, strict=True)])
    torch.testing.assert_close(others, [first] * 2, rtol=0, atol=0)
