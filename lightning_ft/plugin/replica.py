"""A replica: the user's trainer, wired to the quorum, running `fit`, `validate`, `test` or `predict`."""

import os
from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.distributed import Store

from lightning_ft.codec import Codec
from lightning_ft.coordinator.rendezvous import Rendezvous
from lightning_ft.engine.boundary import JoinedAtTheEnd, Left, Stopped
from lightning_ft.engine.initial_sync import sync_initial_state
from lightning_ft.engine.member import Abandoned, Member
from lightning_ft.engine.policy import uses_ordered_reduction
from lightning_ft.errors import UnrelatedFailure
from lightning_ft.events import flush_console
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.link import Link
from lightning_ft.ipc.messages import Leaving, Started
from lightning_ft.membership.records import Start
from lightning_ft.membership.views import View
from lightning_ft.plugin import setup_record
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.collectives.default_group import stand_in_for_default_group
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.context import Context, callbacks_of
from lightning_ft.plugin.evaluation import prediction, validation
from lightning_ft.plugin.failover.rank_zero import RankZeroFailover, logger_pins
from lightning_ft.plugin.launch import refusals
from lightning_ft.plugin.launch.handback import Handback
from lightning_ft.plugin.loaders import Loaders
from lightning_ft.plugin.metrics.torchmetrics_sync import sync_over_live_members
from lightning_ft.plugin.setup_record import SetupRecord
from lightning_ft.plugin.state.checkpoint import Checkpoint, copy_containers, section_of
from lightning_ft.plugin.state.restoring import SHUFFLE_SEED
from lightning_ft.plugin.training import loops
from lightning_ft.plugin.training.fitting import Fitting
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.group import Group


def snapshot_callback(trainer: Trainer) -> Snapshot | None:
    # The real run must not resume from a `fast_dev_run`.
    if trainer.state.fn != TrainerFn.FITTING or trainer.fast_dev_run:  # type: ignore[attr-defined]
        return None
    return next((callback for callback in callbacks_of(trainer) if isinstance(callback, Snapshot)), None)


