"""One pass of validation, test or prediction, in which the live members compute every shard once."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.attributes.copy_on_write import CopyOnWrite, WatchForWrites
from lightning_ft.attributes.undo import Undo
from lightning_ft.data.plans import distributed_sampler_of, keeping_generators
from lightning_ft.data.seeds import Seeds
from lightning_ft.data.shards import Pass, ShardedLoader
from lightning_ft.engine.evaluation import Held, end_if_stopping, evaluate_shards, heed_a_stop
from lightning_ft.engine.exits import Abandoned
from lightning_ft.plugin.accessors import callbacks_of, is_stock, parameter_groups, user_callbacks, weights_of
from lightning_ft.plugin.collectives.live_members import Call, Collectives, ShardsLost
from lightning_ft.plugin.evaluation.streams import EvaluationStreams
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.sharding import fsdp
from lightning_ft.plugin.training.hooks import hooks_of

T = TypeVar("T")

_TOO_FEW_BATCHES = Call("an evaluation with fewer batches than replicas")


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
        self.streams = EvaluationStreams(collectives, sources, lambda index: self._pass(index).seed)
        self._idle_for: set[int] = set()
        """The loaders that have had no batch for this replica."""

    @property
    def is_padded(self) -> bool:
        """Whether all shards have as many batches. Siblings compute each of theirs together."""
        return self.in_lockstep or self._member.workers > 1

    def survey(self) -> None:
        """Finds out whether evaluating needs every replica, while all are there."""
        self.streams.sort()
        samplers = [distributed_sampler_of(each.loader) for each in self._sources if isinstance(each, ShardedLoader)]
        is_tiny = any(each is not None and len(each.dataset) < self._member.size for each in samplers)  # type: ignore[arg-type]
        if is_tiny and not self.is_padded and hooks_of(self._trainer, "on_validation_epoch_end"):
            self._collectives.on_call(_TOO_FEW_BATCHES)

    def batches(self, source: Source, index: int, shard: int) -> Iterator[Any]:
        if self.in_lockstep and shard != self._member.slot:
            return
        if isinstance(source, ShardedLoader):
            batches = source.batches(self._collectives.sizes.data_shard(shard), self._pass(index))
        else:
            batches = self.streams.batches(index, shard, padded=self.is_padded)
        with keeping_generators(source.loader):
            yield from batches

    def plan(self, source: ShardedLoader, index: int, shard: int) -> Sequence[Any]:
        with keeping_generators(source.loader):
            return source.plan(self._collectives.sizes.data_shard(shard), self._pass(index))

    def enter_batch(self, index: int, position: int, shard: int) -> None:
        if self._collectives.is_training:
            heed_a_stop(self._member)
        self._idle_for.discard(index)
        self._member.vitals.working_on(evaluating=True, batch=position, shard=shard)
        data_shard = self._collectives.sizes.data_shard(shard)
        self._seeds.reseed("evaluation", self._trainer.global_step, index, position, data_shard)

    def share(self, index: int, compute: Callable[[int], T]) -> list[T]:
        """The result of `compute` for each shard of loader `index`, whoever ran it."""
        held, guarded = self._held.setdefault(index, {}), self._collectives.guarded(self._allow_collective)
        self._idle_for |= set() if held else {index}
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
        fsdp.reshard(trainer)
        weights = weights_of(owners)
        while True:
            self.streams.sort()
            self._agree_on_lockstep()
            if member.in_phase:  # Training takes the whole validation back.
                self._run(loaders, end_hook, conclude, rewind)
                return
            if member.sees_broken_replica:
                member.leave_if_broken()
                continue
            undo = Undo(owners, besides=weights)
            member.begin_phase(needs_everyone=self._need is not None and len(member.live) == member.size)
            try:
                self._run(loaders, end_hook, conclude, rewind)
                return
            except BaseException as error:
                if not member.phase_is_lost or isinstance(error, Abandoned):
                    raise
            finally:
                member.end_phase()
            fsdp.reset(trainer)
            undo()
            trainer.lightning_module._current_fx_name, self._held = hook_before, {}
            rewind()

    def _agree_on_lockstep(self) -> None:
        collectives, member = self._collectives, self._member
        votes = member.gather("the start of an evaluation's steps", lambda: collectives.in_lockstep)
        if collectives.is_training:
            end_if_stopping(member)
        self.in_lockstep = collectives.in_lockstep = any(votes.values())
        for source in self._sources if self.is_padded else ():
            if isinstance(source, ShardedLoader):
                source.pad()
        if (need := self._need) and (missing := [slot for slot in range(member.size) if slot not in votes]):
            collectives.go_without(need, missing)

    @property
    def _need(self) -> str | None:
        """What cannot be done without a lost replica."""
        own = self.streams.call
        return "an evaluation whose steps make collectives" if self.in_lockstep else own.purpose if own else None

    def _allow_collective(self, call: Call) -> None:
        if self.in_lockstep:
            return
        self._collectives.in_lockstep = True
        self._collectives.on_call(call)
        is_even = self.is_padded or all(map(self._is_even, self._sources))
        if not (len(self._member.live) == self._member.size and is_even):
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
            undo = self._undo_for([])
            try:
                loaders()
                fsdp.reshard(self._trainer)
                self.streams.confirm()
                collectives.require_all_in(member.flags)
                undo, led = self._undo_for(self._changed_by(end_hook)), member.leads
                self._call_end_hook(end_hook)
                fsdp.reshard(self._trainer)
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

    def _call_end_hook(self, hook: str) -> None:
        self._seeds.reseed("evaluation end", self._trainer.global_step)
        try:
            with WatchForWrites():
                call._call_callback_hooks(self._trainer, hook)
                call._call_lightning_module_hook(self._trainer, hook)
        except Exception:
            if not self._idle_for or self.in_lockstep or self._member.phase_is_lost or self._member.size == 1:
                raise
            # It counts on having collected something, as each of ddp's ranks has, whose shards are padded.
            self._collectives.in_lockstep = True
            self._collectives.on_call(_TOO_FEW_BATCHES)
            self._member.lose_phase("the evaluation has to be padded")

    def _undo_for(self, owners: list[object]) -> Callable[[], None]:
        """With the weights, since a weight-averaging callback swaps them back in the end hook."""
        weights = weights_of(owners)
        attributes, copies = Undo(owners, besides=weights), CopyOnWrite(weights)

        def undo() -> None:
            attributes()
            if not copies.undo():
                self._collectives.on_shortfall("an evaluation's end hook ran again, and had changed weights before")

        return undo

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
        others = (
            each for each in callbacks_of(trainer) if not (isinstance(each, ProgressBar) and is_stock(type(each)))
        )
        callbacks = [each for each in others if is_overridden(hook, each, Callback)]
        if not callbacks and not is_overridden(hook, self._trainer.lightning_module, LightningModule):
            return []
        groups = parameter_groups(trainer)
        schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
        return [self._trainer.lightning_module, *user_callbacks(self._trainer), *callbacks, *groups, *schedulers]

    def _pass(self, index: int) -> Pass:
        trainer = self._trainer
        return Pass(trainer.current_epoch, self._seeds.derive("evaluation data", trainer.global_step, index))
