import itertools

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader, Dataset, DistributedSampler

from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.data.streams import END, Stream

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)


class Counted(Dataset):
    def __init__(self, size):
        self.size, self.loaded = size, []

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        self.loaded.append(index)
        return index, torch.rand(())


def loader_of(samples, size, rank, batch_size, *, epoch=0, drop_last=False, **sampling):
    dataset = Counted(samples)
    sampler = DistributedSampler(dataset, size, rank, **sampling)
    sampler.set_epoch(epoch)
    return DataLoader(dataset, batch_size, sampler=sampler, drop_last=drop_last)


def test_seeking_into_ten_million_samples_loads_none_that_is_skipped():
    loader, position = loader_of(10_000_000, 8, 0, 32), 39_000
    indices, _ = ShardedLoader(loader, 8, padded=True).batch(5, Pass(epoch=3, seed=0), position)
    oracle = loader_of(10_000_000, 8, 5, 32, epoch=3).sampler
    assert (
        loader.dataset.loaded == indices.tolist() == list(itertools.islice(oracle, position * 32, position * 32 + 32))
    )


@seeded
@given(
    shape=st.tuples(st.integers(20, 60), st.integers(1, 5), st.integers(1, 4)),
    options=st.fixed_dictionaries({"shuffle": st.booleans(), "drop_last": st.booleans(), "seed": st.integers(0, 9)}),
    reads=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 2), st.integers(0, 59)), min_size=1, max_size=8),
)
def test_any_order_of_reads_gives_the_ranks_own_batches(shape, options, reads):
    samples, size, batch_size = shape
    loader = loader_of(samples, size, 0, batch_size, **options)
    jumping = ShardedLoader(loader, size, padded=True)
    for shard, epoch, position in reads:
        shard, position, current = shard % size, position % len(loader), Pass(epoch, seed=epoch)
        own = loader_of(samples, size, shard, batch_size, epoch=epoch, **options)
        in_order = list(ShardedLoader(own, size, padded=True).batches(shard, current))
        loader.dataset.loaded.clear()
        indices, noise = jumping.batch(shard, current, position)
        assert indices.tolist() == loader.dataset.loaded == list(own.batch_sampler)[position]
        assert torch.equal(noise, in_order[position][1])


@seeded
@given(samples=st.integers(1, 40), size=st.integers(1, 9), batch_size=st.integers(1, 5))
def test_unpadded_shards_hold_each_sample_once(samples, size, batch_size):
    sharded = ShardedLoader(loader_of(samples, size, 0, batch_size), size, padded=False)
    batches = [batch for shard in range(size) for batch in sharded.plan(shard, Pass(0, 0))]
    assert sorted(itertools.chain(*batches)) == list(range(samples))


@seeded
@given(length=st.integers(1, 12), start=st.integers(0, 11), epoch=st.integers(0, 2))
def test_a_stream_that_is_entered_anywhere_goes_on_as_one_read_from_the_start(length, start, epoch):
    def read(positions):
        stream = Stream(DataLoader(Counted(length), batch_size=None, shuffle=True), seed=1)
        return [(stream.batch(epoch, position), stream.has_more) for position in positions]

    whole, start = read(range(length + 1)), start % length
    assert read(range(start, length + 1)) == whole[start:]
    assert [has_more for _, has_more in whole] == [True] * (length - 1) + [False] * 2 and whole[-1][0] is END
