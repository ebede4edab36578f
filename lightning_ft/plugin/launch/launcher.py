"""Turns the process that calls `fit`, `validate`, `test` or `predict` into the supervisor of its replicas."""

import dataclasses
import functools
import importlib
import inspect
import os
import sys
from collections import deque
from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.connectors.logger_connector.result import _Metadata, _ResultMetric
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_ft.data.seeds import SHUFFLE_SEED
from lightning_ft.errors import ConfigurationError, FaultToleranceError, PreBarrierTimeout, ReplicaFailed, TurnedAway
from lightning_ft.events import EventLog, say
from lightning_ft.ipc.config import Restart
from lightning_ft.membership.client import CallIsOver
from lightning_ft.membership.sealing import Sealer
from lightning_ft.plugin.accessors import callbacks_of, set_logging_rank, snapshot_callback
from lightning_ft.plugin.failover.rank_zero import pinned_loggers
from lightning_ft.plugin.launch import handback, refusals, reruns
from lightning_ft.plugin.launch.cluster import placement_of
from lightning_ft.plugin.launch.folder_lease import holding_the_folder
from lightning_ft.plugin.launch.job import Briefing, Job, TorchSettings, assignment_for
from lightning_ft.plugin.metrics.torchmetrics_sync import look_for_metrics_ahead
from lightning_ft.plugin.namespaces import refuse_mixed_objects
from lightning_ft.plugin.patches import check_patches
from lightning_ft.plugin.rehearsal import staging
from lightning_ft.plugin.setup_record import Origins
from lightning_ft.plugin.sharding import kept
from lightning_ft.plugin.sharding.sizes import shards_its_model
from lightning_ft.rehearsal.stage import Stage
from lightning_ft.settings import Settings
from lightning_ft.supervisor.calls import Assignment, Calls, Finish, calls_with, read_token
from lightning_ft.supervisor.placement import Placement
from lightning_ft.supervisor.signals import forwarded_to
from lightning_ft.supervisor.starting.forks import Forks, cuda_has_started
from lightning_ft.supervisor.starting.history import HISTORY, Call, Outcome
from lightning_ft.supervisor.starting.interpreters import Interpreters
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.supervisor.starting.starter import Starter
from lightning_ft.supervisor.supervisor import Supervisor
from lightning_ft.supervisor.system import System

_FOR_SHARDING = ("torch.distributed.fsdp", "torch.distributed.tensor.parallel", "lightning_ft.snapshots.parts_writer")


