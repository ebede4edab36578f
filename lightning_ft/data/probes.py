"""Whether one replica can list another's batches. If not, the loader is a stream."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_ft.data.orders import Listing
from lightning_ft.data.plans import samplers_for, splits_plainly, wrapped_in
from lightning_ft.data.seeds import seeded
from lightning_ft.transport.digests import fingerprint

_STOCK_SAMPLERS = (SequentialSampler, RandomSampler, SubsetRandomSampler, WeightedRandomSampler)
"""Their attributes tell what they would list."""


class Probe(NamedTuple):
    """One replica's findings. The plans are fingerprints."""

    own_plan: str | None
    next_shards_plan: str | None
    flaw: str | None = None


def probe(loader: DataLoader[Any], sampler: DistributedSampler[Any], shard: int) -> Probe:
    """Only a sampler of the user's own is listed."""
    size, settings = sampler.num_replicas, (sampler.seed if sampler.shuffle else None, sampler.drop_last)
    is_plain = splits_plainly(loader)
    if is_plain and (wrapped_in(sampler) is None or type(wrapped_in(sampler)) in _STOCK_SAMPLERS):
        found = fingerprint((settings, _described(wrapped_in(sampler))))
        return Probe(found, found)

    def copied(shard: int, epoch: int) -> Iterable[Any]:
        """Where the split is plain, what is split says it all."""
        samplers: Any = samplers_for(loader, shard, epoch, padded=True)
        return wrapped_in(samplers if loader.batch_sampler is None else samplers.sampler) if is_plain else samplers

    def listed(samplers: Iterable[Any], seed: int) -> tuple[str | None, int]:
        with seeded(seed):
            plan = Listing(samplers)
        return (found := plan.fingerprint()) and fingerprint((found, is_plain and settings)), len(plan)

    samplers = copied(shard, 0)
    (own, length), (again, _) = listed(samplers, 0), listed(samplers, 0)
    if is_plain and again == own:
        return Probe(own, own)
    following, _ = listed(copied((shard + 1) % size, 0), 0)
    if not is_plain and own == following and length and 1 < size <= len(sampler.dataset):  # type: ignore[arg-type]
        return Probe(own, following, "a sampler that fixes its samples when it is built")
    if again != own and listed(copied(shard, 1), 1)[0] == own:
        return Probe(own, following, "a sampler whose order depends on how often it has been read")
    return Probe(own, following)


def _described(sampler: object) -> dict[str, object]:
    def described(name: str, value: Any) -> object:
        if name == "data_source":
            return len(value)
        if isinstance(value, torch.Generator):
            return value.initial_seed()
        return Listing(value).fingerprint() if isinstance(value, list | tuple) else value

    return {name: described(name, value) for name, value in getattr(sampler, "__dict__", {}).items()}


def obstacle_in(probes: Mapping[int, Probe], size: int) -> str | None:
    """Takes the replicas' findings by shard, and says why they cannot stand in for each other."""
    for shard, found in probes.items():
        if found.flaw:
            return found.flaw
        following = probes.get((shard + 1) % size)
        if following is not None and following.own_plan != found.next_shards_plan:
            return "a sampler that is seeded or built differently on each replica"
    return None
