"""One pass of validation, test or prediction, in which the live members compute every shard once."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.data.seeds import Seeds
from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.data.streams import END
from lightning_ft.engine.evaluation import Held, evaluate_shards
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of, user_callbacks
from lightning_ft.plugin.collectives.live_members import Collectives, ShardsLost
from lightning_ft.plugin.evaluation.undo import Undo
from lightning_ft.plugin.loaders import Source
from lightning_ft.transport.digests import fingerprint

T = TypeVar("T")


class EvaluationPass(Generic[T]):
    """What the evaluation loops have in common: reading shards, and an end hook that is repeated after a loss."""

    def __init__(self, collectives: Collectives, seeds: Seeds) -> None:
        self._trainer = collectives.trainer
        self._seeds = seeds
        self._collectives = collectives
        self._member = collectives.member
        self._held: dict[int, Held[T]] = {}
        """By loader and shard, the slot that has whatever the user's steps collected, and its result."""

    def check_streams(self, sources: list[Source]) -> None:
        """A stream is dealt out batch by batch, which is only right if it is the same on every replica."""
        for index, source in enumerate(sources):
            if isinstance(source, ShardedLoader):
                continue
            if isinstance(source.loader, Iterator):
                raise ConfigurationError(
                    f"Evaluation loader {index} is an iterator, which can be read only once, so nobody could redo the "
                    "part of a lost replica. Pass a list, or an object whose __iter__ starts from the beginning."
                )
            with _keeping_generators(source.loader):
                first = next(source.whole(self._pass(index).seed), END)
            own = None if first is END else fingerprint(first)
            prints = self._member.gather(f"the first batch of loader {index}", lambda own=own: own)  # type: ignore[misc]
            if len(set(prints.values())) > 1:
                raise ConfigurationError(
                    f"Evaluation loader {index} is a stream that differs between the replicas, so nobody could "
                    "redo the part of one that is lost. Let every replica yield the whole stream, whose batches "
                    "are then dealt out, or use a map-style dataset."
                )

    def batches(self, source: Source, index: int, shard: int) -> Iterator[Any]:
        with _keeping_generators(source.loader):
            if isinstance(source, ShardedLoader):
                yield from source.batches(shard, self._pass(index))
            else:
                yield from itertools.islice(source.whole(self._pass(index).seed), shard, None, self._member.size)

    def plan(self, source: ShardedLoader, index: int, shard: int) -> list[Any]:
        with _keeping_generators(source.loader):
            return source.plan(shard, self._pass(index))

    def enter_batch(self, index: int, position: int, shard: int) -> None:
        self._member.vitals.working_on(evaluating=True, batch=position, shard=shard)
        self._seeds.reseed("evaluation", self._trainer.global_step, index, position, shard)

    def share(self, index: int, compute: Callable[[int], T]) -> list[T]:
        """The result of `compute` for each shard of loader `index`, whoever ran it."""
        held, guarded = self._held.setdefault(index, {}), self._collectives.guarded(_refuse_collective)
        results = evaluate_shards(self._member, f"the end of evaluation loader {index}", guarded(compute), held)
        self._collectives.required.update(slot for slot, _ in held.values())
        return results

    def own_shards(self, index: int) -> list[int]:
        return sorted(shard for shard, (slot, _) in self._held[index].items() if slot == self._member.slot)

    def run(
        self, loaders: Callable[[], None], end_hook: str, conclude: Callable[[], None], rewind: Callable[[], None]
    ) -> None:
        """The end hook may gather what each replica collected. If one is lost, so is that, and the hook is repeated."""
        collectives, member = self._collectives, self._member
        hook_before = self._trainer.lightning_module._current_fx_name
        while True:
            undo = Undo([])
            try:
                loaders()
                collectives.require_all_in(member.flags)
                undo, led = Undo(self._changed_by(end_hook)), member.leads
                self._seeds.reseed("evaluation end", self._trainer.global_step)
                call._call_callback_hooks(self._trainer, end_hook)
                call._call_lightning_module_hook(self._trainer, end_hook)
                conclude()
                # What only the leader does in the hook, such as logging a score or writing a report, is not to be lost.
                if any(member.gather(f"the end of {end_hook}", lambda led=led: led).values()):  # type: ignore[misc]
                    return
            except ShardsLost:
                pass
            finally:
                collectives.required = Counter()
            undo()
            self._trainer.lightning_module._current_fx_name = hook_before
            rewind()

    @contextmanager
    def concluded(self) -> Iterator[None]:
        """For the hooks that come too late to be repeated."""
        self._collectives.expected = {slot for held in self._held.values() for slot, _ in held.values()}
        try:
            yield
        finally:
            self._collectives.expected = set()

    def _changed_by(self, hook: str) -> list[object]:
        trainer = self._trainer
        callbacks = [callback for callback in callbacks_of(self._trainer) if is_overridden(hook, callback, Callback)]
        if not callbacks and not is_overridden(hook, self._trainer.lightning_module, LightningModule):
            return []
        groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return [self._trainer.lightning_module, *user_callbacks(self._trainer), *callbacks, *groups, *schedulers]

    def _pass(self, index: int) -> Pass:
        trainer = self._trainer
        return Pass(trainer.current_epoch, self._seeds.derive("evaluation data", trainer.global_step, index))


@contextmanager
def _keeping_generators(loader: Any) -> Iterator[None]:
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


def _refuse_collective(purpose: str) -> None:
    raise ConfigurationError(
        f"{purpose} cannot work: replicas evaluate different numbers of batches, since shards are not padded and "
        "survivors take over those of the lost. Collect the values, and gather them in the epoch's end hook."
    )
