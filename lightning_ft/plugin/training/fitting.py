"""One replica's course through `fit`: how Lightning's trainer starts, resumes or joins the engine's training."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities import CombinedLoader

from lightning_ft.data.seeds import Seeds
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.training import Training
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.accessors import callbacks_of, snapshot_callback
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.setup_record import SetupRecord, check_data
from lightning_ft.plugin.state.checkpoint import section_of
from lightning_ft.plugin.state.checkpointer import Checkpointer
from lightning_ft.plugin.state.progress import clear_restart_flags, settle_progress
from lightning_ft.plugin.training.feed import TrainingFeed
from lightning_ft.plugin.training.trainable import LightningTrainable
from lightning_ft.transport.backend import GradientBackend


class Fitting:
    """Builds the engine around a trainer, and gets both to the first step."""

    def __init__(
        self, config: ReplicaConfig, collectives: Collectives, seeds: Seeds, log: ReplicaLog, backend: GradientBackend
    ) -> None:
        settings, trainer, member = config.settings, collectives.trainer, collectives.member
        self._policy = Policy(settings, member.size, backend.device, log)
        self.trainable = LightningTrainable(collectives, seeds, log, self._policy, backend)
        self.checkpointer = Checkpointer(collectives, seeds, log, self.trainable)
        step, schedule = self.trainable.step, snapshot_callback(trainer)
        self.engine = Training(step, self.checkpointer, member, log, schedule, min_replicas=settings.min_replicas)
        self.resumed: Checkpoint | None = None
        """The checkpoint that a founder starts from, until it is loaded."""
        self._trainer = trainer
        self.collectives = collectives
        self.seeds = seeds
        self._log = log
        self._restarted = bool(config.restart and config.restart.checkpoint)
        self.setup: SetupRecord | None = None
        """What a joiner has instead."""
        self.on_started: Callable[[], None] = lambda: None
        self.on_boundary: Callable[[], None] = lambda: None
        self._log_health_with_steps()

    def use_loaders(self, combined: CombinedLoader, sources: list[Source]) -> None:
        self.trainable.feed = feed = TrainingFeed(self.collectives, self.seeds, self._log, combined, sources)
        if feed.obstacle:
            self._policy.rule_out_takeover(feed.obstacle, announce=self.engine.has_started)

    def describe_data(self) -> str | None:
        feed = getattr(self.trainable, "feed", None)
        if self._trainer.reload_dataloaders_every_n_epochs or feed is None or feed.has_streams:  # type: ignore[attr-defined]
            return None
        return f"datasets of {feed.dataset_lengths} samples in batches of {feed.batch_size}"

    def before_loops(self) -> None:
        trainer = self._trainer
        if self.trainable.is_manual:
            self._policy.rule_out_takeover("manual optimisation")
        clear_restart_flags(trainer.fit_loop)
        if self.resumed is not None:
            settle_progress(trainer)
            section = section_of(self.resumed)
            # As in Lightning, a user who resumes a run that had stopped early wants it to go on.
            trainer.should_stop |= section.get("should_stop", False) and (self._restarted or not section["final"])

    def start(self) -> None:
        """After `on_train_start`. A joiner is healed here, so that nobody waits while it sets up."""
        self.collectives.enter_stage(None)
        if self.setup is None:
            self._resume()
            self.engine.found()
        else:
            check_data(self.setup.data, self.describe_data())
            self.engine.join()
        self.on_started()

    def between_steps(self) -> None:
        self.engine.between_steps()
        metrics = self.engine.health.metrics()
        shown = metrics if metrics["ft/faults"] else {"ft/live_replicas": metrics["ft/live_replicas"]}
        self._trainer._logger_connector._progress_bar_metrics.update(shown)
        self.on_boundary()

    def after_loops(self) -> None:
        """If there was nothing left to train, the caller still gets all that the checkpoint holds."""
        if self._trainer.train_dataloader is not None and self.resumed is not None:
            callbacks = callbacks_of(self._trainer)
            everyone = list(callbacks)
            # Epochs' start hooks are replayed, for which a bar that has had no `on_train_start` is not ready.
            callbacks[:] = [callback for callback in everyone if not isinstance(callback, ProgressBar)]
            self._resume()
            callbacks[:] = everyone

    def _resume(self) -> None:
        checkpoint, self.resumed = self.resumed, None
        if checkpoint is not None:
            self.engine.resume(checkpoint, after_losing_all=self._restarted)
            earlier, start_edits = section_of(checkpoint).get("start_edits", []), self.checkpointer.start_edits
            if self._restarted:
                start_edits.edits = earlier
            start_edits.make_again(earlier)

    def _log_health_with_steps(self) -> None:
        """In the rows of training steps, so that a log has as many as it would under ddp, if the user logs any."""
        connector: Any = self._trainer._logger_connector
        log_step, log_row = connector.update_train_step_metrics, connector.log_metrics

        def log_row_with_ours(metrics: dict[str, Any], step: int | None = None) -> None:
            log_row(metrics | self.engine.health.metrics(), step)

        Patch.STEP_ROW.replace(Patch.LOG_ROW.replaced(log_row_with_ours, on=connector)(log_step), on=connector)
