"""One replica's course through `fit`: how Lightning's trainer starts, resumes or joins the engine's training."""

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from lightning_ft.data.seeds import Seeds
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.training import Training
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.metrics.health_figures import add_to_logged_rows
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
        self,
        trainer: Trainer,
        config: ReplicaConfig,
        collectives: Collectives,
        seeds: Seeds,
        log: ReplicaLog,
        backend: GradientBackend,
    ) -> None:
        settings, member = config.settings, collectives.member
        self._policy = Policy(settings, member.size, backend.device, log)
        self.trainable = LightningTrainable(trainer, collectives, seeds, log, self._policy, backend)
        self.checkpointer = Checkpointer(trainer, collectives, seeds, log, self.trainable)
        self.engine = Training(
            self.trainable.step,
            self.checkpointer,
            member,
            log,
            snapshot_callback(trainer),
            min_replicas=settings.min_replicas,
        )
        self.resumed: Checkpoint | None = None
        """The checkpoint that a founder starts from, until it is loaded."""
        self._trainer = trainer
        self._collectives = collectives
        self._seeds = seeds
        self._log = log
        self._restarted = bool(config.restart and config.restart.checkpoint)
        add_to_logged_rows(trainer, self.engine.health)

    def use_loaders(self, combined: CombinedLoader, sources: list[Source]) -> None:
        feed = TrainingFeed(self._trainer, self._collectives.member, self._seeds, self._log, combined, sources)
        self.trainable.feed = feed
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

    def start(self, setup: SetupRecord | None) -> None:
        """After `on_train_start`. A joiner, which has a `setup`, is healed here, so nobody waits while it sets up."""
        self._collectives.enter_stage(None)
        if setup is None:
            self._resume()
            self.engine.found()
        else:
            check_data(setup.data, self.describe_data())
            self.engine.join()

    def after_loops(self) -> None:
        """If there was nothing left to train, the caller still gets all that the checkpoint holds."""
        if self._trainer.train_dataloader is not None:
            self._resume()

    def _resume(self) -> None:
        checkpoint, self.resumed = self.resumed, None
        if checkpoint is not None:
            self.engine.resume(checkpoint, after_losing_all=self._restarted)
            earlier, start_edits = section_of(checkpoint).get("start_edits", []), self.checkpointer.start_edits
            if self._restarted:
                start_edits.edits = earlier
            start_edits.make_again(earlier)
