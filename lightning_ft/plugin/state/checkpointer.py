"""Saves a trainer between two steps, and brings one back there: the same from a peer as from a file."""

import math
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from lightning_ft.attributes.tensors import copies_of
from lightning_ft.attributes.undo import Undo
from lightning_ft.data.loading_watch import MARKERS, learn_markers
from lightning_ft.data.seeds import SHUFFLE_SEED, Seeds
from lightning_ft.engine.finite import FiniteWeights
from lightning_ft.engine.healing import RUN_IS_OVER
from lightning_ft.engine.interfaces import SECTION, Checkpoint, Phase, Place
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.policy import Trait
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.accessors import parameter_groups, set_logging_rank, settings_of, user_callbacks
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.metrics.logged_values import Tally
from lightning_ft.plugin.sharding import fsdp
from lightning_ft.plugin.sharding import state as sharded_state
from lightning_ft.plugin.sharding.sizes import Sizes, sizes_in
from lightning_ft.plugin.state import replays
from lightning_ft.plugin.state.checkpoint import dump, load, section_of
from lightning_ft.plugin.state.destinations import donors_tensors, joiners_destinations
from lightning_ft.plugin.state.placement import Placement
from lightning_ft.plugin.state.progress import (
    clear_restart_flags,
    move_within_epoch,
    pass_the_update,
    set_epoch,
    settle_progress,
)
from lightning_ft.plugin.state.reloads import Reloads
from lightning_ft.plugin.state.resumption import Resumption
from lightning_ft.plugin.state.start_edits import StartEdits
from lightning_ft.plugin.training.hooks import hooks_of
from lightning_ft.plugin.training.trainable import LightningTrainable
from lightning_ft.transport.digests import digest

_HYPERPARAMETER_KEYS = ("hyper_parameters", "hparams_name", "hparams_type")


def entry_of(section: dict[str, Any]) -> Phase | None:
    phase = Phase[section.get("phase", Phase.STEP.name)]
    return None if phase is Phase.STEP else phase


def _layout(slots: int, sizes: Sizes) -> str:
    mesh = f" of {sizes.data_parallel} data-parallel x {sizes.tensor_parallel} tensor-parallel workers"
    return f"{slots // sizes.workers} replica{'s' * (slots > sizes.workers)}{mesh * (sizes.workers > 1)}"


