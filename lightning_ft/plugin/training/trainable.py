"""A LightningModule within a step: its own batches, those of lost replicas, and what they change besides gradients."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from lightning.pytorch.trainer import call
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_ft.attributes.walk import Cell
from lightning_ft.data.seeds import Seeds
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.phases import Phases
from lightning_ft.engine.policy import Policy, Trait, Window
from lightning_ft.engine.step import Step
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.collectives.live_members import Call, Collectives
from lightning_ft.plugin.metrics.logged_values import SharedResults, Tally, joined
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.sharding import fsdp, gradients
from lightning_ft.plugin.sharding.sizes import shards_its_model
from lightning_ft.plugin.state.own_state import OwnState
from lightning_ft.plugin.state.progress import back_at_batch
from lightning_ft.plugin.training.buffers import StepBuffers
from lightning_ft.plugin.training.carry_over import CarryOver, blind_spot_in, running_statistics
from lightning_ft.plugin.training.feed import TrainingFeed
from lightning_ft.plugin.training.hooks import AfterBackwardHooks, BatchStartHooks
from lightning_ft.plugin.training.optimizers import versions_in
from lightning_ft.plugin.training.packed_buffers import Packed, pack, unpack
from lightning_ft.plugin.training.rewind import Rewinder
from lightning_ft.plugin.training.watch import StepWatch
from lightning_ft.transport.backend import GradientBackend


class _Effects(NamedTuple):
    tally: Tally
    buffers: Packed | None
    hooks_edit_batches: bool


class _PartEffects(NamedTuple):
    """Of some of a shard's batches."""

    tallies: list[Tally]
    hooks_edit_batches: bool
    changed_buffers: list[str]
    unread_buffers: list[str]
    doubt: str | None


