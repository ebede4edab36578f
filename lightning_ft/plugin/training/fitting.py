"""One replica's course through `fit`: how it starts or joins, and how it ends."""

from collections.abc import Callable

from lightning.pytorch.utilities import CombinedLoader

from lightning_ft.engine.boundary import Boundary
from lightning_ft.engine.policy import Policy
from lightning_ft.engine.snapshotting import Snapshots
from lightning_ft.engine.step import Steps
from lightning_ft.plugin import setup_record
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context
from lightning_ft.plugin.failover.rank_zero import RankZeroFailover
from lightning_ft.plugin.loaders import Source
from lightning_ft.plugin.metrics.logged_values import SharedResults
from lightning_ft.plugin.state.checkpoint import Checkpoint, section_of
from lightning_ft.plugin.state.progress import clear_restart_flags, settle_progress
from lightning_ft.plugin.state.restoring import Restorer
from lightning_ft.plugin.training import abandoning
from lightning_ft.plugin.training.feed import TrainingFeed
from lightning_ft.transport.digests import digest


class Fitting:
    def __init__(
        self,
        context: Context,
        collectives: Collectives,
        failover: RankZeroFailover,
        snapshot: Snapshot | None,
        *,
        setup: setup_record.SetupRecord | None,
        restarted: bool,
        on_started: Callable[[], None],
    ) -> None:
        self.context = context
        self.collectives = collectives
        self.results = SharedResults(True, context, collectives)
        self.policy = Policy(context)
        self.steps = Steps(context, collectives, self.results, self.policy)
        self.restorer = Restorer(context, collectives, self.results, self.policy, self.steps)
        self.resumed: Checkpoint | None = None
        """The checkpoint that a founder starts from, until it is restored."""
        self._snapshots = Snapshots(context, snapshot) if snapshot else None
        self._boundary = Boundary(context, self.restorer, self.steps, self._snapshots)
        self.start_edits = self._boundary.start_edits
        self._failover = failover
        self._setup = setup
        self._at_boundary = False
        self._restarted = restarted
        self._on_started = on_started
        self._started = False

    def use_loaders(self, combined: CombinedLoader, sources: list[Source]) -> None:
        self.steps.feed = TrainingFeed(self.context, combined, sources)
        if obstacle := self.steps.feed.obstacle:
            self.policy.rule_out_takeover(obstacle, announce=self._started)

    def describe_data(self) -> str | None:
        trainer = self.context.trainer
        if trainer.reload_dataloaders_every_n_epochs or not hasattr(self.steps, "feed") or self.steps.feed.has_streams:  # type: ignore[attr-defined]
            return None
        return f"datasets of {self.steps.feed.dataset_lengths} samples in batches of {self.steps.feed.batch_size}"

    def before_loops(self) -> None:
        trainer = self.context.trainer
        if not self.context.module.automatic_optimization:
            self.policy.rule_out_takeover("manual optimisation")
        clear_restart_flags(trainer.fit_loop)
        if self.resumed is not None:
            settle_progress(trainer)
            section = section_of(self.resumed)
            # As in Lightning, a user who resumes a run that had stopped early wants it to go on.
            trainer.should_stop |= section.get("should_stop", False) and (self._restarted or not section["final"])

    def start(self) -> None:
        """After `on_train_start`. A joiner is healed here, so that nobody waits while it sets up."""
        context = self.context
        self.collectives.enter_stage(None)
        if self._setup is not None:
            setup_record.check_data(self._setup.data, self.describe_data())
            self._started = self._at_boundary = True
            self._boundary.join()
            self._on_started()
            return
        resumes = self.resumed is not None
        self._resume()
        if self._snapshots:
            self._snapshots.begin()
        if context.member.codec.runs_no_code:
            # Now, rather than when the first replica is lost.
            with self.collectives.replaying():
                context.member.codec.check(self.restorer.for_peer(), name="checkpoint")
        # Each has loaded its own machine's file, over whatever the initial sync had sent.
        weights = digest(context.module.parameters()) if resumes else None
        own = (context.trainer.global_step, context.trainer.current_epoch, weights)
        setup_record.check_same_start(context.member.gather("the start of training", lambda: own))
        context.announce(f"fault tolerance: {context.size} replicas; {self.policy.describe()}")
        if not self._snapshots:
            context.announce("there is no Snapshot callback, so the run cannot survive the loss of all its replicas")
        context.vitals.step = context.trainer.global_step
        self._started = True
        self._on_started()

    def between_steps(self) -> None:
        self._at_boundary = True
        self._boundary.cross()
        self._at_boundary = False
        self._failover.between_steps()

    def abandon(self) -> bool:
        """Returns whether the last committed step is saved."""
        if not (self._snapshots and self._started):
            return False
        parts = (self.context, self.collectives, self.steps, self.restorer, self._snapshots)
        return abandoning.save_last_commit(*parts, start_edits=self.start_edits.edits, at_boundary=self._at_boundary)

    def heal_at_the_end(self) -> None:
        with self.collectives.replaying():
            self._boundary.heal_at_the_end()

    def finish(self) -> None:
        self._at_boundary = True
        self._boundary.finish()
        if self.steps.dropped:
            self.context.announce(f"{self.steps.dropped} batches of lost replicas were dropped; see the event log")

    def after_loops(self) -> None:
        """If there was nothing left to train, the caller still gets all that the checkpoint holds."""
        if not self._started and self.context.trainer.train_dataloader is not None:
            self._resume()

    def _resume(self) -> None:
        checkpoint, self.resumed = self.resumed, None
        if checkpoint is not None:
            self.restorer.restore(checkpoint)
            if self._restarted and (health := section_of(checkpoint).get("health")):
                self._boundary.health.load_state_dict(health, lost=self.context.size)
            earlier = section_of(checkpoint).get("start_edits", [])
            if self._restarted:
                self.start_edits.edits = earlier
            self.start_edits.make_again(earlier)
            cut_short = section_of(checkpoint).get(abandoning.CUT_SHORT) and abandoning.CUT_SHORT_NOTICE
            for notice in filter(None, (self.restorer.lapsed_promises(checkpoint), cut_short)):
                self.context.announce(f"step {self.context.trainer.global_step}: {notice}")
