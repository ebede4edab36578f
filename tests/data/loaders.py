"""Loaders of the kinds that people train on, each over 48 numbered samples, as rank 1 of 2 sees them."""

import ctypes
import itertools
import multiprocessing
import random

import datasets
import litdata
import numpy as np
import torch
import webdataset as wds
from datasets.distributed import split_dataset_by_node
from litdata.streaming import Cache
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

SAMPLES, SHARDS, BATCH = 48, 8, 4


def write(folder):
    (folder / "litdata").mkdir()
    cache = Cache(str(folder / "litdata"), chunk_size=SAMPLES // SHARDS)
    for index in range(SAMPLES):
        cache[index] = index
    cache.done()
    cache.merge()
    for shard in range(SHARDS):
        with wds.TarWriter(str(folder / f"{shard}.tar")) as writer:
            for index in range(shard, SAMPLES, SHARDS):
                writer.write({"__key__": str(index), "cls": index})


def own_part(samples):
    worker = get_worker_info()
    return list(samples)[worker.id :: worker.num_workers] if worker else list(samples)


def shuffled(seed):
    return own_part(random.Random(seed).sample(range(24), 24))


class CountsAtTheStart(IterableDataset):
    epoch = 0  # Not an attribute of the instance until it is read.

    def __iter__(self):
        self.epoch += 1
        return iter(shuffled(self.epoch))


class CountsAtTheEnd(IterableDataset):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        yield from shuffled(self.epoch)
        self.epoch += 1


class OwnGenerators(IterableDataset):
    def __init__(self):
        self.python, self.numpy, self.torch = random.Random(1), np.random.default_rng(2), torch.Generator()
        self.legacy, self.order = np.random.RandomState(3), list(range(24))

    def __iter__(self):
        self.python.shuffle(self.order)
        for sample in own_part(self.order):
            yield sample + self.numpy.random() + self.legacy.rand() + torch.rand((), generator=self.torch).item()


class MakesItsGeneratorLate(IterableDataset):
    def __init__(self):
        self.generator = None

    def __iter__(self):
        self.generator = self.generator or np.random.default_rng(0)
        return iter(own_part(self.generator.permutation(24).tolist()))


class KeepsAnIterator(IterableDataset):
    def __init__(self):
        self.endless = (number * number for number in itertools.count())

    def __iter__(self):
        return iter(own_part(itertools.islice(self.endless, 24)))


class SeededByAHook(IterableDataset):
    def __init__(self):
        self.generator, self.epoch = random.Random(), multiprocessing.Value(ctypes.c_int, 0)

    def set_epoch(self, epoch):
        self.generator.seed(epoch)
        self.epoch.value = epoch

    def __iter__(self):
        return (sample + self.generator.random() for sample in shuffled(self.epoch.value))


class Resumable(IterableDataset):
    """Its state works, but for the global generators of workers. A cut epoch goes on in the next."""

    def __init__(self, is_noisy=False):
        self.epoch, self.position, self.is_noisy = 0, 0, is_noisy

    def __iter__(self):
        order = shuffled(self.epoch)
        while self.position < len(order):
            self.position += 1
            yield order[self.position - 1] + self.is_noisy * random.random()
        self.epoch, self.position = self.epoch + 1, 0

    def state_dict(self):
        return {"epoch": self.epoch, "position": np.int64(self.position)}

    def load_state_dict(self, state):
        self.epoch, self.position = state["epoch"], int(state["position"])


def lit(folder):
    return litdata.StreamingDataset(str(folder / "litdata"), shuffle=True)


def web(folder, *, detshuffle=True):
    urls = [str(folder / f"{shard}.tar") for shard in range(SHARDS)]
    dataset = wds.WebDataset(urls, shardshuffle=4, detshuffle=detshuffle, seed=3, nodesplitter=wds.split_by_node)
    mixed = dataset.compose(wds.detshuffle(8, 4)) if detshuffle else dataset.shuffle(8, rng=random.Random(4))
    return mixed.map(label)


def resampled(folder):
    shards = wds.ResampledShards([str(folder / f"{shard}.tar") for shard in range(SHARDS)], deterministic=True)
    return wds.DataPipeline(shards, wds.tarfile_to_samples(), wds.shuffle(8, seed=5), wds.map(label)).with_epoch(12)


def label(sample):
    return int(sample["cls"])


def hugging_face(*, shuffles=True):
    dataset = datasets.Dataset.from_dict({"x": list(range(SAMPLES))}).to_iterable_dataset(num_shards=SHARDS)
    dataset = dataset.shuffle(seed=1, buffer_size=6, max_buffer_input_shards=1) if shuffles else dataset
    return split_dataset_by_node(dataset, rank=1, world_size=2)


def sampled(**options):
    sampler = RandomSampler(range(24), generator=torch.Generator().manual_seed(1))
    return DataLoader(range(24), sampler=sampler, **options)


KINDS = {
    "litdata": lambda folder, **options: litdata.StreamingDataLoader(lit(folder), **options),
    "litdata in a DataLoader": lambda folder, **options: DataLoader(lit(folder), **options),
    "webdataset": lambda folder, **options: DataLoader(web(folder), **options),
    "webdataset with a generator": lambda folder, **options: DataLoader(web(folder, detshuffle=False), **options),
    "WebLoader": lambda folder, **options: wds.WebLoader(web(folder), **options).compose(wds.detshuffle(3, 2)),
    "resampled shards": lambda folder, **options: wds.WebLoader(resampled(folder), **options).with_epoch(5),
    "Hugging Face, set_epoch": lambda _, **options: DataLoader(hugging_face(), **options),
    "Hugging Face, stateful, set_epoch": lambda _, **options: StatefulDataLoader(hugging_face(), **options),
    "Hugging Face, stateful, in order": lambda _, **options: StatefulDataLoader(
        hugging_face(shuffles=False), **options
    ),
    "stateful": lambda _, **options: StatefulDataLoader(Resumable(), **options),
    "stateful, noisy": lambda _, **options: StatefulDataLoader(Resumable(is_noisy=True), **options),
    "stateful, map-style": lambda _, **options: StatefulDataLoader(range(24), shuffle=True, **options),
    "stateful, over a counter": lambda _, **options: StatefulDataLoader(CountsAtTheStart(), **options),
    "a counter at the start": lambda _, **options: DataLoader(CountsAtTheStart(), **options),
    "a counter at the end": lambda _, **options: DataLoader(CountsAtTheEnd(), **options),
    "generators": lambda _, **options: DataLoader(OwnGenerators(), **options),
    "a late generator": lambda _, **options: DataLoader(MakesItsGeneratorLate(), **options),
    "an iterator": lambda _, **options: DataLoader(KeepsAnIterator(), **options),
    "a generator, set_epoch": lambda _, **options: DataLoader(SeededByAHook(), **options),
    "a sampler's generator": lambda _, **options: sampled(**options),
}
