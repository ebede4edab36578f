"""A training step: this replica's own batches, those of lost replicas, and what travels with the gradient."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from lightning.pytorch.trainer import call

from lightning_ft.engine.backlog import Backlog, Window
from lightning_ft.engine.commit import Gradients
from lightning_ft.engine.policy import Policy
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context
from lightning_ft.plugin.metrics.logged_values import SharedResults, Tally
from lightning_ft.plugin.state.progress import back_at_batch
from lightning_ft.plugin.training.backward import AfterBackwardHooks, before_each_update
from lightning_ft.plugin.training.batch_hooks import BatchStartHooks
from lightning_ft.plugin.training.buffers import Changes, StepBuffers
from lightning_ft.plugin.training.feed import TrainingFeed


@dataclass
class _Notes:
    """What a member tells the others about its part of a step."""

    tallies: dict[int, Tally] = field(default_factory=dict)
    buffers: dict[int, Changes] = field(default_factory=dict)
    made_up: list[Window] = field(default_factory=list)
    hooks_edit_batches: bool = False


class Steps:
    feed: TrainingFeed

    def __init__(self, context: Context, collectives: Collectives, results: SharedResults, policy: Policy) -> None:
        self.backlog = Backlog()
        self.dropped = 0
        self.batch_hooks = BatchStartHooks(context)
        self.window: list[int] = []
        """The positions of the batches that have been computed for the coming step."""
        self.expects_own_batch = False
        self._reduces_in_backward = True
        self._context = context
        self._collectives = collectives
        self._results = results
        self._policy = policy
        self._gradients = Gradients(context, ordered=policy.ordered)
        self._notes = _Notes()
        self._buffers: StepBuffers | None = None
        self._stale_gradients = False
        self._standing_in = False
        self._incomplete: set[int] = set()
        self._unreduced: dict[int, list[int]] = {}
        """By slot, the earlier batches whose gradients manual optimisation has left on that replica alone."""
        self._keeps_gradients = False
        self._reseeds = 0
        self._after_backward = AfterBackwardHooks(context, lambda: bool(self.window) and self._reduces_in_backward)
        before_each_update(context, self._share_random_numbers)

    @contextmanager
    def own_batch(self, position: int) -> Iterator[None]:
        if not self.window:
            self._notes, self._buffers = _Notes(), StepBuffers(self._context.module)
            self._stale_gradients = self._context.module.automatic_optimization
            self._incomplete, self._reseeds = set(), 0
        elif self._buffers is not None:
            self._buffers.resume(position)
        self.window.append(position)
        with self._computing(self._context.slot, position):
            yield
        self._context.reseed("after the batch", self._context.trainer.current_epoch, position)
        if self._buffers is not None and not self._reduces_in_backward:
            self._buffers.pause()

    @contextmanager
    def with_agreed_buffers(self) -> Iterator[None]:
        """For validation between two accumulated batches, when each replica's buffers hold its own shard's changes."""
        buffers = self._buffers if self.window else None
        if buffers is None:
            yield
            return
        buffers.resume(self.window[-1] + 1)
        own = buffers.changes()
        buffers.undo_batches()
        yield
        buffers.rewind(own)
        buffers.pause()

    def after_transfer(self, batch: object) -> None:
        """Lightning has moved a batch to the device. If it is this replica's next, the start hooks come now."""
        trainer = self._context.trainer
        if self.expects_own_batch:
            self.expects_own_batch = False
            position = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            self._context.reseed("before the batch", trainer.current_epoch, position)
            self.batch_hooks.watch(batch)

    @contextmanager
    def without_reduction(self) -> Iterator[None]:
        before, self._reduces_in_backward = self._reduces_in_backward, False
        try:
            yield
        finally:
            self._reduces_in_backward = before

    def before_backward(self) -> None:
        # However the user zeroes gradients, each shard starts without any, as an adopted one does.
        if self._stale_gradients:
            self._stale_gradients = False
            for parameter in self._context.module.parameters():
                parameter.grad = None

    def after_backward(self) -> None:
        """Under manual optimisation the user clips and steps next, so each backward pass ends with a reduction."""
        context = self._context
        if not self.window or context.module.automatic_optimization:
            return
        self._keeps_gradients = not self._reduces_in_backward
        if self._reduces_in_backward:
            self._gradients.bank(context.slot)
            present = self._gradients.commit(f"a backward pass of {self._name}", lambda: None)
            self._incomplete |= set(range(context.size)) - present.keys()
            self._unreduced = {slot: batches for slot, batches in self._unreduced.items() if slot not in present}
            self._share_random_numbers()
            self._after_backward.release()

    def after_manual_update(self) -> None:
        """What follows, such as the next optimizer's forward pass, draws this shard's own random numbers again."""
        self._reseed_within_batch(self._context.slot)

    def commit(self) -> None:
        """Ends the step. Lightning never sees a failed one: it is repeated in here until the live members agree."""
        context = self._context
        self._note_buffers(context.slot)
        if context.module.automatic_optimization:
            self.before_backward()  # In case there was none.
            self._make_up_missed_batches()
            self._gradients.bank(context.slot, weight=1 + len(self._notes.made_up))
            notes = self._gradients.commit(self._name, self._adopt_missing_shards)
        else:
            notes = context.member.gather(self._name, self._own_notes)
        self._take_in(list(notes.values()))
        context.vitals.has_committed = True
        context.vitals.step = context.trainer.global_step + context.module.automatic_optimization
        # Anything random from here on, such as gradient noise, has to be the same everywhere.
        context.reseed("after the step", context.trainer.current_epoch, self.window[-1])
        self.window = []
        self._after_backward.release()

    def end_epoch(self) -> None:
        if self.window and self._buffers is not None:
            # The epoch was cut short between accumulated batches, which therefore leave no trace.
            self._buffers.resume(self.window[-1] + 1)
            self._buffers.undo_batches()
        self.window, self.expects_own_batch = [], False
        self._report_dropped(self.backlog.give_up(), "the epoch ended")

    @property
    def _name(self) -> str:
        return f"the step of epoch {self._context.trainer.current_epoch}, batch {self.window[-1]}"

    @contextmanager
    def _computing(self, shard: int, position: int) -> Iterator[None]:
        self._context.reseed("training", self._context.trainer.current_epoch, position, shard)
        tally = self._notes.tallies.setdefault(shard if self._policy.fixed else self._context.slot, {})
        with self._results.tallying(tally), self._collectives.guarded(self._allow_collective):
            yield

    def _share_random_numbers(self) -> None:
        """A manual update happens inside the batch, and noise that is added to it has to be the same everywhere."""
        self._reseed_within_batch("all")

    def _reseed_within_batch(self, whose: int | str) -> None:
        if self.window and not self._context.module.automatic_optimization:
            self._reseeds += 1
            self._context.reseed("manual", self._context.trainer.current_epoch, self.window[-1], self._reseeds, whose)

    def _allow_collective(self, purpose: str) -> None:
        if self._standing_in:
            raise ConfigurationError(
                f"{purpose} was called for a lost replica's batch, where the other replicas cannot answer it. Call it "
                "for every batch, or in a hook such as on_train_batch_end."
            )
        self._policy.rule_out_takeover(purpose, announce=True)

    def _note_buffers(self, shard: int) -> None:
        # Under the elastic policy any member may turn out to be the first that is left.
        if self._buffers is not None and (shard == 0 or not self._policy.fixed):
            self._notes.buffers[shard] = self._buffers.changes()

    def _own_notes(self) -> _Notes:
        self._notes.hooks_edit_batches = self.batch_hooks.edited
        return self._notes

    def _adopt_missing_shards(self) -> _Notes:
        context = self._context
        for shard in context.member.view.shards_of(context.slot) if self._policy.fixed else ():
            if shard not in self._gradients:
                self._stale_gradients = True
                self._compute_for(shard, tuple(self.window))
                self.before_backward()
                self._gradients.bank(shard)
                self._note_buffers(shard)
        return self._own_notes()

    def _make_up_missed_batches(self) -> None:
        if not self.backlog.windows or self._policy.obstacle:
            return
        trainer, member = self._context.trainer, self._context.member
        steps_left = -(-(int(self.feed.length) - self.window[0]) // trainer.accumulate_grad_batches)
        if trainer.max_steps != -1:
            steps_left = min(steps_left, trainer.max_steps - trainer.global_step)
        # The last round's members, on which all agree, rather than the view, which some may not have seen yet.
        for window in self.backlog.share_of(
            member.replica_id.slot, list(member.flags), steps_left, trainer.global_step
        ):
            self._compute_for(*window)
            self._notes.made_up.append(window)

    def _compute_for(self, shard: int, positions: tuple[int, ...]) -> None:
        """Runs forward and backward for another replica's batches, as Lightning would have there."""
        trainer, results = self._context.trainer, self._results
        own_batch = results.batch, results.batch_size
        self._standing_in = True
        if self._buffers is not None:
            self._buffers.rewind({})
        for position in positions:
            if self._buffers is not None:
                self._buffers.replay_hooks(position)
            accumulating = nullcontext() if position == positions[-1] else self.without_reduction()
            with back_at_batch(trainer, position), accumulating:
                self._forward_and_backward(shard, position)
        self._standing_in = False
        results.batch, results.batch_size = own_batch
        self._context.vitals.working_on(evaluating=False, batch=self.window[-1], shard=self._context.slot)

    def _forward_and_backward(self, shard: int, position: int) -> None:
        trainer = self._context.trainer
        loop, batch = trainer.fit_loop.epoch_loop, self._prepare_batch(shard, position)
        with torch.enable_grad(), self._computing(shard, position):
            output = loop.automatic_optimization._training_step(loop._build_kwargs(OrderedDict(), batch, position))
            if output.closure_loss is not None and not trainer.fit_loop._skip_backward:
                call._call_strategy_hook(trainer, "backward", output.closure_loss, trainer.optimizers[0])

    def _prepare_batch(self, shard: int, position: int) -> object:
        trainer = self._context.trainer
        # What these hooks log has been counted with this replica's own batch.
        with self._collectives.guarded(self._allow_collective), self._results.tallying({}):
            batch = trainer.precision_plugin.convert_input(self.feed.batch(shard, position))
            batch = trainer.lightning_module._on_before_batch_transfer(batch, dataloader_idx=0)
            batch = call._call_strategy_hook(trainer, "batch_to_device", batch, dataloader_idx=0)
            self._results.batch, self._results.batch_size = batch, None
            if self._policy.hooks_edit_batches or self.batch_hooks.edited:
                self._context.reseed("before the batch", trainer.current_epoch, position)
                self.batch_hooks.run(batch, position)
        return batch

    def _take_in(self, notes: list[_Notes]) -> None:
        tallies = dict(sorted((shard, tally) for note in notes for shard, tally in note.tallies.items()))
        self._results.apply(list(tallies.values()))
        buffers = {shard: changes for note in notes for shard, changes in note.buffers.items()}
        if self._buffers is not None:
            self._buffers.rewind(buffers[min(buffers)])
        if not self._policy.hooks_edit_batches and any(note.hooks_edit_batches for note in notes):
            self._policy.hooks_edit_batches = True
            self._context.announce(
                f"step {self._context.trainer.global_step}: on_train_batch_start edits the batch, so from now on it "
                "also runs for the batches of lost replicas, and must change nothing else"
            )
        absent = (set(range(self._context.size)) - tallies.keys()) | self._incomplete
        missed = [(shard, (*self._unreduced.pop(shard, ()), *self.window)) for shard in sorted(absent)]
        for slot in tallies.keys() - absent if self._keeps_gradients else ():
            self._unreduced.setdefault(slot, []).extend(self.window)
        self.backlog.settle((window for note in notes for window in note.made_up), missed)
        if self._policy.obstacle:
            self._report_dropped(self.backlog.give_up(), self._policy.obstacle)
        self.feed.owing = {shard for shard, _ in self.backlog.windows}

    def _report_dropped(self, windows: list[Window], reason: str) -> None:
        count = sum(len(positions) for _, positions in windows)
        self.dropped += count
        if count and self._context.member.leads:
            epoch = self._context.trainer.current_epoch
            self._context.event("dropped", reason=reason, batches=count, epoch=epoch, windows=windows)
