"""Which samples make up each batch of a shard."""

import copy
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, Sampler

from lightning_ft.data.seeds import derive, seeded


def distributed_sampler_of(loader: DataLoader[Any]) -> DistributedSampler[Any] | None:
    sampler = loader.sampler if loader.batch_sampler is None else getattr(loader.batch_sampler, "sampler", None)
    return sampler if isinstance(sampler, DistributedSampler) else None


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
        if not padded and not sampler.drop_last:
            sampler.total_size = len(sampler.dataset)
            sampler.num_samples = len(range(shard, sampler.total_size, sampler.num_replicas))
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