class Launcher(_Launcher):
    """What Lightning calls to start a strategy's processes. It returns when they have ended."""

    def __init__(self, settings: Settings, coordinator: str | None, interface: str | None) -> None:
        self._settings = settings
        self._coordinator = coordinator
        self._interface = interface
        self._has_launched = False
        self._salvaged: deque[bytes] | None = None
        self.is_behind = False
        """Whether replicas have trained on, and this process has not been given their state."""

    @property
    @override
    def is_interactive_compatible(self) -> bool:
        return True

    @override
    def kill(self, signum: Any) -> None:
        """The supervisor handles signals itself."""

    @override
    def launch(self, function: Callable[..., Any], *args: Any, trainer: Trainer | None = None, **kwargs: Any) -> Any:
        if trainer is None or vars(trainer.strategy).get("_replica") is not None:
            raise ConfigurationError(
                "A trainer's fit, validate, test or predict cannot be called from one of its own hooks. "
                "Call it after the current one has returned."
            )
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        refuse_mixed_objects(trainer, [*callbacks_of(trainer), *trainer.loggers, *arguments.values()])
        _prepare(trainer, arguments)
        check_patches(_parts_of(trainer))
        refusals.check_trainer(trainer, self._settings)
        kept.check_within_reach(trainer, arguments.get("ckpt_path"))
        if stage := Stage.of_this_process():
            staging.prepare(trainer, arguments, self._settings, stage)
            # A rehearsal must not join the user's run, and has every replica from the first step.
            self._coordinator, self._settings = None, dataclasses.replace(self._settings, initial_replicas=None)
        call = HISTORY.next_call(TrainerFn(trainer.state.fn).value)
        HISTORY.outcomes[call] = Outcome()
        if Rerun.current is not None:
            return reruns.pass_or_serve(Rerun.current, call, trainer, function, arguments)
        with HISTORY.noting_failure(call):
            placement = self._place(trainer)
            with holding_the_folder(trainer, placement, arguments):
                return self._launch(call, trainer, function, arguments, placement)

    def _launch(
        self,
        call: Call,
        trainer: Trainer,
        function: Callable[..., Any],
        arguments: dict[str, Any],
        placement: Placement,
    ) -> Any:
        calls = Calls() if placement.url is None else calls_with(self._coordinator)
        assignment = assignment_for(trainer, placement, self._settings, calls, arguments.get("ckpt_path"))
        sealer = Sealer(None if placement.url is None else read_token())
        events = EventLog.create(trainer.default_root_dir)
        # Here, it runs once, ends before any replica's `setup`, and is under no replica's deadline.
        trainer._data_connector.prepare_data()
        for name in _FOR_SHARDING if shards_its_model(trainer) else ():
            importlib.import_module(name)  # once, and not in each fork
        if assignment.spec.fitting:
            # The first optimizer imports this, which would cost every replacement a second or two.
            importlib.import_module("torch._dynamo")
            if placement.hosts_coordinator or (placement.url and not placement.external and placement.node == 0):
                say("the coordinator runs on this machine, so a replica that is lost while this machine is away cannot "
                    "be replaced; pass `coordinator` to survive the loss of any machine")  # fmt: skip

        continues_logs, self._has_launched = self._has_launched or bool(arguments.get("ckpt_path")), True
        start = _describe_start(trainer, arguments.get("ckpt_path"))
        with pinned_loggers(trainer, creates=assignment.node == 0) as pins:
            origins = Origins(torch.initial_seed(), os.environ.get(SHUFFLE_SEED), pins)
            settings = TorchSettings(trainer.num_devices)
            job = Job(
                trainer,
                function,
                arguments,
                Briefing(placement, settings, origins, continues_logs),
            )
            starter, self.is_behind = self._starter(call, job), True
            try:
                with closing(starter):
                    supervise = functools.partial(self._supervise, job, starter, events, sealer, start)
                    result = _see_through(supervise, placement, assignment, calls)
            except BaseException as error:
                _add_caveat(error, starter.caveat)
                if self._salvaged is not None and not shards_its_model(trainer):
                    with suppress(Exception):  # The run's own error says more, and nothing is then saved.
                        self._take_back(call, job, self._salvaged)
                raise
            return self._take_back(call, job, result)

    def _take_back(self, call: Call, job: Job, parts: deque[bytes]) -> Any:
        if self._may_run_again(job.trainer.strategy.root_device):
            HISTORY.keep(call, parts)
        again = HISTORY.outcomes[call].offset is not None
        result = handback.unpack(job.trainer, job.arguments, (parts.popleft() for _ in range(len(parts))), again=again)
        self.is_behind, self._salvaged = False, None
        return result

    def broadcast(self, value: Any, device: torch.device) -> Any:
        """Outside a call, the caller is rank 0 to the replicas that will run the program again."""
        if Rerun.current is not None:
            return reruns.broadcast_value(Rerun.current, HISTORY.next_call("broadcast"), value)
        if self._may_run_again(device) and not self.is_behind:
            HISTORY.keep_broadcast(value)
        return value

    def _may_run_again(self, device: torch.device) -> bool:
        """On GPUs, the program may start CUDA before its next call."""
        method = self._settings.start_method
        return method == "script" or (method == "auto" and not (device.type == "cpu" and _may_fork(device)))

    def _place(self, trainer: Trainer) -> Placement:
        return placement_of(
            cluster_environment=vars(trainer.strategy)["cluster_environment"],
            devices=trainer.num_devices,
            num_nodes=trainer.num_nodes,
            coordinator=self._coordinator,
            interface=self._interface,
            timeout=self._settings.start_timeout,
        )

    def _supervise(
        self,
        job: Job,
        starter: Starter,
        events: EventLog,
        sealer: Sealer,
        start: dict[str, object],
        placement: Placement,
        assignment: Assignment,
    ) -> Finish:
        snapshot = snapshot_callback(job.trainer)
        find_restart = functools.partial(Restart.find, snapshot.folder if snapshot else None)
        with closing(System(placement, self._settings, starter, find_restart)) as system:
            spec, function = assignment.spec, TrainerFn(job.trainer.state.fn).value
            slots = list(spec.slots_of(assignment.node)) if assignment.node in spec.blocks else []
            details = {"function": function, "size": spec.size, "host": system.host.name, "pid": os.getpid()}
            details |= start | ({"workers": spec.workers} if spec.workers > 1 else {})
            events.write("launch", replica=min(slots, default=0), incarnation=0, step=0, slots=slots, **details)
            supervisor = Supervisor(system, assignment, self._settings, events, sealer)
            try:
                with forwarded_to(supervisor, self._settings.stop_signal):
                    return supervisor.run()
            finally:
                self._salvaged = supervisor.salvaged

    def _starter(self, call: Call, job: Job) -> Starter:
        method = self._settings.start_method
        if method == "fork" or (method == "auto" and _may_fork(job.trainer.strategy.root_device)):
            job.handback = handback.Handback(job.trainer, job.arguments)
            look_for_metrics_ahead(job.trainer)
            return Forks(job)
        if method == "script" or (method == "auto" and HISTORY.can_be_repeated(call)):
            return reruns.starter_for(call, job)
        return Interpreters(job)


