"""Turns the process that calls `fit`, `validate`, `test` or `predict` into the supervisor of its replicas."""

import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.distributed import _suggested_max_num_threads
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.strategies.launchers.launcher import _Launcher
from lightning.pytorch.trainer.states import TrainerFn
from typing_extensions import override

from lightning_ft.data.seeds import RandomState
from lightning_ft.errors import ConfigurationError
from lightning_ft.events import EventLog
from lightning_ft.launch.entry import Briefing, Restart
from lightning_ft.launch.processes import Starter
from lightning_ft.launch.supervisor import Supervisor
from lightning_ft.loop import handback, refusals
from lightning_ft.loop.leadership import pin_loggers
from lightning_ft.loop.replica import FoundersNotes, Replica, snapshot_callback
from lightning_ft.quorum.link import Link
from lightning_ft.quorum.messages import Started
from lightning_ft.settings import Settings


class _TorchSettings:
    """Process-wide settings that decide results. A fresh interpreter has none of them, and a fork reseeds `random`."""

    def __init__(self, size: int) -> None:
        self._random = RandomState()
        self._threads = torch.get_num_threads()
        if "OMP_NUM_THREADS" not in os.environ:
            self._threads = min(self._threads, _suggested_max_num_threads(size))
        self._dtype = torch.get_default_dtype()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._matmul_precision = torch.get_float32_matmul_precision()

    def apply(self) -> None:
        self._random.restore()
        torch.set_num_threads(self._threads)
        torch.set_default_dtype(self._dtype)
        torch.set_float32_matmul_precision(self._matmul_precision)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)


@dataclass(frozen=True)
class _Job:
    trainer: Trainer
    function: Callable[[], Any]
    torch_settings: _TorchSettings
    seed: int
    continues_logs: bool

    def __call__(self, briefing: Briefing, link: Link) -> None:
        slot, size = str(briefing.seat.slot), str(self.trainer.world_size)
        os.environ.update(RANK=slot, LOCAL_RANK=slot, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
        self.torch_settings.apply()
        replica = Replica(self.trainer, briefing, link, self.seed, continues_logs=self.continues_logs)
        vars(self.trainer.strategy)["_replica"] = replica
        replica.run(self.function)


class Launcher(_Launcher):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._has_launched = False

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
        _prepare(trainer, arguments)
        refusals.check_trainer(trainer, self._settings)
        events = EventLog.create(trainer.default_root_dir)
        # Here, it runs once, ends before any replica's `setup`, and is under no replica's deadline.
        trainer._data_connector.prepare_data()
        pin_loggers(trainer)
        if trainer.state.fn == TrainerFn.FITTING:
            # The first optimizer imports this, which would cost every replacement a second or two.
            importlib.import_module("torch._dynamo")

        continues_logs, self._has_launched = self._has_launched or bool(arguments.get("ckpt_path")), True
        work = functools.partial(function, *args, **kwargs)
        job = _Job(trainer, work, _TorchSettings(trainer.world_size), torch.initial_seed(), continues_logs)
        known = handback.landmarks(trainer)
        starter = Starter(job, fork=self._forks())
        find_restart = functools.partial(_find_restart, trainer)
        payload = Supervisor(starter, find_restart, trainer.world_size, self._settings, events).run()
        return handback.unpack(trainer, known, payload)

    def _forks(self) -> bool:
        if self._settings.start_method == "auto":
            return sys.platform == "linux" and not torch.cuda.is_initialized()
        return self._settings.start_method == "fork"


def _prepare(trainer: Trainer, arguments: dict[str, Any]) -> None:
    """Attaches the model, the datamodule and the model's callbacks, as the replicas will."""
    module = trainer.lightning_module
    datamodule = next((value for value in arguments.values() if isinstance(value, LightningDataModule)), None)
    trainer.strategy.connect(module)
    trainer._data_connector.attach_datamodule(module, datamodule)
    module.trainer = trainer
    trainer._callback_connector._attach_model_callbacks()


def _find_restart(trainer: Trainer, started: Started) -> Restart | None:
    if not started.admits_joiners:
        return Restart(None, started.step)  # An evaluation loses nothing by starting again.
    snapshot = snapshot_callback(trainer)
    if snapshot is None:
        return None
    notes: FoundersNotes = started.notes
    # Only this fit's: an earlier one on the same trainer had other optimizers.
    entry = snapshot.folder.latest(notes.snapshot_run, notes.snapshot_generation)
    return Restart(str(entry.path), entry.step) if entry else Restart(None, started.step)
