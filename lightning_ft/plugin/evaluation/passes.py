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
from torch import nn

from lightning_ft.attributes.undo import Undo
from lightning_ft.data.plans import distributed_sampler_of
from lightning_ft.data.seeds import Seeds
from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.data.streams import END
from lightning_ft.engine.evaluation import Held, evaluate_shards
from lightning_ft.engine.exits import Abandoned
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of, parameter_groups, user_callbacks
from lightning_ft.plugin.collectives.live_members import Call, Collectives, ShardsLost
from lightning_ft.plugin.loaders import Source
from lightning_ft.transport.digests import fingerprint

T = TypeVar("T")


class EvaluationPass(Generic[T]):
    """What the evaluation loops have in common: reading shards, and an end hook that is repeated after a loss."""

    def __init__(self, collectives: Collectives, seeds: Seeds, sources: list[Source]) -> None:
        self._trainer = collectives.trainer
        self._seeds = seeds
        self._collectives = collectives
        self._member = collectives.member
        self._held: dict[int, Held[T]] = {}
        """By loader and shard, the slot that has whatever the user's steps collected, and its result."""
        self._sources = sources
        self.in_lockstep = False
        """Whether every replica evaluates its own shard alone, in as many batches, since the steps make collectives."""

    def check_streams(self) -> None:
        """A stream is dealt out batch by batch, which is only right if it is the same on every replica."""
        for index, source in enumerate(self._sources):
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
        if self.in_lockstep and shard != self._member.slot:
            return
        with _keeping_generators(source.loader):
            if isinstance(source, ShardedLoader):
                yield from source.batches(shard, self._pass(index))
                return
            whole = source.whole(self._pass(index).seed)
            while turn := list(itertools.islice(whole, self._member.size)):
                yield from [turn[shard % len(turn)]] if self.in_lockstep else turn[shard : shard + 1]

    def plan(self, source: ShardedLoader, index: int, shard: int) -> list[Any]:
        with _keeping_generators(source.loader):
            return source.plan(shard, self._pass(index))

    def enter_batch(self, index: int, position: int, shard: int) -> None:
        self._member.vitals.working_on(evaluating=True, batch=position, shard=shard)
        self._seeds.reseed("evaluation", self._trainer.global_step, index, position, shard)

    def share(self, index: int, compute: Callable[[int], T]) -> list[T]:
        """The result of `compute` for each shard of loader `index`, whoever ran it."""
        held, guarded = self._held.setdefault(index, {}), self._collectives.guarded(self._allow_collective)
        results = evaluate_shards(self._member, f"the end of evaluation loader {index}", guarded(compute), held)
        self._collectives.required.update(slot for slot, _ in held.values())
        return results

    def own_shards(self, index: int) -> list[int]:
        return sorted(shard for shard, (slot, _) in self._held[index].items() if slot == self._member.slot)

    def run(
        self, loaders: Callable[[], None], end_hook: str, conclude: Callable[[], None], rewind: Callable[[], None]
    ) -> None:
        """All of it is done again if its steps make collectives, and a replica is lost or the shards are uneven."""
        member, trainer = self._member, self._trainer
        hook_before = trainer.lightning_module._current_fx_name
        owners = [trainer.lightning_module, *user_callbacks(trainer)]
        layers = (value for owner in owners for value in (owner, *vars(owner).values()) if isinstance(value, nn.Module))
        weights = [parameter for layer in layers for parameter in layer.parameters()]
        while True:
            self._agree_on_lockstep()
            if member.in_phase:  # Training takes the whole validation back.
                self._run(loaders, end_hook, conclude, rewind)
                return
            undo = Undo(owners, besides=weights)
            member.begin_phase(needs_everyone=self.in_lockstep and len(member.live) == member.size)
            try:
                self._run(loaders, end_hook, conclude, rewind)
                return
            except BaseException as error:
                if not member.phase_is_lost or isinstance(error, Abandoned):
                    raise
            finally:
                member.end_phase()
            undo()
            trainer.lightning_module._current_fx_name, self._held = hook_before, {}
            rewind()

    def _agree_on_lockstep(self) -> None:
        collectives, member = self._collectives, self._member
        votes = member.gather("the start of an evaluation's steps", lambda: collectives.in_lockstep)
        self.in_lockstep = collectives.in_lockstep = any(votes.values())
        if not self.in_lockstep:
            return
        for source in self._sources:
            if isinstance(source, ShardedLoader):
                source.pad()
        if missing := [slot for slot in range(member.size) if slot not in votes]:
            collectives.go_without("an evaluation whose steps make collectives", missing)

    def _allow_collective(self, call: Call) -> None:
        if self.in_lockstep:
            return
        self._collectives.in_lockstep = True
        self._collectives.on_call(call)
        if not (len(self._member.live) == self._member.size and all(map(self._is_even, self._sources))):
            self._member.lose_phase("the evaluation has to be padded")
        self._member.need_everyone()

    def _is_even(self, source: Source) -> bool:
        """Whether padding would add nothing."""
        sampler = distributed_sampler_of(source.loader) if isinstance(source, ShardedLoader) else None
        return sampler is not None and len(sampler.dataset) % self._member.size == 0  # type: ignore[arg-type]

    def _run(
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
                # With the weights, since a weight-averaging callback swaps them back in this very hook.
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
            except BaseException:
                if member.phase_is_lost:
                    undo()
                raise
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
        groups = parameter_groups(trainer)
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