class Checkpointer:
    """The engine's `Checkpointable`."""

    def __init__(self, collectives: Collectives, seeds: Seeds, log: ReplicaLog, trainable: LightningTrainable) -> None:
        self.in_epoch = False
        """Whether the loops are about to enter an epoch that has begun already."""
        self.entry: Phase | None = None
        """The phase that they go straight to, if it is not a step."""
        self.epoch_starts: list[tuple[int, int]] = []
        """The epochs whose start hooks have run, each with the step at which they did."""
        self.first_optimizers: list[str] = []
        """Their classes, before any hook of an epoch could replace them."""
        self.start_edits = StartEdits(collectives.trainer, log)
        self.reloads = Reloads(collectives, trainable)
        self.finite = FiniteWeights()
        self.resumption = Resumption(collectives.trainer, log)
        self._trainer = collectives.trainer
        self._collectives = collectives
        self._seeds = seeds
        self._log = log
        self._trainable = trainable
        self._destinations: dict[str, Tensor] | None = None

    def save(self, *, final: bool = False, for_peer: bool = False) -> Checkpoint:
        trainer, fit_loop, trainable = self._trainer, self._trainer.fit_loop, self._trainable
        reloads = (fit_loop._last_train_dl_reload_epoch, fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch)
        own_shares = trainable.results.own_shares
        fsdp.reset(trainer) if for_peer else fsdp.reshard(trainer)
        checkpoint = self._dump(
            final=final,
            seed=self._seeds.seed,
            shuffle_seed=os.environ.get(SHUFFLE_SEED),
            world_size=trainer.world_size,
            sizes=list(self._collectives.sizes),
            batch_size=trainable.feed.batch_size,
            dataset_lengths=trainable.feed.dataset_lengths,
            loaders_made_in_epochs=[None if math.isinf(epoch) else int(epoch) for epoch in reloads],
            epoch_starts=list(self.epoch_starts),
            first_optimizers=self.first_optimizers,
            markers=dict(MARKERS),
            reloaded=self.reloads.state_dict(),
            sharded_loaders=[source.state_dict() for source in trainable.feed.sharded],
            logged=trainable.results.export(),
            logged_shares={} if for_peer else self._collectives.gather("the shares of logged values", own_shares),
            start_edits=self.start_edits.edits,
            large_attributes=trainable.own_state.export(),
            keeps_gradients=trainable.keeps_gradients,
            streams_by_rank=trainable.feed.is_seeded_by_rank,
            epoch_outcomes=None if for_peer else replays.export_outcomes(self._collectives),
            **self.resumption.state_dict(trainable.feed),
        )
        if for_peer:
            checkpoint[SECTION].update(
                parameters={name: p.detach() for name, p in trainer.lightning_module.named_parameters()},
                hooks_edit_batches=trainable.batch_hooks.edited_anywhere,
                transcript=self._collectives.since_set_up,
                logged_alike=sorted(self._collectives.logged_alike),
                stream_kinds=dict(self._collectives.stream_kinds),
                computed=sorted(trainable.watch.computed),
            )
        if for_peer and self._collectives.member.codec.runs_no_code:
            # A joiner has its own, and they often hold objects that only a pickle could carry.
            for key in _HYPERPARAMETER_KEYS:
                checkpoint.pop(key, None)
                checkpoint.pop(f"datamodule_{key}", None)
        if trainer.strategy.root_device.type == "cuda":
            Placement.note(checkpoint)
        if trainable.is_sharded:
            checkpoint = sharded_state.pack(trainer, checkpoint)
        if not for_peer:
            self.resumption.review(checkpoint)
        return checkpoint

    def load(self, checkpoint: Checkpoint, *, from_peer: bool) -> bool:
        """Runs the start hooks of the epochs so far, which may add parameter groups or set attributes, then loads."""
        if self._trainable.is_sharded and from_peer:
            checkpoint = sharded_state.unpack(self._trainer, checkpoint)
        checkpoint = Placement(checkpoint, self._trainer.strategy.root_device).restored(checkpoint)
        trainer, section = self._trainer, section_of(checkpoint)
        self._destinations = None
        self.resumption.in_force = section.get("configured", self.resumption.in_force)
        learn_markers(section.get("markers", {}))
        self._collectives.transcript.update(section.get("transcript", {}))
        together = not (from_peer or replays.adopt_outcomes(self._collectives, section))
        with self._collectives.replaying(together=together):
            trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
            in_epoch = settle_progress(trainer)
            self.epoch_starts = section.get("epoch_starts") or self._estimate_epoch_starts(in_epoch)
            self._replay_epoch_starts(checkpoint, together=together)
            fsdp.reset(trainer)
            is_same = section.get("first_optimizers") == self.first_optimizers
            load(trainer, checkpoint, began_with_same_optimizers=is_same)
        self.in_epoch, self.entry = settle_progress(trainer), entry_of(section)
        if self.entry is not None:
            self._load_progress(checkpoint)
            self.go_back_to(self.entry)
        trainer.fit_loop._combined_loader_states_to_load = []
        if not section:
            self._resume_foreign_checkpoint()
            return False
        if from_peer:
            trainer.should_stop, self.start_edits.edits = section["should_stop"], section["start_edits"]
            self._trainable.batch_hooks.edited_anywhere = section["hooks_edit_batches"]
            self._trainable.watch.computed = set(section["computed"])
            self._collectives.logged_alike = set(section["logged_alike"])
            self._collectives.stream_kinds = dict(section["stream_kinds"])
        self._adopt_attributes(section)
        goes_on_exactly = self._find_position(section)
        if section.get(RUN_IS_OVER):
            # Settling has reopened an epoch that `max_steps` had cut short, as a resume needs.
            self._load_progress(checkpoint)
        return goes_on_exactly

    def go_back_to(self, phase: Phase | None) -> None:
        self.in_epoch = phase is not Phase.EPOCH_START
        self.entry = None if phase is Phase.STEP else phase

    def named_tensors(self) -> dict[str, Tensor]:
        return donors_tensors(self._trainer)

    def destinations(self) -> dict[str, Tensor]:
        if self._destinations is None:
            self._destinations = joiners_destinations(self._trainer)
        return self._destinations

    def fingerprint(self) -> str:
        fsdp.reshard(self._trainer)
        rates = [settings_of({"lr": group.get("lr")}) for group in parameter_groups(self._trainer)]
        return f"{digest(self._trainer.lightning_module.parameters())}{rates}"

    def non_finite(self) -> str | None:
        return self.finite.look(self._trainer.lightning_module)

    def alone(self) -> AbstractContextManager[None]:
        return self._collectives.replaying()

    def leave_step(self) -> Place | None:
        trainer, trainable = self._trainer, self._trainable
        trainer.lightning_module._current_fx_name = None
        if trainable.is_updating:
            return None
        trainable.untoggle()
        if trainable.has_updated:
            return pass_the_update(trainer, self._collectives.member.vitals.step)
        # Its commit has changed what is kept of logged values, streams and attributes.
        is_committed = trainable.is_past_update
        batches: Any = trainer.fit_loop.epoch_loop.batch_progress.current
        first = trainable.first_position
        hooks = ["start"] * (batches.ready > first) + ["end"] * (batches.processed > first)
        trainer.fit_loop.epoch_loop.batch_progress.is_last_batch = False
        settle_progress(trainer)
        move_within_epoch(trainer, first)
        trainable.forget_batches()
        has_run_hooks = any(hooks_of(trainer, f"on_train_batch_{end}") for end in hooks)
        return Place(Phase.STEP, not (is_committed or has_run_hooks))

    def begin_epoch(self, start_hooks: Callable[[], None]) -> None:
        epoch = self._trainer.current_epoch
        self._collectives.enter_stage(f"epoch {epoch}")
        self._seeds.reseed("epoch start", epoch)
        start_hooks()
        fsdp.reshard(self._trainer)
        self._collectives.enter_stage(None)

    def _dump(self, **more: object) -> Checkpoint:
        """Faults decide when this happens, so it must leave no trace. A hook may switch the weights to an average."""
        trainer, state = self._trainer, self._trainable.own_state
        if not hooks_of(trainer, "on_save_checkpoint"):
            return dump(trainer, **more)
        owners = [trainer.lightning_module, *user_callbacks(trainer), *parameter_groups(trainer)]
        weights = state.weights()
        undo = Undo(owners, besides=weights.values())
        copies = copies_of(weights, weights.keys() - state.untrained().keys())
        try:
            return dump(trainer, **more)
        finally:  # The run outlives a hook that fails in the trial at its start.
            undo()
            for restore in copies.values():
                restore()

    def _load_progress(self, checkpoint: Checkpoint) -> None:
        self._trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
        clear_restart_flags(self._trainer.fit_loop)

    def _adopt_attributes(self, section: dict[str, Any]) -> None:
        if "attributes" not in section:
            return
        slot, by_slot = self._trainer.global_rank, section["attributes"]
        records = by_slot.get(slot, {})
        if (size := section["world_size"]) != self._trainer.world_size or sizes_in(section) != self._collectives.sizes:
            first = by_slot.get(0, {}).items()
            records = {
                name: r for name, r in first if all(by_slot.get(each, {}).get(name) == r for each in range(size))
            }
        lacking = self._trainable.own_state.adopt(records, section["large_attributes"])
        if lacking := lacking + ["its unreduced gradients"] * section["keeps_gradients"]:
            self._note_flaw(f"replica {slot} could not be given back {lacking[0]}")

    def _adopt_logged_shares(self, by_slot: dict[int, Tally]) -> None:
        """Another slot's stand in for those of one that was not there, so that a monitored key is not missing."""
        slot, others = self._trainer.global_rank, next(iter(by_slot.values()), {})
        self._trainable.results.adopt_shares(by_slot.get(slot, others))
        if others and slot not in by_slot:
            self._note_flaw(f"replica {slot} could not be given back its share of {min(others)}")

    def _note_flaw(self, cause: str) -> None:
        self._trainable.step.policy.note(Trait.INEXACT, cause)

    def _estimate_epoch_starts(self, in_epoch: bool) -> list[tuple[int, int]]:
        trainer = self._trainer
        batches = trainer.num_training_batches
        steps = 0 if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)
        return [(e, min(e * steps, trainer.global_step)) for e in range(trainer.current_epoch + in_epoch)]

    def _replay_epoch_starts(self, checkpoint: Checkpoint, *, together: bool) -> None:
        trainer = self._trainer
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        train_reload, val_reload = section_of(checkpoint).get("loaders_made_in_epochs", (None, None))
        reloads = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

        def start_hooks() -> None:
            if reloads and trainer.current_epoch == train_reload:
                self.reloads.build_again(checkpoint, fit_loop)
            replays.replay_start_hooks(self._collectives, together=together)
            if together:
                self._collectives.share_records()

        # Loggers have had these epochs' rows.
        rank = set_logging_rank(1)
        for epoch, step in self.epoch_starts:
            set_epoch(trainer, epoch, begun=True)
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
            loop.manual_optimization.optim_step_progress.total.completed = step
            self.begin_epoch(start_hooks)
            if reloads and epoch == train_reload:
                self.reloads.check(section_of(checkpoint))
            if reloads and epoch == val_reload:
                trainer.validating = True
                self.reloads.build_again(checkpoint, loop.val_loop)
                trainer.training = True
        set_logging_rank(rank)
        trainer._logger_connector.reset_results()

    def _find_position(self, section: dict[str, Any]) -> bool:
        trainer, feed, size = self._trainer, self._trainable.feed, self._trainer.world_size
        sizes, sizes_then = self._collectives.sizes, sizes_in(section)
        is_alike = (section["world_size"], sizes_then, section["batch_size"]) == (size, sizes, feed.batch_size)
        if self.in_epoch and section["dataset_lengths"] != feed.dataset_lengths:
            raise SnapshotError(
                f"The snapshot was taken in the middle of an epoch over datasets of {section['dataset_lengths']} "
                f"samples, but these have {feed.dataset_lengths}. Resume with the same data, or load only the weights "
                "with load_from_checkpoint and start a new run."
            )
        if section.get("streams_by_rank"):
            feed.seed_streams_by_rank()
        if is_alike:
            feed.restore_bookmarks(section["bookmarks"].get(trainer.global_rank, []))
            for source, state in zip(feed.sharded, section.get("sharded_loaders", ()), strict=False):
                source.load_state_dict(state)
        else:
            is_sharded = sizes.workers > 1 or sizes_then.workers > 1
            kind, now = ("layout", _layout(size, sizes)) if is_sharded else ("number of replicas", size)
            then = "another layout, " * is_sharded + _layout(section["world_size"], sizes_then)
            self._note_flaw(f"the snapshot is from another {kind}, or another batch size")
            self._log.announce(
                f"the snapshot is from {then} with batch size {section['batch_size']}, and "
                f"this run has {now} with {feed.batch_size}: the result will not be bit-equal to an uninterrupted "
                "run's, and in this epoch up to one step's samples are seen twice, and batches that were to be made "
                "up are not"
            )
        if not self.in_epoch:
            return False
        self._trainable.results.apply([section["logged"]])
        self._adopt_logged_shares(section.get("logged_shares", {}))
        position = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        # Or else Lightning takes the next batch for the epoch's first, and resets what has been logged.
        trainer._logger_connector._first_loop_iter = False if position else None
        if not (is_alike or feed.has_streams):
            # The sampler deals the shuffled samples out in turn, so those seen so far are the first of that order.
            seen = position * sizes_then.data_shards(section["world_size"]) * (section["batch_size"] or 1)
            position = seen // (sizes.data_shards(size) * (feed.batch_size or 1))
            move_within_epoch(trainer, min(position, int(trainer.num_training_batches) - 1))
        return is_alike

    def _resume_foreign_checkpoint(self) -> None:
        trainer = self._trainer
        if self.in_epoch and not self._trainable.is_manual:
            # Taken in the middle of an accumulation window, whose gradients it does not hold.
            position = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            move_within_epoch(trainer, position - position % trainer.accumulate_grad_batches)
        self._log.announce(
            "the checkpoint is not a snapshot of this strategy, so it is taken to be from as many devices and the "
            "same batch size; buffers that are not persistent, and the epoch's logged sums, start afresh"
        )
