"""Which samples make up each batch of a shard."""

import copy
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ft.data.seeds import seeded


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


def plan_batches(loader: DataLoader[Any], shard: int, epoch: int, seed: int, *, padded: bool) -> list[Any]:
    """The indices of each batch that the loader would yield on rank `shard`. No sample is loaded."""
    original = distributed_sampler_of(loader)
    if original is None:
        with seeded(seed):
            return list(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    sampler = copy.copy(original)
    sampler.rank = shard
    sampler.set_epoch(epoch)
    if not padded and not sampler.drop_last:
        sampler.total_size = len(sampler.dataset)  # type: ignore[arg-type]
        sampler.num_samples = len(range(shard, sampler.total_size, sampler.num_replicas))

    batches: Any = sampler
    if loader.batch_sampler is not None:
        batches = copy.copy(loader.batch_sampler)
        batches.sampler = sampler
    # Lightning wraps a weighted or custom sampler, and lists it anew on every rank. All shards need the same list.
    wrapped = getattr(sampler.dataset, "_sampler", None)
    generators = [g for owner in (batches, wrapped) if isinstance(g := getattr(owner, "generator", 0), torch.Generator)]
    states = [generator.get_state() for generator in generators]
    for generator in generators:
        generator.manual_seed((generator.initial_seed() + epoch) % 2**64)
    try:
        with seeded(seed):
            return list(batches)
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