class Replica:
    def __init__(self, trainer: Trainer, config: ReplicaConfig, link: Link, seed: int, *, continues_logs: bool) -> None:
        self._handback = Handback(trainer)
        self._link = link
        self._config = config
        self._snapshot = snapshot_callback(trainer)
        codec = Codec(config.key)
        self._setup = setup = setup_record.read_setup(config, codec)
        self._shapes: setup_record.Shapes | None = None
        self._has_reported_start = False
        member = Member(config.replica_id, link, self._connect, codec, healed=setup is None)
        settings, device = config.settings, trainer.strategy.root_device
        gradient_backend = GradientBackend.choose(device, settings.process_group_backend, settings.pre_barrier_timeout)
        self.context = Context(
            trainer, member, link.vitals, settings, config.events, trainer.world_size, seed, gradient_backend
        )
        self.collectives = Collectives(self.context, dict(setup.transcript) if setup else {})
        self.loaders = Loaders(self.context, self.collectives)
        self._failover = RankZeroFailover(self.context, continues_logs=continues_logs or config.restart is not None)
        self.fitting: Fitting | None = None
        self._take_over_loops()
        self._take_over_connectors()
        sync_over_live_members(self.collectives)
        stand_in_for_default_group()

    def run(self, function: Callable[[], Any]) -> None:
        member, result, stopped = self.context.member, None, False
        self.collectives.enter_stage("set-up")
        try:
            self._agree_on_origins()
            result = function()
            if not member.healed:
                raise UnrelatedFailure("there was no training to join")
            self._report_start()
            member.gather("the end of the run", lambda: None)
        except JoinedAtTheEnd:
            self._close_trainer()
        except Stopped:
            self._failover.flush("interrupted")
            stopped = True
        except Abandoned:
            if self.fitting is None or not self.fitting.abandon():
                self._link.send(Leaving("it could not save the last step"))  # Another may be able to.
                return
            stopped = True
        except Left as reason:
            self._failover.flush("interrupted")
            flush_console()
            self._link.send(Leaving(str(reason)))
            return
        flush_console()
        member.linger(stopped=stopped, result=lambda: self._handback.pack(result), heal=self._heal_at_the_end)

    def _connect(self, view: View) -> Group:
        settings = self._config.settings
        return Group(
            lambda: cast(Store, Rendezvous(view.store, settings.transport_timeout)),
            view.store_prefix,
            view.rank_of(self.context.slot),
            len(view.members),
            timeout=settings.transport_timeout,
            fast=settings.fast_rendezvous,
            full_mesh=uses_ordered_reduction(self.context.trainer, settings),
            host=self._config.address,
        )

    def _agree_on_origins(self) -> None:
        """For founders this is the pre-barrier: the first view is the roll call, and here its gloo group meets."""
        member = self.context.member
        if self._setup is None:
            own = self._origins()
            offers = member.gather("the pre-barrier", lambda: own if member.leads else None)
            origins = next(offer for offer in offers.values() if offer is not None)
        else:
            origins = self._setup.origins
        self._use_seeds(origins.seed, origins.shuffle_seed)
        self._failover.adopt_pins(origins.logger_pins)

    def _origins(self) -> setup_record.Origins:
        return setup_record.Origins(self.context.seed, os.environ.get(SHUFFLE_SEED), logger_pins(self.context.trainer))

    def _heal_at_the_end(self) -> None:
        if self.fitting is not None:
            self.fitting.heal_at_the_end()

    def _close_trainer(self) -> None:
        trainer = self.context.trainer
        trainer.strategy.teardown()
        trainer.state.status, trainer.state.stage = TrainerStatus.FINISHED, None

    def load_checkpoint(self, load: Callable[..., Checkpoint], path: Any, options: dict[str, Any]) -> Checkpoint:
        restart = self._config.restart
        if restart and restart.checkpoint and options.get("weights_only", True) is None:
            # This very run wrote the file, and its checksum holds.
            options = {**options, "weights_only": False}
        # Loading may reshape the model, and a joiner is compared before it has loaded anything.
        self._shapes = self._shapes or setup_record.shapes_of(self.context.module)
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
        self._shapes = self._shapes or setup_record.shapes_of(context.module)
        if self._setup is not None:
            setup_record.check_model(self._setup.shapes, self._shapes)
        # As under DDP, a stream's random numbers differ between ranks only if the user has seeded them so.
        self.loaders.stream_seed = torch.initial_seed()
        if self.fitting is not None:
            refusals.check_optimizers(context.trainer)
        if context.member.healed:
            if self.fitting is not None and context.gradient_backend.has_own_backend:
                context.member.gather("the set-up of NCCL", lambda: context.member.run(context.gradient_backend.job()))
            tensors = dict(context.module.named_parameters()) | dict(context.module.named_buffers())
            report = sync_initial_state(context.member, tensors, context.settings.init_sync)
            if context.member.leads:
                context.event("init_sync", mode=context.settings.init_sync, bytes=report.bytes, to=report.receivers)
        if self.fitting is None:
            self._report_start()

    def _report_start(self) -> None:
        if self._has_reported_start:
            return
        self._has_reported_start = True
        self.collectives.enter_stage(None)
        data = self.fitting.describe_data() if self.fitting else None
        setup = self._setup or SetupRecord(self._origins(), self.collectives.transcript, self._shapes or {}, data)
        run, generation = (self._snapshot.run, self._snapshot.generation) if self._snapshot else (None, 0)
        start = Start(self.context.trainer.global_step, run, generation)
        self._link.send(Started(start, self.context.member.codec.dumps(setup)))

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
        validation.take_over(trainer._evaluation_loop, context, self.collectives)
        if trainer.state.fn == TrainerFn.FITTING:
            restart = self._config.restart
            self.fitting = Fitting(
                context,
                self.collectives,
                self._failover,
                self._snapshot,
                setup=self._setup,
                restarted=bool(restart and restart.checkpoint),
                on_started=self._report_start,
            )
            loops.take_over(trainer.fit_loop, self.fitting)

    def _take_over_connectors(self) -> None:
        trainer, restart = self.context.trainer, self._config.restart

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
