"""Random access to the batches of any shard of a map-style loader."""

import itertools
import signal
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from lightning_ft.attributes.walk import Cell
from lightning_ft.data.loading_watch import MARKERS, LoadingWatch, learn_markers, numbers_of, settings_of
from lightning_ft.data.plans import Plans, distributed_sampler_of
from lightning_ft.data.rank_reads import RankReads
from lightning_ft.data.seeds import derive, reseed
from lightning_ft.lifetime import die_with_parent

_Order = tuple[int, Any]
"""A seed, and the indices of one batch."""


class Pass(NamedTuple):
    """One pass over a loader."""

    epoch: int
    seed: int


class _FromWorker(NamedTuple):
    """A batch, and what only the process that has loaded it could see."""

    batch: Any
    has_read_rank: bool
    flaw: str | None
    markers: dict[str, bool]


class WorkersNumbers(NamedTuple):
    """The dataset's numbers as the workers have them: those of a pass's start, whatever hooks have set since."""

    started: Pass
    values: dict[str, Any]


class _Batches(Dataset[Any]):
    """Loads a whole batch under its own seed, so that augmentation does not depend on which worker does it."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.dataset = loader.dataset
        self._collate = loader.collate_fn
        self._batched = loader.batch_sampler is not None
        self._watch = LoadingWatch(self.dataset, self._collate)
        self._numbers: dict[str, Any] = {}

    def hand_on(self, numbers: dict[str, Any]) -> None:
        """To the workers that start next."""
        self._numbers = {c.name: numbers.get(c.name, c.value) for c in numbers_of(self.dataset, self._collate)}

    def take_numbers(self) -> None:
        """In a worker that has just started."""
        for cell in settings_of(self.dataset, self._collate):
            if cell.name in self._numbers:
                cell.holder[cell.key] = self._numbers[cell.name]

    def __getitem__(self, order: _Order) -> _FromWorker:
        RankReads.take()
        batch = self.load(order)
        return _FromWorker(batch, RankReads.take(), self._watch.flaw, dict(MARKERS))

    def load(self, order: _Order) -> Any:
        return self._watch.around(lambda: self._load(*order))

    def _load(self, seed: int, indices: Any) -> Any:
        reseed(seed)
        if not self._batched:
            return self._collate(self.dataset[indices])
        if load_many := getattr(self.dataset, "__getitems__", None):
            return self._collate(load_many(indices))
        return self._collate([self.dataset[index] for index in indices])


@dataclass(frozen=True)
class WorkerStart:
    """A loader's `worker_init_fn`, around the user's."""

    user_function: Callable[[int], None] | None

    def __call__(self, worker_id: int) -> None:
        # A worker that outlives its replica keeps that replica's sockets open.
        die_with_parent()
        # A scheduler sends these to every process of the job, and the replica still has its step to finish.
        for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(signum, signal.SIG_IGN)
        info = get_worker_info()
        if info is not None and isinstance(info.dataset, _Batches):
            info.dataset.take_numbers()
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self.user_function is not None:
            self.user_function(worker_id)


def _unchanged(batch: Any) -> Any:
    return batch


class _Orders:
    """A sampler that is pointed at a position before each iteration."""

    def __init__(self) -> None:
        self.plan: Sequence[Any] = ()
        self.seed = 0
        self.first = 0
        self.is_wanted: Callable[[int], bool] = lambda position: True

    def order(self, position: int) -> _Order:
        return derive(self.seed, position), self.plan[position % len(self.plan)]

    def __iter__(self) -> Iterator[_Order]:
        return map(self.order, itertools.chain([self.first], self.after(self.first)))

    def after(self, position: int) -> Iterator[int]:
        cycle_end = (position // len(self.plan) + 1) * len(self.plan)
        return filter(self.is_wanted, range(position + 1, cycle_end))


class _ShardReader:
    """Reads one shard. Expected reads are prefetched by the loader's workers; a jump starts them anew."""

    def __init__(self, loader: DataLoader[Any], shard: int) -> None:
        self._shard = shard
        self._batches = _Batches(loader)
        self._orders = _Orders()
        self._pass: Pass | None = None
        self._iterator: Iterator[Any] | None = None
        self._next_position = -1
        self.is_expected = self._orders.is_wanted
        self.flaw: str | None = None
        self._workers = None
        if loader.num_workers:
            self._workers = DataLoader(
                self._batches,
                batch_size=None,
                sampler=self._orders,
                collate_fn=_unchanged,
                num_workers=loader.num_workers,
                pin_memory=loader.pin_memory,
                timeout=loader.timeout,
                worker_init_fn=WorkerStart(loader.worker_init_fn),
                multiprocessing_context=loader.multiprocessing_context,
                generator=torch.Generator().manual_seed(shard),
                prefetch_factor=loader.prefetch_factor,
                persistent_workers=loader.persistent_workers,
            )

    def follow(self, current: Pass, plan: Sequence[Any]) -> None:
        if current != self._pass:
            self._orders.plan = plan
            self._orders.seed = derive(current.seed, "samples", self._shard)
            self._pass, self._next_position = current, -1

    def batch(self, position: int, workers_numbers: dict[str, Any]) -> Any:
        if self._workers is None:
            return self._batches.load(self._orders.order(position))
        if self._iterator is None or position != self._next_position:
            self._iterator = None  # Ends the old workers before new ones start.
            self._orders.first, self._orders.is_wanted = position, self.is_expected
            self._batches.hand_on(workers_numbers)
            with RankReads.ignored():  # Torch reads it, for DataPipes.
                self._iterator = iter(self._workers)
        batch, has_read_rank, flaw, markers = next(self._iterator)
        learn_markers(markers)
        self.flaw = self.flaw or flaw
        if has_read_rank:
            RankReads.note()
        self._next_position = next(self._orders.after(position), -1)
        if self._next_position < 0:
            self._iterator = None
        return batch


