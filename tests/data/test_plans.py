"""A plan holds what torch's and Lightning's samplers would yield, and opening one does not list the dataset."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.distributed import DistributedSamplerWrapper
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_ft.data import orders
from lightning_ft.data.orders import Listing
from lightning_ft.data.plans import Plans, without_padding
from lightning_ft.data.probes import obstacle_in, probe
from lightning_ft.data.seeds import seeded
from lightning_ft.data.shards import Pass, ShardedLoader


class Backwards(BatchSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class ByNumpy(Sampler):
    listings = 0

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        ByNumpy.listings += 1
        return iter(np.random.permutation(self.length))


class Counts(ByNumpy):
    reads = 0

    def __iter__(self):
        yield from np.random.default_rng(self.reads).permutation(self.length).tolist()
        self.reads += 1


SAMPLERS = {
    "stock": lambda data, *ranks, **options: DistributedSampler(data, *ranks, **options),
    "weighted": lambda data, *ranks, **options: DistributedSamplerWrapper(
        WeightedRandomSampler(torch.arange(1, len(data) + 1), len(data)), *ranks, **options
    ),
    "numpy": lambda data, *ranks, **options: DistributedSamplerWrapper(ByNumpy(len(data)), *ranks, **options),
}
BATCHINGS = {
    "none": lambda sampler, *_: {"sampler": sampler, "batch_size": None},
    "stock": lambda *arguments: {"batch_sampler": BatchSampler(*arguments)},
    "backwards": lambda *arguments: {"batch_sampler": Backwards(*arguments)},
}


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    shape=st.tuples(st.integers(1, 40), st.integers(1, 6), st.integers(1, 4), st.integers(0, 2)),
    kinds=st.tuples(st.sampled_from(list(SAMPLERS)), st.sampled_from(list(BATCHINGS))),
    options=st.fixed_dictionaries({"shuffle": st.booleans(), "drop_last": st.booleans(), "seed": st.integers(0, 9)}),
    flags=st.tuples(st.booleans(), st.booleans()),
)
def test_a_plan_is_what_that_ranks_own_samplers_yield(shape, kinds, options, flags):
    (samples, size, batch_size, epoch), (padded, drops_batch) = shape, flags

    def loader_of(rank):
        sampler = SAMPLERS[kinds[0]](range(samples), size, rank, **options)
        return DataLoader(range(samples), **BATCHINGS[kinds[1]](sampler, batch_size, drops_batch)), sampler

    plans = Plans(loader_of(0)[0], size, epoch, seed=7, padded=padded)
    for rank in reversed(range(size)):
        loader, sampler = loader_of(rank)
        sampler.set_epoch(epoch)
        with seeded(7), without_padding(None if padded else sampler):
            assert repr(list(plans.of(rank))) == repr(list(loader._index_sampler))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("padded", "last"), [(False, []), (True, [0])])
def test_without_a_distributed_sampler_whole_batches_are_dealt_out(shuffle, padded, last):
    loader = DataLoader(range(9), batch_size=2, shuffle=shuffle)
    with seeded(7):
        whole = list(loader.batch_sampler)
    plans = Plans(loader, 3, 0, seed=7, padded=padded)
    assert [list(plans.of(shard)) for shard in range(3)] == [
        [whole[turn] for turn in turns] for turns in ([0, 3], [1, 4], [2, *last])
    ]


def test_a_listing_gives_back_whatever_it_was_given(monkeypatch):
    monkeypatch.setattr(orders, "_BATCHES_IN_A_CHUNK", 2)
    batches = [[1, 2], [], 3, 4, [np.int64(5)], [np.int64(6)], (7,), [8], [2**70], [9], [True], ["a"], [10]]
    assert repr(list(Listing(batches))) == repr(batches)
    assert Listing(batches).fingerprint() != Listing([[1], [2], *batches[2:]]).fingerprint()


@pytest.mark.parametrize("shuffle", [False, True])
def test_no_shard_of_a_large_dataset_takes_an_object_for_each_sample(shuffle):
    data = range(1_000_000)
    loader = DataLoader(data, 32, sampler=DistributedSampler(data, 4, 0, shuffle=shuffle))
    tracemalloc.start()
    try:
        probe(loader, loader.sampler, 0)
        sharded = ShardedLoader(loader, 4, padded=True)
        assert all(len(sharded.batch(shard, Pass(0, 0), 7000)) == 32 for shard in range(4))
        assert tracemalloc.get_traced_memory()[1] < len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("batching", "listings"), [("stock", 1), ("backwards", 3)])
def test_a_shard_that_is_opened_again_is_not_listed_again(batching, listings):
    loader = DataLoader(range(30), **BATCHINGS[batching](SAMPLERS["numpy"](range(30), 3, 0), 2, False))
    sharded, ByNumpy.listings = ShardedLoader(loader, 3, padded=True), 0
    for position in range(3):
        for shard in range(3):
            sharded.batch(shard, Pass(0, 0), position)
        sharded.keep_shards([0])
    assert ByNumpy.listings == listings


@pytest.mark.parametrize(
    ("inner", "obstacle"),
    [
        (lambda rank: WeightedRandomSampler([1, 2, 3], 20), None),
        (lambda rank: WeightedRandomSampler([1, 2, 3 + rank], 20), "built differently"),
        (lambda rank: SubsetRandomSampler(list(range(rank, 20 + rank))), "built differently"),
        (lambda rank: RandomSampler(range(20), generator=torch.Generator().manual_seed(1)), None),
        (lambda rank: RandomSampler(range(20), generator=torch.Generator().manual_seed(rank)), "built differently"),
        (lambda rank: ByNumpy(20), None),
        (lambda rank: list(range(rank, 20 + rank)), "built differently"),
        (lambda rank: Counts(20), "how often"),
    ],
)
def test_a_probe_tells_whether_replicas_can_list_each_others_batches(inner, obstacle):
    loaders = [DataLoader(range(30), 2, sampler=DistributedSamplerWrapper(inner(rank), 2, rank)) for rank in range(2)]
    found = obstacle_in({rank: probe(loader, loader.sampler, rank) for rank, loader in enumerate(loaders)}, 2)
    assert obstacle in found if obstacle else found is None
