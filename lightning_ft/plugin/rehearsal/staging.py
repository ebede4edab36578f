"""Readies a trainer for a rehearsal, or says why it cannot have one."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.profilers import PassThroughProfiler
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.callbacks.fault_injector import FaultInjector
from lightning_ft.plugin.rehearsal import checkpoints, loggers
from lightning_ft.plugin.rehearsal.recorder import Recorder
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.rehearsal.stage import Plan, Stage
from lightning_ft.settings import Settings
from lightning_ft.supervisor.starting.script import Rerun

_ONE_MACHINE = "A rehearsal starts and kills all replicas itself, on this machine."


def prepare(trainer: Trainer, arguments: dict[str, Any], settings: Settings, stage: Stage) -> None:
    """For each launch, also an evaluation before `fit`. It edits `arguments`, which are those of the call."""
    fitting = trainer.state.fn == TrainerFn.FITTING
    if problem := _not_alone(trainer) or (fitting and _cannot_replace(trainer, settings)):
        stage.give_up(problem)
    if "ckpt_path" in arguments:
        arguments["ckpt_path"] = checkpoints.find(trainer, arguments["ckpt_path"])
    divert(trainer, stage)
    callbacks = callbacks_of(trainer)
    callbacks[:] = [callback for callback in callbacks if not isinstance(callback, FaultInjector)]
    if fitting and (plan := stage.read("plan", Plan)):
        callbacks.insert(0, Recorder(stage, plan, settings.start_timeout))


def divert(trainer: Any, stage: Stage) -> None:
    """Loggers were seen to when they were built, unless the program has kept Python from our `sitecustomize`."""
    trainer._default_root_dir, trainer.profiler = str(stage.root_dir), PassThroughProfiler()
    stage.root_dir.mkdir(exist_ok=True)
    for index, logger in enumerate(trainer.loggers):
        if loggers.needs_stand_in(type(logger)):
            trainer.loggers[index] = loggers.StandIn(type(logger), str(stage.files))
        elif type(logger) in loggers.DIVERTED:
            loggers.divert(logger, stage)
    checkpoints.divert(trainer, stage)


def _not_alone(trainer: Trainer) -> str | None:
    if trainer.num_nodes > 1:
        return f"The Trainer has num_nodes={trainer.num_nodes}. {_ONE_MACHINE} Use num_nodes=1, and 2 or more devices."
    environment = vars(trainer.strategy)["cluster_environment"]
    tasks = trainer.num_devices if isinstance(environment, LightningEnvironment) else environment.world_size()
    if environment.creates_processes_externally and tasks > 1 and Rerun.current is None:
        return f"The program runs as one of several tasks. {_ONE_MACHINE} Start it with plain `python`, as one task."
    return None


def _cannot_replace(trainer: Trainer, settings: Settings) -> str | None:
    if 1 < sizes_of(trainer).workers == trainer.world_size:
        return (
            f"The Trainer's {trainer.world_size} workers make one replica, so no worker has a twin to heal from. "
            "Double devices, or lower data_parallel_size or tensor_parallel_size."
        )
    if trainer.world_size < 2:
        return "The Trainer has one replica, so there is no follower to kill and no peer to heal from. Raise devices."
    if settings.max_respawns == 0:
        return "With max_respawns=0 a killed replica is not replaced, so there is no heal to check. Raise it."
    return None
