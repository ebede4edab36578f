"""Which samples make up each batch of a shard, and whether one replica can list another's. If not, it is a stream."""

import copy
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler

from lightning_ft.data.seeds import derive, seeded
from lightning_ft.transport.digests import fingerprint


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


def sampler_that_splits(loader: Any) -> DistributedSampler[Any] | None:
    """A subclass that has a length of its own may make no use of its sampler."""
    sampler = distributed_sampler_of(loader) if isinstance(loader, DataLoader) else None
    is_used = sampler is not None and (
        type(loader).__len__ is DataLoader.__len__ or len(loader) == DataLoader.__len__(loader)
    )
    return sampler if is_used else None


@contextmanager
def without_padding(sampler: DistributedSampler[Any] | None) -> Iterator[None]:
    before = {} if sampler is None else {name: getattr(sampler, name) for name in ("total_size", "num_samples")}
    if sampler is not None:
        _stop_padding(sampler)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(sampler, name, value)


def _stop_padding(sampler: Any) -> None:
    if not sampler.drop_last:
        sampler.total_size = len(sampler.dataset)
        sampler.num_samples = len(range(sampler.rank, sampler.total_size, sampler.num_replicas))


@contextmanager
def keeping_generators(loader: Any) -> Iterator[None]:
    """A loader that shuffles with a generator of its own has to give one order, however often a member reads it."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None))
    generators = [g for owner in owners if isinstance(g := getattr(owner, "generator", None), torch.Generator)]
    states = [generator.get_state() for generator in generators]
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def plan_batches(loader: DataLoader[Any], shard: int, epoch: int, seed: int, *, padded: bool) -> list[Any]:
    """The indices of each batch that the loader would yield on rank `shard`. No sample is loaded."""
    with seeded(seed):
        return list(samplers_for(loader, shard, epoch, padded=padded))


def samplers_for(loader: DataLoader[Any], shard: int, epoch: int, *, padded: bool) -> Iterable[Any]:
    """A copy of the loader's samplers, so that a plan does not depend on how many were made before it."""
    copier, original = _Copier(loader.dataset, epoch), distributed_sampler_of(loader)
    if original is not None:
        sampler = copier.owner(original)
        # Lightning puts a weighted or custom sampler inside a dataset of its own.
        if original.dataset is not loader.dataset and hasattr(original.dataset, "_sampler"):
            sampler.dataset = copier.owner(original.dataset)
            sampler.dataset._sampler = copier.owner(original.dataset._sampler)
        sampler.rank = shard
        sampler.set_epoch(epoch)
        if not padded:
            _stop_padding(sampler)
    return copier.owner(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)


class _Copier:
    """Copies what a sampler may change as it is listed. `deepcopy` would follow its references to data and model."""

    def __init__(self, dataset: object, epoch: int) -> None:
        self._copies: dict[int, Any] = {id(dataset): dataset}
        self._epoch = epoch

    def owner(self, owner: Any) -> Any:
        if id(owner) not in self._copies:
            duplicate = self._copies[id(owner)] = copy.copy(owner)
            for name, value in getattr(owner, "__dict__", {}).items():
                vars(duplicate)[name] = self._value(value)
        return self._copies[id(owner)]

    def _value(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, Sampler):
            return self.owner(value)
        if isinstance(value, torch.Tensor):
            return value.detach().clone()
        if type(value) is np.ndarray:
            return value.copy()
        if type(value) is list:
            return value.copy() if value and isinstance(value[0], int | float) else list(map(self._value, value))
        if isinstance(value, dict):
            duplicate = copy.copy(value)
            duplicate.update({key: self._value(item) for key, item in value.items()})
            return duplicate
        return self._for_this_epoch(value)

    def _for_this_epoch(self, value: Any) -> Any:
        """A sampler's own generator never advances, so each epoch gets one that is seeded from it."""
        if isinstance(value, torch.Generator):
            return torch.Generator().manual_seed((value.initial_seed() + self._epoch) % 2**64)
        if type(value) is random.Random:
            return random.Random(derive(copy.copy(value).getrandbits(64), self._epoch))
        if isinstance(value, np.random.Generator | np.random.RandomState):
            bits = np.random.PCG64(derive(self._epoch, copy.deepcopy(value).bytes(8).hex()))
            return type(value)(bits)
        return value


class Probe(NamedTuple):
    """One replica's findings. The plans are fingerprints."""

    own_plan: str | None
    next_shards_plan: str | None
    flaw: str | None = None


def probe(loader: DataLoader[Any], sampler: DistributedSampler[Any], shard: int) -> Probe:
    size = sampler.num_replicas
    if type(sampler) is DistributedSampler and type(loader.batch_sampler) in (BatchSampler, type(None)):
        settings = fingerprint((sampler.seed if sampler.shuffle else None, sampler.drop_last))
        return Probe(settings, settings)

    samplers = samplers_for(loader, shard, 0, padded=True)
    with seeded(0):
        plan = list(samplers)
    own = fingerprint(plan)
    with seeded(0):
        again = fingerprint(list(samplers))
    following = fingerprint(plan_batches(loader, (shard + 1) % size, 0, 0, padded=True))
    if own == following and plan and 1 < size <= len(sampler.dataset):  # type: ignore[arg-type]
        return Probe(own, following, "a sampler that fixes its samples when it is built")
    if again != own and fingerprint(plan_batches(loader, shard, 1, 1, padded=True)) == own:
        return Probe(own, following, "a sampler whose order depends on how often it has been read")
    return Probe(own, following)


def obstacle_in(probes: Mapping[int, Probe], size: int) -> str | None:
    """Takes the replicas' findings by shard, and says why they cannot stand in for each other."""
    for shard, found in probes.items():
        if found.flaw:
            return found.flaw
        following = probes.get((shard + 1) % size)
        if following is not None and following.own_plan != found.next_shards_plan:
            return "a sampler that is seeded or built differently on each replica"
    return None