def _may_fork(device: torch.device) -> bool:
    on_cpu = device.type == "cpu"
    return sys.platform == "linux" and not (torch.cuda.is_initialized() if on_cpu else cuda_has_started())


def _add_caveat(error: BaseException, caveat: str) -> None:
    message = error.args[0] if len(error.args) == 1 else None
    is_explained = isinstance(error, FaultToleranceError) and not isinstance(error, ReplicaFailed | PreBarrierTimeout)
    if (
        caveat
        and isinstance(error, Exception)
        and not is_explained
        and isinstance(message, str)
        and caveat not in message
    ):
        error.args = (f"{message}\nIn case it is the cause: {caveat}.",)


def _prepare(trainer: Trainer, arguments: dict[str, Any]) -> None:
    """Attaches the model, the datamodule and the model's callbacks, as the replicas will."""
    module = trainer.lightning_module
    datamodule = next((value for value in arguments.values() if isinstance(value, LightningDataModule)), None)
    trainer.strategy.connect(module)
    trainer._data_connector.attach_datamodule(module, datamodule)
    module.trainer = trainer
    trainer._callback_connector._attach_model_callbacks()


def _describe_start(trainer: Trainer, ckpt_path: object) -> dict[str, object]:
    """For the reader of the event log, which carries an earlier launch's verdict over to one that continues it."""
    path = ckpt_path or trainer._checkpoint_connector._hpc_resume_path
    resumes = bool(path or trainer.ckpt_path or trainer.global_step)
    return {"resumes": resumes, "checkpoint": str(path) if path else None}


def _see_through(
    supervise: Callable[[Placement, Assignment], Finish], placement: Placement, assignment: Assignment, calls: Calls
) -> deque[bytes]:
    try:
        finish = supervise(placement, assignment)
        calls.block, calls.machines, calls.is_global_zero = finish.block, finish.machines, finish.is_global_zero
    except CallIsOver as over:
        if assignment.spec.fitting:
            _end_untrained(over, assignment)
        say("the other machines have made this evaluation already, so this one repeats it alone")
        finish = supervise(*_alone(placement, assignment))
        calls.is_global_zero = False
    calls.count += 1
    set_logging_rank(0 if calls.is_global_zero else 1)
    return finish.result


def _parts_of(trainer: Trainer) -> list[object]:
    loops = [*vars(trainer.fit_loop).values(), *vars(trainer.fit_loop.epoch_loop).values()]
    users = [*callbacks_of(trainer), *trainer.loggers, *trainer.lightning_module.modules()]
    return [trainer, trainer.strategy, *vars(trainer).values(), *loops, *users, _ResultMetric(_Metadata("", ""), True)]


def _alone(placement: Placement, assignment: Assignment) -> tuple[Placement, Assignment]:
    """This machine's replicas take all the shards, as they would if the other machines were lost."""
    node, needed = assignment.node % placement.nodes, placement.block_size
    private = placement.alone()
    return private, dataclasses.replace(assignment, node=node, needed=needed, hosts_coordinator=False, is_private=True)


def _end_untrained(over: CallIsOver, assignment: Assignment) -> NoReturn:
    """`fit` never returns without the final weights."""
    again = "To train again, give the run another name in the coordinator's URL."
    if over.run.fitting and over.run.call > assignment.spec.call and not over.completed:
        raise TurnedAway(
            f"The run has gone on to a later fit, and this machine cannot make up the earlier one. {again}"
        ) from None
    say(f"the run has finished training, so this machine has nothing to do. {again}")
    raise SystemExit(0) from None
