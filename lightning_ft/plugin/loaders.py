"""Takes over the loaders that Lightning sets up, and sorts them into those that can be sharded and streams."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from lightning.fabric.utilities.data import _auto_add_worker_init_fn, sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft.data.plans import distributed_sampler_of, sampler_that_splits
from lightning_ft.data.probes import obstacle_in, probe
from lightning_ft.data.seeds import Seeds, derive
from lightning_ft.data.shards import ShardedLoader, WorkerStart
from lightning_ft.data.streams import Stream
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.sharding.sizes import shards_its_model

Source = ShardedLoader | Stream

_STOCK_ITERATION = ("torch.utils.data.", "torchdata.stateful_dataloader.")


@dataclass
class _StandIn:
    """What Lightning measures and starts to iterate in its `setup_data`, so that no worker starts in vain."""

    source: Source
    length: int | None

    def __len__(self) -> int:
        if self.length is None:
            raise NotImplementedError
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return iter(())


class Loaders:
    """Sorts each loader that Lightning sets up, and checks it against the other replicas'."""

    def __init__(self, collectives: Collectives, seeds: Seeds, callers_seed: int) -> None:
        self.stream_seed = self._inherited_seed = callers_seed
        self._trainer = collectives.trainer
        self._seeds = seeds
        self._collectives = collectives

    def stand_in(self, loader: Any) -> object:
        trainer, size = self._trainer, self._collectives.data_shards
        if is_map_style(loader):
            sampler = distributed_sampler_of(loader)
            if sampler is not None and sampler.num_replicas != size:
                if shards_its_model(trainer):
                    raise ConfigurationError(
                        f"A loader's DistributedSampler has num_replicas={sampler.num_replicas}, but all replicas "
                        f"together read {size} shards. Pass it **trainer.distributed_sampler_kwargs, or leave the "
                        "sampler to Lightning."
                    )
                raise ConfigurationError(
                    f"A loader's DistributedSampler has num_replicas={sampler.num_replicas}, but the run has {size} "
                    "replicas. Build it in a *_dataloader hook as DistributedSampler(dataset), or leave the sampler "
                    "to Lightning."
                )
            if sampler is not None:
                own, sizes = probe(loader, sampler, self._data_shard), self._collectives.sizes
                probes = self._collectives.gather("the probe of a sampler", lambda: own)
                if obstacle := obstacle_in({sizes.data_shard(slot): each for slot, each in probes.items()}, size):
                    return self._stream_stand_in(loader, obstacle)
            if sampler is not None or (trainer.predicting and self.deals_out(loader)):
                self._check_same_everywhere(len(loader), sized_len(loader.dataset))
                return _StandIn(ShardedLoader(loader, size, padded=trainer.training), len(loader))
        return self._stream_stand_in(loader, "a loader that is not a map-style DataLoader with a DistributedSampler")

    def deals_out(self, loader: Any) -> bool:
        """Whether `predict` gets the loader's own batches, rather than those of an injected DistributedSampler."""
        return is_map_style(loader) and self._trainer._accelerator_connector.use_distributed_sampler

    @property
    def _data_shard(self) -> int:
        return self._collectives.sizes.data_shard(self._collectives.member.slot)

    def _stream_stand_in(self, loader: Any, reason: str) -> _StandIn:
        trainer = self._trainer
        if isinstance(loader, Iterator) and not trainer.training:
            raise ConfigurationError(
                "An evaluation loader is an iterator, which can be read only once, so nobody could redo the part of a "
                "lost replica. Pass a list, or an object whose __iter__ starts from the beginning."
            )
        if isinstance(loader, DataLoader) and not isinstance(loader.worker_init_fn, WorkerStart):
            if trainer.training:
                _auto_add_worker_init_fn(loader, self._data_shard)
            loader.worker_init_fn = WorkerStart(loader.worker_init_fn)
        length = sized_len(loader)
        if trainer.training:
            # The epoch ends with the shortest stream.
            lengths = self._collectives.gather("a training stream's length", lambda: length).values()
            length = None if None in lengths else min(n for n in lengths if n is not None)
        elif length is not None and not trainer.predicting and sampler_that_splits(loader) is None:
            length = -(-length // self._collectives.data_shards)
        # Unless a hook has set a seed, it is the run's, which a snapshot restores even to a script that sets none.
        seed = self._seeds.seed if self.stream_seed == self._inherited_seed else self.stream_seed
        return _StandIn(Stream(loader, derive(seed, "stream"), reason), length)

    def _check_same_everywhere(self, batches: int, samples: int | None) -> None:
        stage = "training" if self._trainer.training else "evaluation"
        sizes = self._collectives.gather(f"the length of a {stage} loader", lambda: (batches, samples))
        if len(set(sizes.values())) > 1:
            raise ConfigurationError(
                f"A {stage} loader's (batches, samples) differ between the replicas: {sizes}. Any replica must be able "
                "to compute any shard, so give all the same dataset, and leave its splitting to the sampler."
            )


def is_map_style(loader: Any) -> bool:
    """Whether we know the batches that iterating would give."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    kind = type(loader)
    return all(method.__module__.startswith(_STOCK_ITERATION) for method in (kind.__iter__, kind._get_iterator))


def take_sources(combined: CombinedLoader | None) -> list[Source] | None:
    """Puts the user's own loaders back, for hooks to see. None if Lightning has set up no new ones."""
    if combined is None or not any(isinstance(loader, _StandIn) for loader in combined.flattened):
        return None
    sources = [stand_in.source for stand_in in combined.flattened]
    combined.flattened = [source.loader for source in sources]
    return sources
