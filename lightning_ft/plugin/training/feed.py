"""Training batches by shard and position, from one loader or a combination of several."""

import os
from collections.abc import Collection, Iterator
from typing import Any

from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.utilities import CombinedLoader
from torch.utils._pytree import tree_unflatten

from lightning_ft.attributes.records import Record, record_of
from lightning_ft.attributes.walk import Cell
from lightning_ft.data.seeds import SHUFFLE_SEED, Seeds
from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.data.streams import END, Bookmark, Stream
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.errors import ConfigurationError
from lightning_ft.membership.replicas import twins_among
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.state.dataset_digests import digests_of
from lightning_ft.transport.digests import fingerprint

_SPLIT_BY = (
    "trainer.global_rank and trainer.world_size",
    "trainer.distributed_sampler_kwargs, which counts all replicas",
)


class TrainingFeed:
    """Takes the place of Lightning's data fetcher, and also loads other replicas' batches."""

    def __init__(
        self, collectives: Collectives, seeds: Seeds, log: ReplicaLog, combined: CombinedLoader, sources: list[Source]
    ) -> None:
        self._trainer = trainer = collectives.trainer
        self._collectives = collectives
        self._member = collectives.member
        self._data_shard = collectives.sizes.data_shard
        self._seeds = seeds
        self._log = log
        self._combined = combined
        self._sources = sources
        self._lengths = [sized_len(source.loader) for source in sources]
        self._streams = [source for source in sources if isinstance(source, Stream)]
        self._compared = self._is_marked = self.is_seeded_by_rank = False
        self._length = trainer.num_training_batches
        self.done = False
        self.first_batch: tuple[int, dict[str, Record], str | None] | None = None
        """For loaders that are reloaded: a shard, the settings before its first batch, and its fingerprint."""
        self._is_reloaded = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]
        self.contents = {} if self._is_reloaded else self._digest_contents()
        """Digests of what the datasets held before anything was read."""
        for index, stream in enumerate(self._streams):
            _record_collectives_of(stream, index, collectives)
        if self._streams and len(sources) > 1 and combined._mode != "min_size":
            raise ConfigurationError(
                f"Several training loaders in mode {combined._mode!r} must all be map-style DataLoaders with a "
                "DistributedSampler. To include a stream, use CombinedLoader(..., mode='min_size')."
            )

    @property
    def length(self) -> float:
        # StochasticWeightAveraging raises the trainer's count above the loader's.
        return min(self._length, self._trainer.num_training_batches)

    @property
    def obstacle(self) -> str | None:
        """Why one replica cannot load another's batch."""
        return self._streams[0].reason if self._streams else None

    @property
    def has_streams(self) -> bool:
        return bool(self._streams)

    @property
    def dataset_lengths(self) -> list[int | None]:
        return [sized_len(s.loader.dataset) if isinstance(s, ShardedLoader) else None for s in self._sources]

    def lasting_contents(self) -> dict[str, str]:
        """Without what training changes, such as a cache."""
        return dict(self.contents.items() & self._digest_contents().items())

    def _digest_contents(self) -> dict[str, str]:
        return digests_of([getattr(source.loader, "dataset", source.loader) for source in self._sources])

    @property
    def batch_size(self) -> int | None:
        return getattr(getattr(self._sources[0].loader, "batch_sampler", None), "batch_size", None)

    @property
    def bookmarks(self) -> list[Bookmark | None]:
        return [stream.bookmark for stream in self._streams]

    def restore_bookmarks(self, bookmarks: list[Bookmark | None]) -> None:
        for stream, bookmark in zip(self._streams, bookmarks, strict=False):
            stream.bookmark = bookmark

    @property
    def flaw(self) -> str | None:
        """Why a replacement may not get the batches that its predecessor would have."""
        return next((source.flaw for source in self._sources if source.flaw), None)

    @property
    def sharded(self) -> list[ShardedLoader]:
        return [source for source in self._sources if isinstance(source, ShardedLoader)]

    def settings(self) -> Iterator[Cell]:
        for index, source in enumerate(self._sources):
            if isinstance(source, ShardedLoader):
                yield from source.settings(f" {index}" if index else "")

    def seed_streams_by_rank(self) -> None:
        for stream in () if self.is_seeded_by_rank else self._streams:
            stream.seed_by(self._data_shard(self._member.slot))
        self.is_seeded_by_rank = True

    def mark(self, *, keeps: bool) -> None:
        """A step begins. With `keeps`, streams keep its batches for a `rewind`."""
        self._is_marked = keeps
        for stream in self._streams if keeps else ():
            stream.mark()

    def unmark(self) -> None:
        for stream in self._streams if self._is_marked else ():
            stream.unmark()
        self._is_marked = False

    def rewind(self) -> None:
        for stream in self._streams if self._is_marked else ():
            stream.rewind()

    def keep_shards(self, shards: Collection[int]) -> None:
        for source in self.sharded:
            source.keep_shards(set(map(self._data_shard, shards)))

    def expect(self, shard: int, positions: Collection[int], period: int) -> None:
        """Of each `period` batches of that shard, those in the places of `positions` will be asked for."""
        offsets = {position % period for position in positions}
        for source in self.sharded:
            source.expect(self._data_shard(shard), lambda position: position % period in offsets)

    def batch(self, shard: int, position: int) -> Any:
        epoch = self._trainer.current_epoch
        self._member.vitals.working_on(evaluating=False, batch=position, shard=shard)
        is_noted = self._is_reloaded and self.first_batch is None and not (position or self._streams)
        settings = {cell.name: record_of(cell.value) for cell in self.settings()} if is_noted else {}
        with self._member.vitals.timing(False):
            parts = [self._part(index, self._data_shard(shard), epoch, position) for index in range(len(self._sources))]
        if any(part is END for part in parts):
            return END
        batch = tree_unflatten(parts, self._combined._spec)
        if batch is None:
            raise ConfigurationError(
                f"Batch {position} of shard {shard} is None. Lightning would skip the step on this replica alone; "
                "have the loader yield a batch."
            )
        if is_noted:
            self.first_batch = shard, settings, fingerprint(batch)
        self._seeds.reseed("transfer", epoch, position, self._data_shard(shard))
        return batch

    def __next__(self) -> tuple[Any, int, int]:
        """This replica's own batch, as Lightning's data fetcher would give it."""
        trainer = self._trainer
        progress = trainer.fit_loop.epoch_loop.batch_progress
        position = progress.current.ready
        self.done = position + 1 >= self.length
        batch = self.batch(self._member.slot, position) if position < self.length else END
        if self._streams:
            batch = self._agree_on_end(batch, position)
        if batch is END:
            progress.is_last_batch = True
            raise StopIteration
        return batch, position, 0

    def _part(self, index: int, shard: int, epoch: int, position: int) -> Any:
        source = self._sources[index]
        if isinstance(source, Stream):
            if distance := source.distance_to(epoch, position):
                is_stateful = hasattr(source.loader, "state_dict")
                way_round = "" if is_stateful else "; torchdata's StatefulDataLoader can save most of that"
                what = f"reads and discards {distance} batches of its stream"
                self._log.say(f"replica {shard} {what} before training goes on{way_round}")
            batch = source.batch(epoch, position, last=position + 1 >= self.length)
            self._collectives.enter_stage(None)
            return batch
        current = Pass(epoch, self._seeds.derive("training data", epoch, index))
        if self._combined._mode == "max_size" and position >= len(source.plan(shard, current)):
            return None
        if len(self._sources) == 1 and position >= len(source.plan(shard, current)):
            raise ConfigurationError(
                f"Shard {shard} has {len(source.plan(shard, current))} batches in epoch {epoch}, but its loader's "
                f"len() says {self._lengths[index]}. The batch sampler must give every rank as many as it says."
            )
        return source.batch(shard, current, position)

    def _agree_on_end(self, batch: Any, position: int) -> Any:
        """The epoch ends with the shortest stream, and all have to know that before its last batch."""
        compare = not self._compared and batch is not END
        # Nothing is read ahead of the epoch's last batch, so there a stream's length has to tell.
        has_more = all(s.has_more or (self.done and (sized_len(s.loader) or 0) > position + 1) for s in self._streams)
        own = (batch is not END, has_more, fingerprint(batch) if compare else None)
        votes = self._member.gather(f"batch {position} of its stream", lambda: own)
        self._compared = True
        if self._read_the_same({slot: vote[2] for slot, vote in votes.items()}):
            if not self.is_seeded_by_rank and SHUFFLE_SEED not in os.environ:
                # Without `seed_everything`, each of ddp's ranks has some random numbers of its own.
                self.seed_streams_by_rank()
                self._compared = False
                return self._agree_on_end(self.batch(self._member.slot, position), position)
            raise ConfigurationError(
                "Every replica's training loader began with the same batch, so all would train on the same data. "
                f"Split the data by {_SPLIT_BY[self._member.workers > 1]}. A stream that draws its samples at "
                "random needs the rank in its seed."
            )
        everyone_has_a_batch = all(vote[0] for vote in votes.values())
        empty = [slot for slot, vote in votes.items() if not vote[0]]
        if 0 < len(empty) < len(votes) and self._trainer.global_step == 0:
            raise ConfigurationError(
                f"The training streams of replicas {empty} are empty, and an epoch ends with the shortest stream, so "
                "nothing would be trained. Give every replica at least one batch, or use fewer devices."
            )
        longer = [slot for slot, vote in votes.items() if vote[1 if everyone_has_a_batch else 0]]
        self.done |= len(longer) < len(votes)
        if 0 < len(longer) < len(votes) and self._member.leads:
            self._log.event("dropped", reason="a shorter stream ended the epoch", shards=longer, batches=None)
            self._log.announce(f"the epoch ends with the shortest stream; replicas {longer} had batches left")
        return batch if everyone_has_a_batch else END

    def _read_the_same(self, prints: dict[int, str | None]) -> bool:
        """Whether all shards do, or all twins, as they would if the data were split by a replica's own mesh."""
        one_of_each_shard = list({self._data_shard(slot): slot for slot in prints}.values())
        groups = one_of_each_shard, twins_among(prints, min(prints), self._member.workers)
        found = ({prints[slot] for slot in group} for group in groups if len(group) > 1)
        return any(len(each) == 1 and None not in each for each in found)


def _record_collectives_of(stream: Stream, index: int, collectives: Collectives) -> None:
    """Its `__iter__` may make some, such as to agree on a seed, and a replacement has to make them again."""
    stream.observe(
        on_start=lambda epoch: collectives.enter_stage(f"stream {index} of epoch {epoch}", once=True),
        seeking=lambda: collectives.replaying(together=collectives.has_just_resumed),
    )