class ShardedLoader:
    """Opens the shards of a loader as they are asked for."""

    def __init__(self, loader: DataLoader[Any], size: int, *, padded: bool) -> None:
        self.loader = loader
        self.has_sampler = distributed_sampler_of(loader) is not None
        self._size = size
        self._padded = padded
        self._readers: dict[int, _ShardReader] = {}
        self._plans: dict[Pass, Plans] = {}
        """Of the latest pass alone. They outlast the readers, so a shard that is opened again is not listed again."""
        self._workers_numbers: WorkersNumbers | None = None

    @property
    def flaw(self) -> str | None:
        """Why other workers may give other batches."""
        return next((reader.flaw for reader in self._readers.values() if reader.flaw), None)

    def state_dict(self) -> dict[str, Any]:
        """Only the numbers in which the workers lag behind, since others may be this replica's own."""
        if self._workers_numbers is None:
            return {}
        started, values = self._workers_numbers
        now = self._numbers()
        return {"pass": tuple(started), "lagging": {name: v for name, v in values.items() if now.get(name, v) != v}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._readers, self._plans, self._workers_numbers = {}, {}, None
        if state:
            self._workers_numbers = WorkersNumbers(Pass(*state["pass"]), self._numbers() | state["lagging"])

    def settings(self, suffix: str) -> Iterator[Cell]:
        return settings_of(self.loader.dataset, self.loader.collate_fn, suffix)

    def pad(self) -> None:
        """From now on all shards have as many batches, as under DDP."""
        if not self._padded:
            self._padded, self._readers, self._plans = True, {}, {}

    def plan(self, shard: int, current: Pass) -> Sequence[Any]:
        if current not in self._plans:
            seed = derive(current.seed, "order")
            self._plans = {current: Plans(self.loader, self._size, current.epoch, seed, padded=self._padded)}
        return self._plans[current].of(shard)

    def batch(self, shard: int, current: Pass, position: int) -> Any:
        """A position past the shard's end wraps around, with fresh random numbers."""
        known, loader = self._workers_numbers, self.loader
        if loader.num_workers and (known is None or not (known.started == current or loader.persistent_workers)):
            known = self._workers_numbers = WorkersNumbers(current, self._numbers())
        reader = self._reader(shard)
        reader.follow(current, self.plan(shard, current))
        return reader.batch(position, known.values if known else {})

    def expect(self, shard: int, is_expected: Callable[[int], bool]) -> None:
        """The positions that workers load ahead, from their next start on. Any other may still be asked for."""
        self._reader(shard).is_expected = is_expected

    def batches(self, shard: int, current: Pass) -> Iterator[Any]:
        return (self.batch(shard, current, position) for position in range(len(self.plan(shard, current))))

    def keep_shards(self, shards: Collection[int]) -> None:
        self._readers = {shard: reader for shard, reader in self._readers.items() if shard in shards}

    def _numbers(self) -> dict[str, Any]:
        return {cell.name: cell.value for cell in numbers_of(self.loader.dataset, self.loader.collate_fn)}

    def _reader(self, shard: int) -> _ShardReader:
        if shard not in self._readers:
            self._readers[shard] = _ShardReader(self.loader, shard)
        return self._readers[shard]
