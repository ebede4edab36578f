"""Where a replica is healed, and where a run is resumed: the same thing, from a peer or from a file."""

import math
import os
from collections.abc import Callable
from typing import Any

from lightning.pytorch.trainer import call
from torch import Tensor

from lightning_ft.data.streams import Bookmark
from lightning_ft.engine.backlog import Backlog
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.step import Steps
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context, set_logging_rank
from lightning_ft.plugin.metrics.logged_values import SharedResults
from lightning_ft.plugin.state.checkpoint import SECTION, Checkpoint, copy_containers, dump, load, section_of
from lightning_ft.plugin.state.destinations import donors_tensors, joiners_destinations
from lightning_ft.plugin.state.progress import move_within_epoch, set_epoch, settle_progress

SHUFFLE_SEED = "PL_GLOBAL_SEED"
_HYPERPARAMETER_KEYS = ("hyper_parameters", "hparams_name", "hparams_type")


class Restorer:
    def __init__(
        self, context: Context, collectives: Collectives, results: SharedResults, policy: Policy, steps: Steps
    ) -> None:
        self.in_epoch = False
        """Whether the loops are about to enter an epoch that has begun already."""
        self.epoch_starts: list[tuple[int, int]] = []
        """The epochs whose start hooks have run, each with the step at which they did."""
        self.bookmarks: dict[int, list[Bookmark | None]] = {}
        """Where each slot's streams last were."""
        self._context = context
        self._collectives = collectives
        self._results = results
        self._policy = policy
        self._steps = steps
        self._destinations: dict[str, Tensor] = {}

    def for_file(self, *, final: bool) -> Checkpoint:
        context, fit_loop, feed = self._context, self._context.trainer.fit_loop, self._steps.feed
        reloads = (fit_loop._last_train_dl_reload_epoch, fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch)
        return dump(
            context.trainer,
            final=final,
            seed=context.seed,
            shuffle_seed=os.environ.get(SHUFFLE_SEED),
            world_size=context.size,
            batch_size=feed.batch_size,
            dataset_lengths=feed.dataset_lengths,
            loaders_made_in_epochs=[None if math.isinf(epoch) else int(epoch) for epoch in reloads],
            epoch_starts=list(self.epoch_starts),
            bookmarks=dict(self.bookmarks),
            logged=self._results.export(),
            backlog=list(self._steps.backlog.windows),
            dropped=self._steps.dropped,
        )

    def for_peer(self) -> Checkpoint:
        checkpoint = self.for_file(final=False)
        checkpoint[SECTION].update(
            parameters={name: parameter.detach() for name, parameter in self._context.module.named_parameters()},
            policy=self._policy.state_dict(),
            transcript=self._collectives.transcript,
        )
        if self._context.member.codec.runs_no_code:
            # A joiner has its own, and they often hold objects that only a pickle could carry.
            for key in _HYPERPARAMETER_KEYS:
                checkpoint.pop(key, None)
                checkpoint.pop(f"datamodule_{key}", None)
        return checkpoint

    def destinations(self) -> dict[str, Tensor]:
        """For `hand_over`. A joiner calls it once before it asks to be admitted, which gets its memory ready."""
        if self._context.member.healed:
            return donors_tensors(self._context.trainer)
        self._destinations = self._destinations or joiners_destinations(self._context.trainer)
        return self._destinations

    def restore(self, checkpoint: Checkpoint) -> None:
        """Runs the start hooks of the epochs so far, which may add parameter groups or set attributes, then loads."""
        trainer, section = self._context.trainer, section_of(checkpoint)
        self._destinations = {}
        self._collectives.transcript.update(section.get("transcript", {}))
        with self._collectives.replaying():
            trainer.fit_loop.load_state_dict(checkpoint["loops"]["fit_loop"])
            in_epoch = settle_progress(trainer)
            self.epoch_starts = section.get("epoch_starts") or self._estimate_epoch_starts(in_epoch)
            self._replay_epoch_starts(checkpoint)
            load(trainer, checkpoint)
        self.in_epoch = settle_progress(trainer)
        trainer.fit_loop._combined_loader_states_to_load = []
        if section:
            self._restore_own_parts(section)
        elif self.in_epoch and trainer.lightning_module.automatic_optimization:
            # Taken in the middle of an accumulation window, whose gradients it does not hold.
            position = trainer.fit_loop.epoch_loop.batch_progress.current.ready
            move_within_epoch(trainer, position - position % trainer.accumulate_grad_batches)
        self._context.vitals.step = trainer.global_step

    def begin_epoch(self, start_hooks: Callable[[], None]) -> None:
        epoch = self._context.trainer.current_epoch
        self._collectives.enter_stage(f"epoch {epoch}")
        self._context.reseed("epoch start", epoch)
        start_hooks()
        self._collectives.enter_stage(None)

    def _estimate_epoch_starts(self, in_epoch: bool) -> list[tuple[int, int]]:
        trainer = self._context.trainer
        batches = trainer.num_training_batches
        steps = 0 if math.isinf(batches) else math.ceil(batches / trainer.accumulate_grad_batches)
        return [(e, min(e * steps, trainer.global_step)) for e in range(trainer.current_epoch + in_epoch)]

    def _replay_epoch_starts(self, checkpoint: Checkpoint) -> None:
        trainer = self._context.trainer
        fit_loop, loop = trainer.fit_loop, trainer.fit_loop.epoch_loop
        train_reload, val_reload = section_of(checkpoint).get("loaders_made_in_epochs", (None, None))
        reloads = bool(trainer.reload_dataloaders_every_n_epochs)  # type: ignore[attr-defined]

        def start_hooks() -> None:
            if reloads and trainer.current_epoch == train_reload:
                self._reload_loaders(checkpoint, fit_loop)
            call._call_callback_hooks(trainer, "on_train_epoch_start")
            call._call_lightning_module_hook(trainer, "on_train_epoch_start")

        # Loggers have had these epochs' rows.
        rank = set_logging_rank(1)
        for epoch, step in self.epoch_starts:
            set_epoch(trainer, epoch, begun=True)
            loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
            loop.manual_optimization.optim_step_progress.total.completed = step
            self.begin_epoch(start_hooks)
            if reloads and epoch == val_reload:
                trainer.validating = True
                self._reload_loaders(checkpoint, loop.val_loop)
                trainer.training = True
        set_logging_rank(rank)
        trainer._logger_connector.reset_results()

    def _reload_loaders(self, checkpoint: Checkpoint, loop: Any) -> None:
        connector = self._context.trainer._checkpoint_connector
        connector._loaded_checkpoint = copy_containers(checkpoint)
        connector.restore_datamodule()
        loop._combined_loader = None
        loop.setup_data()

    def _restore_own_parts(self, section: dict[str, Any]) -> None:
        context, feed = self._context, self._steps.feed
        if "policy" in section:
            self._policy.load_state_dict(section["policy"])
        self._steps.dropped = section["dropped"]
        if not self.in_epoch:
            return
        if section["dataset_lengths"] != feed.dataset_lengths:
            raise SnapshotError(
                f"The snapshot was taken in the middle of an epoch over datasets of {section['dataset_lengths']} "
                f"samples, but these have {feed.dataset_lengths}. Resume with the same data, or load only the weights "
                "with load_from_checkpoint and start a new run."
            )
        self._results.apply([section["logged"]])
        position = context.trainer.fit_loop.epoch_loop.batch_progress.current.ready
        # Or else Lightning takes the next batch for the epoch's first, and resets what has been logged.
        context.trainer._logger_connector._first_loop_iter = False if position else None
        if (section["world_size"], section["batch_size"]) == (context.size, feed.batch_size):
            self._steps.backlog = Backlog(section["backlog"])
            self.bookmarks = section["bookmarks"]
            feed.restore_bookmarks(self.bookmarks.get(context.slot, []))
        elif not feed.has_streams:
            # The sampler deals the shuffled samples out in turn, so those seen so far are the first of that order.
            seen = position * section["world_size"] * (section["batch_size"] or 1)
            position = seen // (context.size * (feed.batch_size or 1))
            move_within_epoch(context.trainer, min(position, int(context.trainer.num_training_batches) - 1))

    def lapsed_promises(self, checkpoint: Checkpoint) -> str | None:
        section, size, batch_size = section_of(checkpoint), self._context.size, self._steps.feed.batch_size
        if not section:
            return (
                "the checkpoint is not a snapshot of this strategy, so it is taken to be from as many devices and the "
                "same batch size; buffers that are not persistent, and the epoch's logged sums, start afresh"
            )
        if (section["world_size"], section["batch_size"]) == (size, batch_size):
            return None
        return (
            f"the snapshot is from {section['world_size']} replicas with batch size {section['batch_size']}, and this "
            f"run has {size} with {batch_size}: the result will not be bit-equal to an uninterrupted run's, and in "
            "this epoch up to one step's samples are seen twice, and batches that were to be made up are not"
        )
