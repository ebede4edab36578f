"""One replica's course through `fit`: how Lightning's trainer starts, resumes or joins the engine's training."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.utilities import CombinedLoader

from lightning_ft.data.rank_reads import RankReads
from lightning_ft.data.seeds import Seeds
from lightning_ft.engine.exits import Abandoned, Left, Stopped
from lightning_ft.engine.finite import FiniteWeights
from lightning_ft.engine.interfaces import Checkpoint, Phase
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.policy import Policy, Trait
from lightning_ft.engine.training import Training
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.accessors import callbacks_of, snapshot_callback
from lightning_ft.plugin.collectives.live_members import Call, Collectives
from lightning_ft.plugin.evaluation import validation
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.setup_record import SetupRecord, check_data
from lightning_ft.plugin.sharding import fsdp
from lightning_ft.plugin.state.checkpoint import section_of
from lightning_ft.plugin.state.checkpointer import Checkpointer, entry_of
from lightning_ft.plugin.state.progress import clear_restart_flags, settle_progress, validates_within_step
from lightning_ft.plugin.training.feed import TrainingFeed
from lightning_ft.plugin.training.steering import watching_validation
from lightning_ft.plugin.training.trainable import LightningTrainable
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.digests import fingerprint
from lightning_ft.transport.memory import keep_freed_pages

_AFTER_TRAINING = ("on_train_end", "on_fit_end", "teardown")


class Fitting:
    """Builds the engine around a trainer, and gets both to the first step."""

    def __init__(
        self, config: ReplicaConfig, collectives: Collectives, seeds: Seeds, log: ReplicaLog, backend: GradientBackend
    ) -> None:
        settings, trainer, member = config.settings, collectives.trainer, collectives.member
        self._policy = Policy(settings, member.size, backend.device, member.workers)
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
        self._backend = backend
        self._vitals = member.vitals
        self._restarted = bool(config.restart and config.restart.checkpoint)
        self.setup: SetupRecord | None = None
        """What a joiner has instead."""
        self.on_started: Callable[[], None] = lambda: None
        self.on_boundary: Callable[[], None] = lambda: None
        self._log_health_with_steps()
        collectives.on_call, collectives.on_scores = self._note_call, self._close_validation
        collectives.on_leader_asked = self._note_who_leads_is_read
        collectives.on_shortfall = lambda cause: self._policy.note(Trait.INEXACT, cause)

    def use_loaders(self, combined: CombinedLoader, sources: list[Source]) -> None:
        self.trainable.feed = feed = TrainingFeed(self.collectives, self.seeds, self._log, combined, sources)
        if feed.obstacle:
            self._policy.note(Trait.UNSHARED, feed.obstacle)

    def describe_data(self) -> str | None:
        feed = getattr(self.trainable, "feed", None)
        if self._trainer.reload_dataloaders_every_n_epochs or feed is None or feed.has_streams:  # type: ignore[attr-defined]
            return None
        return f"datasets of {feed.dataset_lengths} samples in batches of {feed.batch_size}"

    def before_loops(self) -> None:
        trainer = self._trainer
        if self.trainable.is_manual:
            self._policy.note(Trait.UNSHARED, "manual optimisation")
        clear_restart_flags(trainer.fit_loop)
        if self.resumed is not None:
            settle_progress(trainer)
            section = section_of(self.resumed)
            self.checkpointer.entry = entry_of(section)
            trainer.should_stop |= section.get("should_stop", False)

    def start(self) -> None:
        """After `on_train_start`. A joiner is healed here, so that nobody waits while it sets up."""
        if self.setup is None:
            self.collectives.share_records()
        self.collectives.enter_stage(None)
        fsdp.reshard(self._trainer)
        self.trainable.own_state.begin()
        self.checkpointer.finite = FiniteWeights(self._trainer.lightning_module)
        self.checkpointer.first_optimizers = [type(each).__name__ for each in self._trainer.optimizers]
        if self.setup is None:
            self._compare_attributes()
            self._resume()
            self._survey_validation()
            self.engine.found()
            if snapshot_callback(self._trainer):
                # To learn now whether snapshots will load again. A hook may fail on a run that has had no step.
                with self.checkpointer.alone(), suppress(Exception):
                    self.checkpointer.save()
        else:
            check_data(self.setup.data, self.describe_data())
            self.engine.join()
        keep_freed_pages()
        self.collectives.is_training = True
        self.on_started()

    def begin(self, phase: Phase) -> None:
        self.checkpointer.entry, self.checkpointer.in_epoch = None, False
        fsdp.reshard(self._trainer)
        # Programs often take up a habit with some epoch.
        is_first = self._trainer.fit_loop.epoch_loop.batch_progress.current.ready == 0
        self.engine.begin(phase, watched=is_first or (phase is Phase.STEP and validates_within_step(self._trainer)))

    def repeat(self, work: Callable[[], None]) -> None:
        """Runs `work`, which begins and closes phases, again each time that one of them is lost."""
        while True:
            try:
                work()
                return
            except (Stopped, Left, Abandoned):
                raise
            except BaseException:
                if not self.engine.is_lost:
                    raise
            phase = self.trainable.phases.current
            self.engine.take_back()
            self.checkpointer.go_back_to(phase)

    @contextmanager
    def timing_steps(self) -> Iterator[None]:
        """A kernel that hangs shows at the next wait for the device, which must not be left to untimed code."""
        with self._vitals.timing(True):
            yield
            self._backend.await_own_kernels()

    @contextmanager
    def validating(self) -> Iterator[None]:
        self._backend.await_own_kernels()  # As in `timing_steps`.
        with self._vitals.timing(False), self._validating():
            yield

    @contextmanager
    def _validating(self) -> Iterator[None]:
        trainer, trainable = self._trainer, self.trainable
        watching = watching_validation(self.collectives, trainable.own_state, trainable.watch)
        if trainer.sanity_checking:
            with trainable.own_state.sanity_checking(), watching:
                yield
        elif trainable.phases.current is Phase.STEP:
            with self.engine.validating(), trainable.phases.paused(), trainable.with_agreed_buffers(), watching:
                yield
        else:
            trainer.training = True  # for whatever is saved at the boundary
            self.begin(Phase.VALIDATION)
            trainer.validating = True
            with self.engine.validating(), watching:
                yield
            self._close_validation()

    def between_steps(self) -> None:
        self.begin(Phase.STEP)
        self.trainable.before_step()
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

    def _close_validation(self) -> None:
        if self.trainable.phases.current is Phase.VALIDATION:
            self.trainable.step.confirm()

    def _note_call(self, call: Call) -> None:
        """Of a collective in a hook or an evaluation step."""
        trainer, collectives, phases = self._trainer, self.collectives, self.trainable.phases
        if trainer.lightning_module._current_fx_name in _AFTER_TRAINING or (trainer.training and collectives.guard):
            return
        if not (collectives.is_training or trainer.sanity_checking):
            return
        self.trainable.own_state.note_collective(call.hook)
        reason = f"{call.purpose} needs every replica"
        if self.trainable.is_past_update and not self.trainable.step.awaits_update:
            self._policy.note(Trait.LATE, reason)
        if call.source is not None:
            self._policy.note(Trait.LISTENS, reason)
        (phases.note if trainer.training else self._policy.note)(Trait.TALKS, reason)

    def _note_who_leads_is_read(self) -> None:
        RankReads.note()
        leader = self.collectives.member.view.leader
        if leader and self._trainer.training:
            self._policy.note(Trait.INEXACT, f"training_step reads is_global_zero, which has moved to rank {leader}")

    def _compare_attributes(self) -> None:
        """Set-up may have left something that depends on the rank."""
        state, member = self.trainable.own_state, self.collectives.member
        own = state.fingerprints()
        summary = fingerprint(own)
        summaries = member.gather("the digest of the attributes", lambda: summary)
        if len({(slot % member.workers, each) for slot, each in summaries.items()}) == member.workers:
            return
        prints = member.gather("the attributes' digests", lambda: own)
        firsts = {slot % member.workers: prints[slot] for slot in reversed(prints)}
        names = sorted(
            n for slot, each in prints.items() for n, _ in each.items() ^ firsts[slot % member.workers].items()
        )
        state.keep_track_of(names)
        self._policy.note(Trait.RANKED, f"{names[0]} differs between the replicas")

    def _survey_validation(self) -> None:
        on_call, self.collectives.on_call = self.collectives.on_call, self._note_need
        validation.survey(self._trainer.fit_loop.epoch_loop.val_loop)
        self.collectives.on_call = on_call

    def _note_need(self, call: Call) -> None:
        self._policy.note(Trait.TALKS, f"{call.purpose} needs every replica")

    def _resume(self) -> None:
        checkpoint, self.resumed = self.resumed, None
        if checkpoint is not None:
            self.engine.resume(checkpoint, after_losing_all=self._restarted)
            self.collectives.has_just_resumed = True
            earlier, start_edits = section_of(checkpoint).get("start_edits", []), self.checkpointer.start_edits
            if self._restarted:
                start_edits.edits = earlier
            start_edits.make_again(earlier)
            self.checkpointer.resumption.report(checkpoint, self.trainable.feed)

    def _log_health_with_steps(self) -> None:
        """In the rows of training steps, so that a log has as many as it would under ddp, if the user logs any."""
        connector: Any = self._trainer._logger_connector
        log_step, log_row = connector.update_train_step_metrics, connector.log_metrics

        def log_row_with_ours(metrics: dict[str, Any], step: int | None = None) -> None:
            log_row(metrics | self.engine.health.metrics(), step)

        Patch.STEP_ROW.replace(Patch.LOG_ROW.replaced(log_row_with_ours, on=connector)(log_step), on=connector)
