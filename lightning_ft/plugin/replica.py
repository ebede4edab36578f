"""A replica: the user's trainer, wired to the engine, running `fit`, `validate`, `test` or `predict`."""

import functools
import os
from collections.abc import Callable
from typing import Any, cast

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.migration.utils import _pl_migrate_checkpoint
from torch.distributed import Store

from lightning_ft.codec import Codec
from lightning_ft.codec.shards import local_of
from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.data.rank_reads import RankReads, WatchedEnviron
from lightning_ft.data.seeds import SHUFFLE_SEED, RandomState, Seeds
from lightning_ft.engine.exits import JoinedAtTheEnd, Left, Stopped
from lightning_ft.engine.initial_sync import sync_initial_state
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.lifecycle import stand_by, take_part
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Member
from lightning_ft.engine.policy import uses_ordered_reduction
from lightning_ft.engine.twins import twins_of
from lightning_ft.errors import UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.ipc.link import Link
from lightning_ft.ipc.messages import Started
from lightning_ft.membership.records import Start
from lightning_ft.membership.views import View
from lightning_ft.plugin import setup_record
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.plugin.collectives.default_group import install_default_group
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.collectives.routing import Routing
from lightning_ft.plugin.device_check import check_device, multiplies_rightly
from lightning_ft.plugin.evaluation import prediction, validation
from lightning_ft.plugin.failover.rank_zero import RankZeroFailover
from lightning_ft.plugin.launch import refusals
from lightning_ft.plugin.launch.handback import Handback
from lightning_ft.plugin.loaders import Loaders
from lightning_ft.plugin.metrics.torchmetrics_sync import sync_over_live_members
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.setup_record import Origins, SetupRecord
from lightning_ft.plugin.sharding.sizes import shards_its_model, sizes_of
from lightning_ft.plugin.sharding.worker import ShardedWorker, note_rank_read
from lightning_ft.plugin.state.checkpoint import copy_containers, section_of
from lightning_ft.plugin.state.reader import CheckpointReader
from lightning_ft.plugin.training import loops
from lightning_ft.plugin.training.fitting import Fitting
from lightning_ft.snapshots.format import Entry
from lightning_ft.supervisor.signals import run_agreed_handlers, run_last_handlers
from lightning_ft.supervisor.starting.files import OpenFiles
from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.group import Group


