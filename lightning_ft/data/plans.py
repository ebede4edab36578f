"""Which samples make up each batch of a shard."""

import copy
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, Sampler, SequentialSampler

from lightning_ft.data.orders import Computed, Listing, QuickSampler, Split
from lightning_ft.data.seeds import derive, seeded

_WRAPPERS_MODULES = ("lightning.fabric.utilities.distributed", "lightning_fabric.utilities.distributed")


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


class Plans:
    """For one pass, the indices of each batch that the loader would yield on each rank. No sample is loaded."""

    def __init__(self, loader: DataLoader[Any], size: int, epoch: int, seed: int, *, padded: bool) -> None:
        self._loader, self._size, self._epoch, self._seed, self._padded = loader, size, epoch, seed, padded
        self._plans: dict[int, Sequence[Any]] = {}

    def of(self, shard: int) -> Sequence[Any]:
        if shard not in self._plans:
            self._plans[shard] = self._plan(shard)
        return self._plans[shard]

    def _plan(self, shard: int) -> Sequence[Any]:
        loader = self._loader
        if distributed_sampler_of(loader) is None:
            # Whole batches are dealt out in turn, and the first one pads.
            whole = self._whole
            turns = range(shard, len(whole) + -len(whole) % self._size * self._padded, self._size)
            return Computed(len(turns), lambda position: whole[turns[position] if turns[position] < len(whole) else 0])
        return self._listed(shard) if self._split is None else _batches(loader, self._split, shard)

    @cached_property
    def _whole(self) -> Sequence[Any]:
        loader = self._loader
        sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
        if _batches_plainly(loader) and type(sampler) is SequentialSampler:
            return _batches(loader, Split(DistributedSampler(sampler, 1, 0, shuffle=False)), 0)  # type: ignore[arg-type]
        return self._listed(0)

    @cached_property
    def _split(self) -> Split | None:
        """One order for all shards, unless the user's code has a part in splitting or batching it."""
        if not splits_plainly(self._loader):
            return None
        with seeded(self._seed):
            copied = samplers_for(self._loader, 0, self._epoch, padded=self._padded)
            sampler: Any = copied if self._loader.batch_sampler is None else copied.sampler  # type: ignore[attr-defined]
            items = None if (wrapped := wrapped_in(sampler)) is None else list(wrapped)
        return Split(sampler, items) if Split.fits(sampler) else None

    def _listed(self, shard: int) -> Listing:
        with seeded(self._seed):
            return Listing(samplers_for(self._loader, shard, self._epoch, padded=self._padded))


def _batches(loader: DataLoader[Any], split: Split, shard: int) -> Computed:
    batching = loader.batch_sampler
    return split.batches(shard, getattr(batching, "batch_size", None), drop_last=getattr(batching, "drop_last", False))


def _batches_plainly(loader: DataLoader[Any]) -> bool:
    return type(loader.batch_sampler) in (BatchSampler, type(None))


def splits_plainly(loader: DataLoader[Any]) -> bool:
    sampler = distributed_sampler_of(loader)
    return _batches_plainly(loader) and (type(sampler) is DistributedSampler or wrapped_in(sampler) is not None)


def wrapped_in(sampler: Any) -> Any:
    """The sampler that Lightning's wrapper lists whole, to split that list. None if this is no such wrapper."""
    kind = type(sampler)
    is_wrapper = kind.__name__ == "DistributedSamplerWrapper" and kind.__module__ in _WRAPPERS_MODULES
    return sampler.dataset._sampler if is_wrapper else None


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
        if type(sampler) is DistributedSampler:
            sampler.__class__ = QuickSampler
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
