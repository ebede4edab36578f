"""A replica: the user's trainer, wired to the quorum, running `fit`, `validate`, `test` or `predict`."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint

from lightning_ft.callbacks.snapshot import Snapshot
from lightning_ft.codec import Codec
from lightning_ft.healing.initial_sync import sync_initial_state
from lightning_ft.launch.entry import Briefing, flush_console
from lightning_ft.loop import evaluation, prediction, refusals, training
from lightning_ft.loop.boundary import Left, Stopped
from lightning_ft.loop.collectives import Collectives, Transcript
from lightning_ft.loop.context import Context, callbacks_of
from lightning_ft.loop.default_group import warn_when_asked
from lightning_ft.loop.fitting import Fitting
from lightning_ft.loop.handback import Handback
from lightning_ft.loop.leadership import Leadership, logger_pins
from lightning_ft.loop.loaders import Loaders
from lightning_ft.loop.metrics import sync_over_live_members
from lightning_ft.loop.policy import uses_ordered_reduction
from lightning_ft.loop.restoring import SHUFFLE_SEED
from lightning_ft.loop.state import Checkpoint, copy_containers, section_of
from lightning_ft.quorum.link import Link
from lightning_ft.quorum.member import Member
from lightning_ft.quorum.messages import Leaving, Started


@dataclass(frozen=True)
class FoundersNotes:
    """What joiners, and the supervisor after the loss of all replicas, need to know of the founders' set-up."""

    seed: int
    shuffle_seed: str | None
    transcript: Transcript
    snapshot_run: str | None
    snapshot_generation: int


def snapshot_callback(trainer: Trainer) -> Snapshot | None:
    # The real run must not resume from a `fast_dev_run`.
    if trainer.state.fn != TrainerFn.FITTING or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Snapshot)), None)


class Replica:
    def __init__(self, trainer: Trainer, briefing: Briefing, link: Link, seed: int, *, continues_logs: bool) -> None:
        self._handback = Handback(trainer)
        self._link = link
        self._briefing = briefing
        self._snapshot = snapshot_callback(trainer)
        settings, founder = briefing.settings, briefing.started is None
        member = Member(briefing.seat, link, briefing.store, Codec(briefing.key), settings, healed=founder)
        member.full_mesh = uses_ordered_reduction(settings.reduction, trainer.world_size)
        self.context = Context(trainer, member, link.vitals, settings, briefing.events, trainer.world_size, seed)
        notes: FoundersNotes | None = briefing.started.notes if briefing.started else None
        if notes:
            self._use_seeds(notes.seed, notes.shuffle_seed)
        self.collectives = Collectives(self.context, dict(notes.transcript) if notes else {})
        self.loaders = Loaders(self.context, self.collectives)
        self._leadership = Leadership(self.context, continues_logs=continues_logs or briefing.restart is not None)
        self.fitting: Fitting | None = None
        self._take_over_loops()
        self._take_over_connectors()
        sync_over_live_members(self.collectives)
        warn_when_asked()

    def run(self, function: Callable[[], Any]) -> None:
        member, result, stopped = self.context.member, None, False
        self.collectives.enter_stage("set-up")
        if member.healed:
            # The pre-barrier: the first view is the roll call, and this is a barrier over its gloo group.
            member.gather("the pre-barrier", lambda: None)
        self._leadership.adopt_pins(logger_pins(self.context.trainer))
        try:
            result = function()
            member.gather("the end of the run", lambda: None)
        except Stopped:
            self._leadership.flush("interrupted")
            stopped = True
        except Left as reason:
            self._leadership.flush("interrupted")
            flush_console()
            self._link.send(Leaving(str(reason)))
            return
        flush_console()
        member.linger(stopped=stopped, result=lambda: self._handback.pack(result))

    def load_checkpoint(self, load: Callable[..., Checkpoint], path: Any, options: dict[str, Any]) -> Checkpoint:
        restart = self._briefing.restart
        if restart and restart.checkpoint and "weights_only" in options:
            # This very run wrote the file, and its checksum holds.
            options = {**options, "weights_only": False}
        checkpoint = load(path, **options)
        if self.fitting is not None:
            self.fitting.resumed = _pl_migrate_checkpoint(copy_containers(checkpoint))
            if section := section_of(checkpoint):
                self._use_seeds(section["seed"], section["shuffle_seed"])
        return checkpoint

    def after_model_setup(self) -> None:
        context = self.context
        refusals.check_module(context.module)
        self._handback.check()
        # As under DDP, a stream's random numbers differ between ranks only if the user has seeded them so.
        self.loaders.stream_seed = torch.initial_seed()
        if self.fitting is not None:
            refusals.check_optimizers(context.trainer)
        if context.member.healed:
            tensors = dict(context.module.named_parameters()) | dict(context.module.named_buffers())
            report = sync_initial_state(context.member, tensors, context.settings.init_sync)
            if context.member.leads:
                context.event("init_sync", mode=context.settings.init_sync, bytes=report.bytes, to=report.receivers)
        if self.fitting is None:
            self._report_start()

    def _report_start(self) -> None:
        self.collectives.enter_stage(None)
        run, generation = (self._snapshot.run, self._snapshot.generation) if self._snapshot else (None, 0)
        seeds = (self.context.seed, os.environ.get(SHUFFLE_SEED))
        notes = FoundersNotes(*seeds, self.collectives.transcript, run, generation)
        self._link.send(Started(self.context.trainer.global_step, self.fitting is not None, notes))

    def _use_seeds(self, seed: int, shuffle_seed: str | None) -> None:
        self.context.seed = seed
        os.environ.pop(SHUFFLE_SEED, None)
        if shuffle_seed is not None:
            os.environ[SHUFFLE_SEED] = shuffle_seed

    def _take_over_loops(self) -> None:
        context, trainer = self.context, self.context.trainer
        if trainer.state.fn == TrainerFn.PREDICTING:
            prediction.take_over(trainer.predict_loop, context, self.collectives)
            return
        evaluation.take_over(trainer._evaluation_loop, context, self.collectives)
        if trainer.state.fn == TrainerFn.FITTING:
            restart = self._briefing.restart
            self.fitting = Fitting(
                context,
                self.collectives,
                self._leadership,
                self._snapshot,
                restarted=bool(restart and restart.checkpoint),
                on_started=self._report_start,
            )
            training.take_over(trainer.fit_loop, self.fitting)

    def _take_over_connectors(self) -> None:
        trainer, restart = self.context.trainer, self._briefing.restart

        def done_by_the_supervisor() -> None:
            pass

        vars(trainer._data_connector)["prepare_data"] = done_by_the_supervisor
        vars(trainer._callback_connector)["_attach_model_callbacks"] = done_by_the_supervisor
        # Lightning's handlers would end this replica in the middle of a step.
        vars(trainer._signal_connector)["register_signal_handlers"] = done_by_the_supervisor
        if not self.context.member.healed:
            # A joiner is healed from a peer, and the file that the run began with may be pruned by now.
            vars(trainer._checkpoint_connector)["_select_ckpt_path"] = lambda *_, **__: None
            trainer.num_sanity_val_steps = 0
        elif restart and restart.checkpoint:
            vars(trainer._checkpoint_connector)["_select_ckpt_path"] = lambda *_, **__: restart.checkpoint