class LightningTrainable:
    """The engine's `Trainable`. Lightning's loops call its first half, and the engine's `Step` the second."""

    feed: TrainingFeed
    _buffers: StepBuffers

    def __init__(
        self, collectives: Collectives, seeds: Seeds, log: ReplicaLog, policy: Policy, backend: GradientBackend
    ) -> None:
        self._trainer = trainer = collectives.trainer
        self.is_sharded = shards_its_model(trainer)
        self.batch_hooks = BatchStartHooks(trainer)
        self.own_state = OwnState(trainer, self._data_settings, lambda: self.batch_hooks.edited_anywhere)
        self.phases = Phases(Rewinder(trainer, self.own_state, policy, self), collectives.member, policy)
        self.watch = StepWatch(trainer, self.own_state, self.phases, policy)
        self.step = Step(self, collectives.member, policy, self.phases, backend, log)
        self.results = SharedResults(True, collectives)
        self.is_past_update = False
        """Whether a step's gradients are committed, and its last hooks have not ended."""
        self.first_position = 0
        """Of the first batch of the step under way."""
        self._is_updating = self.has_updated = self._has_committed = self._has_run_backward = False
        self._versions_at_commit: list[int] = []
        self._expects_own_batch = self._is_in_optimizer_step = False
        self._parts = gradients.Parts()
        self._unreduced: set[Tensor] = set()
        self._member = collectives.member
        self._collectives = collectives
        self._seeds = seeds
        self._log = log
        self._tally: Tally = {}
        self._values_apart: list[Tally] | None = None
        self._reduces_in_backward = True
        self._stale_gradients = self._standing_in = False
        self._reseeds = 0
        self._batch_under_way = -1, -1
        self._after_backward = AfterBackwardHooks(trainer, lambda: bool(self.step.window) and self._reduces_in_backward)
        self._after_closure = trainer.precision_plugin._after_closure
        Patch.BEFORE_UPDATE.replace(self._before_update, on=trainer.precision_plugin)

    @property
    def is_updating(self) -> bool:
        """An `optimizer_step` of the program's may go round Lightning's optimizer, and then only its tensors tell."""
        has_written = bool(self._versions_at_commit) and self._versions_at_commit != versions_in(self._trainer)
        return self._is_updating or (has_written and not self.has_updated)

    @property
    def _is_short(self) -> bool:
        return len(self._member.live) < self._member.size

    def before_step(self) -> None:
        self.first_position = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
        self._is_updating = self.has_updated = self._has_committed = self._has_run_backward = False
        self._versions_at_commit, self._is_in_optimizer_step = [], False

    def before_batch(self) -> None:
        self._expects_own_batch = True
        self.watch.before_loading(accumulates=bool(self.step.window))

    @contextmanager
    def own_batch(self, position: int) -> Iterator[None]:
        stands_in = not self.phases.is_whole or self.step.verifier.is_due
        accumulates = bool(self.step.window)
        self.watch.before_computing(accumulates=accumulates, hooks_edit=self.batch_hooks.edited, stands_in=stands_in)
        if self.step.window:
            self._buffers.resume(position)
        else:
            self._tally, self._buffers = {}, StepBuffers(self._trainer.lightning_module)
            self._stale_gradients, self._reseeds = not self.is_manual, 0
        self.step.add_batch(position)
        if self._reduces_in_backward:
            self.step.expect_reduction()
        with self._computing(self._member.slot, position):
            yield
        self.watch.after_computing(is_last=self._reduces_in_backward, updates=self.is_manual, is_short=self._is_short)
        self._seeds.reseed("after the batch", self.epoch, position)
        if not self._reduces_in_backward:
            self._buffers.pause()

    @contextmanager
    def with_agreed_buffers(self) -> Iterator[None]:
        """For validation between two accumulated batches, when each replica's buffers hold its own shard's changes."""
        if not self.step.window:
            yield
            return
        self._buffers.resume(self.step.window[-1] + 1)
        own = self._buffers.changes()
        self._buffers.undo_batches()
        yield
        self._buffers.rewind(own)
        self._buffers.pause()

    def after_transfer(self, batch: object) -> None:
        """Lightning has moved a batch to the device. If it is this replica's next, the start hooks come now."""
        if self._expects_own_batch:
            self._expects_own_batch = False
            self.watch.after_loading()
            if flaw := self.feed.flaw:
                self.step.policy.note(Trait.INEXACT, flaw)
            position = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready
            self._seeds.reseed("before the batch", self.epoch, position)
            self.batch_hooks.watch(batch, by_value=self.phases.is_watched or self._is_short)

    @contextmanager
    def without_reduction(self) -> Iterator[None]:
        before, self._reduces_in_backward = self._reduces_in_backward, False
        try:
            yield
        finally:
            self._reduces_in_backward = before

    def before_backward(self) -> None:
        self._begin_gradients()
        if self.step.window and (self._reduces_in_backward or not self.is_manual):
            self.step.before_backward(*self._batch_under_way)

    def _begin_gradients(self) -> None:
        self._has_run_backward = True
        # However the user zeroes gradients, each shard starts without any, as an adopted one does.
        if self._stale_gradients:
            self._stale_gradients = False
            for parameter in self._trainer.lightning_module.parameters():
                parameter.grad = None

    def after_backward(self) -> None:
        """Under manual optimisation the user clips and steps next, so each backward pass ends with a reduction."""
        if not (self.step.window and self.is_manual):
            return
        if self._reduces_in_backward:
            self._settle_gradients()
            self.step.reduce()
            self._unreduced.difference_update(self.parameters().values() if self._unreduced else ())
            self._reseed_within_batch("all")
            self._after_backward.release()
        else:
            self.step.skip_reduction()
            self._unreduced.update(self.parameters().values())

    def before_optimizer_step(self) -> None:
        """Lightning's optimizer has been called, which runs the closure, clips, and then comes to `_before_update`."""
        self._is_in_optimizer_step = True

    def after_update(self) -> None:
        self._is_updating, self.has_updated, self._is_in_optimizer_step = False, True, False

    def after_optimizer_step(self) -> None:
        """The module's has returned, whether or not it has made an update."""
        if self._has_committed:
            self.after_update()

    def after_manual_update(self) -> None:
        """What follows, such as the next optimizer's forward pass, draws this shard's own random numbers again."""
        self._reseed_within_batch(self._collectives.sizes.data_shard(self._member.slot))

    def end_step(self) -> None:
        position = self.step.window[-1]
        self._begin_gradients()  # In case there was no backward pass.
        self.step.commit()
        self._collectives.has_just_resumed = False
        self.is_past_update = self._has_committed = True
        self.has_updated |= self.is_manual
        # Anything random from here on, such as gradient noise, has to be the same everywhere.
        self._seeds.reseed("after the step", self.epoch, position)
        self._after_backward.release()
        if not self._is_in_optimizer_step:  # The program has called the closure itself, and may update at any time.
            self.step.begin_update()
        if is_overridden("optimizer_step", self._trainer.lightning_module):
            self._versions_at_commit = versions_in(self._trainer)

    def after_batch(self) -> None:
        """Its end hooks have run."""
        self._is_updating = False
        self.step.finish()
        self.is_past_update = False

    def untoggle(self) -> None:
        """Of a manual batch that is cut short when the run ends, a snapshot must keep neither flags nor gradients."""
        module = self._trainer.lightning_module
        if self.is_manual and self.step.window:
            for parameter, requires_grad in module._param_requires_grad_state.items():
                parameter.requires_grad_(requires_grad)  # type: ignore[attr-defined]
            if self._has_run_backward or self.has_updated:
                module.zero_grad()

    def forget_batches(self) -> None:
        """Of a step whose update has not begun, when the run ends."""
        if self.step.window:
            self._buffers.resume(self.step.window[-1] + 1)
        if self.step.window or self._has_committed:
            self._buffers.undo_batches()

    def forget_step(self) -> None:
        """It is lost, wherever it was."""
        fsdp.reset(self._trainer)
        if self.step.window:
            self._buffers.rewind({})
        self._after_backward.forget()
        self._collectives.enter_stage(None)
        self._collectives.has_just_resumed = False
        self._unreduced, self._values_apart = set(), None
        self._expects_own_batch = self._standing_in = self.is_past_update = False

    def end_epoch(self) -> None:
        if self.step.window:
            # The epoch was cut short between accumulated batches, which therefore leave no trace.
            self._buffers.resume(self.step.window[-1] + 1)
            self._buffers.undo_batches()
        self._expects_own_batch = False
        self.step.end_epoch()

    # Trainable

    @property
    def global_step(self) -> int:
        return self._trainer.global_step

    @property
    def epoch(self) -> int:
        return self._trainer.current_epoch

    @property
    def is_manual(self) -> bool:
        return not self._trainer.lightning_module.automatic_optimization

    @property
    def keeps_gradients(self) -> bool:
        return any(parameter.grad is not None for parameter in self._unreduced)

    def steps_left(self, position: int) -> int:
        trainer = self._trainer
        steps = -(-(int(self.feed.length) - position) // trainer.accumulate_grad_batches)
        return steps if trainer.max_steps == -1 else min(steps, trainer.max_steps - trainer.global_step)

    def parameters(self) -> dict[str, Tensor]:
        # One that was frozen since its backward pass is still updated. Under manual optimisation, it is toggled.
        named = self._trainer.lightning_module.named_parameters()
        trained = {name: p for name, p in named if p.requires_grad or (p.grad is not None and not self.is_manual)}
        return self._parts.of(trained) if self.is_sharded else dict(trained)

    def take_over(self, shard: int, positions: Sequence[int]) -> None:
        self.feed.expect(shard, positions, period=1)
        with self.watch.standing_in(for_good=True):
            self._compute_afresh(shard, positions)

    def reason_to_keep_whole(self, shard: int) -> str | None:
        module = self._trainer.lightning_module
        if self.watch.computed:
            return f"computing a batch changes {min(self.watch.computed)}"
        if by_hooks := self._buffers.changed_by_hooks:
            return f"a hook changes {by_hooks[0]} between accumulated batches"
        if self._trainer.fit_loop._skip_backward:
            return "the epoch has no backward passes"
        if shard == 0 and running_statistics(module):
            return "BatchNorm's statistics follow shard 0 from batch to batch"
        return blind_spot_in(module)

    def take_over_part(self, shard: int, positions: Sequence[int], share: Sequence[int]) -> Callable[[], _PartEffects]:
        module, found = self._trainer.lightning_module, CarryOver()
        self.feed.expect(shard, share, period=self._trainer.accumulate_grad_batches)
        is_first = positions[0] == self.step.window[0]
        self._stale_gradients, self._values_apart = is_first, []
        with self.watch.standing_in(for_good=True):
            try:
                self._compute_for(shard, positions, self.step.window[-1], None if is_first else found.watching(module))
            except Exception:
                # It may have missed the earlier batches' gradients. If not, it fails again when the shard is whole.
                if found.doubt is None:
                    raise
        tallies, self._values_apart = [self.results.read(tally) for tally in self._values_apart], None
        buffers, edited = self._buffers.end_shard(sends=True), self.batch_hooks.edited
        return lambda: _PartEffects(
            [tally() for tally in tallies], edited, sorted(buffers() or ()), sorted(found.unread), found.doubt
        )

    def doubt_about(self, shard: int, parts: Sequence[_PartEffects]) -> str | None:
        changed: set[str] = set()
        for part in parts:
            if part.doubt:
                return part.doubt
            if carried := changed.difference(part.unread_buffers):
                return f"{min(carried)} carries over from batch to batch"
            changed.update(part.changed_buffers)
        return f"{min(changed)} follows shard 0 from batch to batch" if changed and shard == 0 else None

    def join_effects(self, parts: Sequence[_PartEffects]) -> _Effects:
        tally = joined(tally for part in parts for tally in part.tallies)
        return _Effects(tally, {}, any(part.hooks_edit_batches for part in parts))

    @contextmanager
    def trying(self, shard: int, positions: Sequence[int]) -> Iterator[None]:
        with self.watch.standing_in(for_good=False):
            self._compute_afresh(shard, positions)
        yield
        self._tally = {}
        self._trainer.lightning_module.zero_grad()

    def make_up(self, windows: Sequence[Window]) -> None:
        own = self._buffers.changes()
        for shard, positions in windows:
            self.feed.expect(shard, positions, period=len(self._member.live) * self._trainer.accumulate_grad_batches)
            self._compute_for(shard, positions, positions[-1])
        self._buffers.rewind(own)

    def take_effects(self, shard: int) -> Callable[[], _Effects]:
        tally, self._tally, edited = self.results.read(self._tally), {}, self.batch_hooks.edited
        # Buffers follow the first shard. Under the elastic policy, any may turn out to be the first that is left.
        buffers = self._buffers.end_shard(sends=shard < self._member.workers or not self.step.policy.fixed)
        return lambda: _Effects(tally(), None if (changes := buffers()) is None else pack(changes), edited)

    def apply_effects(self, effects: Mapping[int, _Effects]) -> None:
        self.results.apply([each.tally for each in effects.values()])
        of_twins = (each.buffers for shard, each in effects.items() if self._member.is_twin(shard))
        self._buffers.rewind(unpack(next(buffers for buffers in of_twins if buffers is not None)))
        if not self.batch_hooks.edited_anywhere and any(each.hooks_edit_batches for each in effects.values()):
            self.batch_hooks.edited_anywhere = True
            self._log.announce(
                "on_train_batch_start edits the batch, so from now on it also runs for the batches of lost replicas, "
                "and must change nothing else"
            )

    def keep_shards(self, shards: Collection[int]) -> None:
        self.feed.keep_shards(shards)

    @contextmanager
    def _computing(self, shard: int, position: int) -> Iterator[None]:
        self._seeds.reseed("training", self.epoch, position, self._collectives.sizes.data_shard(shard))
        self._batch_under_way = shard, position
        tally = self._tally if self._values_apart is None else self._values_apart
        with self.results.tallying(tally), self._collectives.guarded(self._allow_collective):
            yield
            if self._reduces_in_backward:
                self._settle_gradients()

    def _settle_gradients(self) -> None:
        if self.is_sharded:
            gradients.settle(self._trainer)

    def _before_update(self, *args: Any, **kwargs: Any) -> None:
        """A manual update happens inside the batch, and noise that is added to it has to be the same everywhere."""
        self._reseed_within_batch("all")
        self._versions_at_commit = []  # This is Lightning's optimizer, and what its hooks write is no update.
        self._after_closure(*args, **kwargs)
        self.step.begin_update()
        self._is_updating = True

    def _reseed_within_batch(self, whose: int | str) -> None:
        if self.step.window and self.is_manual:
            self._reseeds += 1
            self._seeds.reseed("manual", self.epoch, self.step.window[-1], self._reseeds, whose)

    def _allow_collective(self, call: Call) -> None:
        if self._standing_in:
            raise ConfigurationError(
                f"{call.purpose} was called for a lost replica's batch, where the other replicas cannot answer it. "
                "Call it for every batch, or in a hook such as on_train_batch_end."
            )
        self.phases.note(Trait.COLLECTIVE if call.has_all_ranks else Trait.UNSHARED, call.purpose)

    def _data_settings(self) -> Iterable[Cell]:
        return self.feed.settings() if hasattr(self, "feed") else ()

    def _compute_afresh(self, shard: int, positions: Sequence[int]) -> None:
        self._stale_gradients = True
        self._compute_for(shard, positions, positions[-1])
        self._begin_gradients()  # In case there was no backward pass.

    def _compute_for(
        self, shard: int, positions: Sequence[int], last: int, watching: AbstractContextManager[None] | None = None
    ) -> None:
        """Runs forward and backward for another replica's batches, as Lightning would have in a step up to `last`."""
        module, own_batch = self._trainer.lightning_module, (self.results.batch, self.results.batch_size)
        hook = module._current_fx_name
        self._standing_in = True
        self._buffers.rewind({})
        try:
            with watching or nullcontext():
                for position in positions:
                    self._buffers.replay_hooks(position)
                    accumulating = nullcontext() if position == last else self.without_reduction()
                    with back_at_batch(self._trainer, position), accumulating:
                        self._forward_and_backward(shard, position)
        finally:
            self._standing_in, module._current_fx_name = False, hook
            self.results.batch, self.results.batch_size = own_batch
        self._member.vitals.working_on(evaluating=False, batch=self.step.window[-1], shard=self._member.slot)

    def _forward_and_backward(self, shard: int, position: int) -> None:
        trainer = self._trainer
        loop, batch = trainer.fit_loop.epoch_loop, self._prepare_batch(shard, position)
        with torch.enable_grad(), self._computing(shard, position):
            output = loop.automatic_optimization._training_step(loop._build_kwargs(OrderedDict(), batch, position))
            if output.closure_loss is not None and not trainer.fit_loop._skip_backward:
                call._call_strategy_hook(trainer, "backward", output.closure_loss, trainer.optimizers[0])

    def _prepare_batch(self, shard: int, position: int) -> object:
        trainer = self._trainer
        # What these hooks log has been counted with this replica's own batch.
        with self._collectives.guarded(self._allow_collective), self.results.tallying({}):
            batch = trainer.precision_plugin.convert_input(self.feed.batch(shard, position))
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
            self.results.batch, self.results.batch_size = batch, None
            if self.batch_hooks.edited_anywhere or self.batch_hooks.edited:
                self._seeds.reseed("before the batch", self.epoch, position)
                self.batch_hooks.run(batch, position)
        return batch