class Replica:
    """Wires the engine and the patches into the trainer that this process has inherited."""

    def __init__(
        self,
        trainer: Trainer,
        config: ReplicaConfig,
        link: Link,
        files: OpenFiles,
        handback: Handback,
        origins: Origins,
        *,
        continues_logs: bool,
    ) -> None:
        """`origins`: this machine's, which count only if this replica is the first leader."""
        self._handback = handback
        self._link = link
        self._trainer = trainer
        self._config = config
        self._origins = origins
        self._seeds = Seeds(origins.seed)
        codec, settings = Codec(config.key), config.settings
        self._setup = setup = setup_record.read_setup(config, codec)
        self._shapes: setup_record.Shapes | None = None
        self._has_reported_start = False
        self._result: object = None
        self.member = Member(config, trainer.world_size, link, self._connect, codec, sizes_of(trainer).workers)
        self._log = ReplicaLog(config.events, self.member, lambda: trainer.global_step)
        device = trainer.strategy.root_device
        self._is_ordered = uses_ordered_reduction(settings, self.member.size // self.member.workers, device)
        self._backend = GradientBackend.choose(
            device, settings.process_group_backend, settings.pre_barrier_timeout, ordered=self._is_ordered
        )
        self.collectives = Collectives(trainer, self.member, self._log, dict(setup.transcript) if setup else {})
        link.around_handlers = self.collectives.aside
        self.worker = ShardedWorker(self.collectives, settings.start_timeout) if shards_its_model(trainer) else None
        self.loaders = Loaders(self.collectives, self._seeds, origins.seed)
        continues_logs |= config.restart is not None
        self.failover = RankZeroFailover(self.collectives, files, self._log, continues_logs=continues_logs)
        self.reader = CheckpointReader(trainer, config.key, self.collectives.aside)
        self.fitting = self._patch_loops()
        self._patch_connectors()
        sync_over_live_members(self.collectives)
        backend = "nccl" if self._backend.has_own_backend else "gloo"
        routing = Routing(self.collectives, self._backend)
        on_rank_read = note_rank_read if self.worker else RankReads.note
        install_default_group(self.member.slot, self.member.size, backend, codec, routing, on_rank_read, routing.linked)
        routing.let_the_leader_speak()
        if self.worker:
            routing.let_the_leader_gather()
        Patch.ENVIRON.change_class(os.environ, WatchedEnviron)

    def run(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        engine = self.fitting.engine if self.fitting else None
        # As in an evaluation, the others wait for as long as this replica gets on.
        on_progress = functools.partial(self.member.vitals.working_on, evaluating=True, batch=0, shard=0)
        self.member.result = lambda: self._handback.pack(
            self._result, self._origins.logger_pins, on_progress, self.worker.kept_at if self.worker else None
        )
        self._link.after_failure = functools.partial(stand_by, self.member, engine)
        take_part(self.member, lambda: self._work(function, arguments), self.failover.flush_files, engine)

    def _work(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        self.collectives.enter_stage(Collectives.SET_UP)
        try:
            self._check_device()
            self._agree_on_origins()
            self._handback.before_set_up()
            if self.worker:
                self.worker.set_up(self._origins.logger_pins.run, self._seeds.seed)
                self._agree_on_restart(arguments.get("ckpt_path"))
            self._result = function(**arguments)
            if self.worker and self.member.healed:
                self.worker.conclude()
        except JoinedAtTheEnd:
            self._trainer.strategy.teardown()
            self._trainer.state.status, self._trainer.state.stage = TrainerStatus.FINISHED, None
            raise
        except (Stopped, Left) as reason:
            self.failover.flush("interrupted", together=isinstance(reason, Stopped))
            raise
        except Exception:
            self.failover.flush_files()
            raise
        finally:
            run_last_handlers(self._link)
        if not self.member.healed:
            raise UnrelatedFailure("there was no training to join")
        self._report_start()

    def _check_device(self) -> None:
        """Founders try their links together, before the first step."""
        trainer, device = self._trainer, self._backend.device
        joins_sums = self.fitting is not None and not self.member.healed
        link = (lambda _: self._backend.try_alone()) if joins_sums else None
        check_device(device, trainer.accelerator.setup_device, multiplies_rightly, link)
        random_state = RandomState()
        check_device(device, cast(Any, trainer.strategy).device_check)
        random_state.restore()

    def _set_up_nccl(self) -> None:
        self.member.exchange("the set-up of NCCL", None)
        twins_of(self.member).run(self._backend.job())

    def _connect(self, view: View) -> Group:
        settings = self._config.settings
        return Group(
            lambda: cast(Store, StoreClient(view.store, settings.transport_timeout)),
            view.store_prefix,
            view.rank_of(self.member.slot),
            len(view.members),
            timeout=settings.transport_timeout,
            fast=settings.fast_rendezvous,
            full_mesh=self._is_ordered,
            host=self._config.address,
        )

    def _agree_on_origins(self) -> None:
        """For founders this is the pre-barrier: the first view is the roll call, and here its gloo group meets."""
        own = self._origins
        self._origins = self._setup.origins if self._setup else self.member.ask_leader("the pre-barrier", lambda: own)
        self.collectives.began_whole = len(self.member.live) == self.member.size
        self._use_seeds(self._origins.seed, self._origins.shuffle_seed)
        self.failover.adopt_pins(self._origins.logger_pins)

    def _agree_on_restart(self, ckpt_path: object) -> None:
        """Sharded replicas need all their machines. One may have looked just before a snapshot was published."""
        if self.member.healed and self.fitting:
            restart = self._config.restart
            if not (restart and restart.checkpoint):
                entry = Entry.at(str(ckpt_path))
                restart = Restart.at(entry) if entry else None
            own = (restart.recency, restart.checkpoint) if restart else None
            found = self.member.gather("the newest snapshot", lambda: own)
            if (newest := max(filter(None, found.values()), default=None)) and not (own and own[0] == newest[0]):
                Patch.CKPT_PATH.replace(lambda *_, **__: newest[1], on=self._trainer._checkpoint_connector)

    def start_from(self, checkpoint: Checkpoint) -> None:
        # Loading may reshape the model, and a joiner is compared before it has loaded anything.
        self._shapes = self._shapes or setup_record.shapes_of(self._trainer.lightning_module)
        if self.fitting is not None:
            restarted = bool(self._config.restart and self._config.restart.checkpoint)
            self.fitting.checkpointer.resumption.before_loading(checkpoint, after_losing_all=restarted)
            self.fitting.resumed = _pl_migrate_checkpoint(copy_containers(checkpoint))
            if section := section_of(checkpoint):
                self._use_seeds(section["seed"], section["shuffle_seed"])

    def after_model_setup(self) -> None:
        module, member, mode = self._trainer.lightning_module, self.member, self._config.settings.init_sync
        refusals.check_module(module)
        self._handback.check()
        self._handback.set_up.after_set_up(functools.partial(self.collectives.gather, "what set-up has made"))
        self._shapes = self._shapes or setup_record.shapes_of(module)
        if self._setup is not None:
            setup_record.check_model(self._setup.shapes, self._shapes)
        # As under DDP, a stream's random numbers differ between ranks only if the user has seeded them so.
        self.loaders.stream_seed = torch.initial_seed()
        if self.fitting is not None:
            refusals.check_optimizers(self._trainer)
            self.fitting.checkpointer.resumption.after_set_up()
        if member.healed:
            if self.fitting is not None and self._backend.has_own_backend:
                member.gather("the set-up of NCCL", self._set_up_nccl)
            weights = {name: local_of(each) for name, each in (*module.named_parameters(), *module.named_buffers())}
            report = sync_initial_state(member, weights, mode)
            if self.worker:
                self.worker.after_initial_sync()
            if member.leads:
                self._log.event("init_sync", step=self._first_step, mode=mode, bytes=report.bytes, to=report.receivers)
        if self.fitting is None:
            self._report_start()
        else:
            self.fitting.trainable.own_state.after_set_up()

    @property
    def _first_step(self) -> int:
        """Lightning has yet to load a checkpoint's progress."""
        return int(self._trainer._checkpoint_connector._loaded_checkpoint.get("global_step", self._trainer.global_step))

    def _report_start(self) -> None:
        if self._has_reported_start:
            return
        self._has_reported_start = True
        self.collectives.enter_stage(None)
        origins = Origins(self._seeds.seed, os.environ.get(SHUFFLE_SEED), self._origins.logger_pins)
        data = self.fitting.describe_data() if self.fitting else None
        setup = self._setup or SetupRecord(origins, self.collectives.transcript, self._shapes or {}, data)
        snapshot, step = snapshot_callback(self._trainer), self._trainer.global_step
        start = Start(step, snapshot.run, snapshot.generation) if snapshot else Start(step)
        self.member.tell_supervisor(Started(start, self.member.codec.dumps(setup)))

    def _use_seeds(self, seed: int, shuffle_seed: str | None) -> None:
        self._seeds.seed = seed
        os.environ.pop(SHUFFLE_SEED, None)
        if shuffle_seed is not None:
            os.environ[SHUFFLE_SEED] = shuffle_seed

    def _patch_loops(self) -> Fitting | None:
        trainer, seeds, collectives = self._trainer, self._seeds, self.collectives
        if trainer.state.fn == TrainerFn.PREDICTING:
            prediction.install(trainer.predict_loop, seeds, collectives)
            return None
        validation.install(trainer._evaluation_loop, seeds, collectives)
        if trainer.state.fn != TrainerFn.FITTING:
            return None
        fitting = Fitting(self._config, collectives, seeds, self._log, self._backend)
        fitting.setup, fitting.on_started = self._setup, self._report_start
        fitting.on_boundary = self._between_steps
        fitting.checkpointer.resumption.review = self.reader.review
        loops.install(trainer.fit_loop, fitting)
        return fitting

    def _between_steps(self) -> None:
        self.failover.between_steps()
        run_agreed_handlers(self._link, self.member.signals)

    def _patch_connectors(self) -> None:
        trainer, restart = self._trainer, self._config.restart
        Patch.PREPARE_DATA.replace(lambda: None, on=trainer._data_connector)
        Patch.CALLBACKS.replace(lambda: None, on=trainer._callback_connector)
        Patch.SIGNALS.replace(lambda: None, on=trainer._signal_connector)
        if not self.member.healed:
            # A joiner is healed from a peer, and the file that the run began with may be pruned by now.
            Patch.CKPT_PATH.replace(lambda *_, **__: None, on=trainer._checkpoint_connector)
            trainer.num_sanity_val_steps = 0
        elif restart and restart.checkpoint:
            Patch.CKPT_PATH.replace(lambda *_, **__: restart.checkpoint, on=trainer._checkpoint_connector)
