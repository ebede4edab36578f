"""Finds out whether one replica can list another's batches. If it cannot, the loader has to be read as a stream."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from lightning_ft.data.fingerprints import fingerprint
from lightning_ft.data.plans import plan_batches, samplers_for
from lightning_ft.data.seeds import seeded


@dataclass(frozen=True)
class Probe:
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
