"""Hands a logger from one leader to the next.

A follower keeps the calls that it has made since the last round. The leader flushes before it contributes to a round,
so completing one proves those calls done. A follower that becomes the leader makes the calls that it still keeps.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any
from weakref import proxy

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import Tensor

from lightning_ft.plugin.failover import csv_log, pins, tensorboard_log
from lightning_ft.plugin.failover.continuation import Continuation, ReadableLog
from lightning_ft.plugin.patches import Patch


class LoggerFailover:
    """Stands between Lightning and one logger, on every replica."""

    def __init__(self, logger: Logger, is_catching_up: Callable[[], bool]) -> None:
        """`is_catching_up`: whether this replica is running hooks that the run as a whole is past."""
        self._logger = logger
        self._is_catching_up = is_catching_up
        self._leads = self._dirty = self._opens_wandb = False
        self._kept: list[Callable[[], object]] = []
        self._unannounced: list[ModelCheckpoint] = []
        self._continuation: Continuation | None = None
        if isinstance(logger, MLFlowLogger) and getattr(logger, "_log_batch_kwargs", None):
            # Its queue would end with the replica, which runs no exit handlers.
            logger._log_batch_kwargs = {"synchronous": True}
        for name in Patch.LOGGER.names:
            Patch.LOGGER.replace(functools.partial(self._call, name, getattr(logger, name)), on=logger, name=name)

    def lead(self, marks: Path, rounds: int, checkpoints: list[ModelCheckpoint], *, fresh: bool, first: bool) -> None:
        """`first`: no leader has logged anything since the launch. `fresh`: nor did this run before the launch."""
        self._leads = True
        self._unannounced = [] if first else checkpoints
        if log := _readable(self._logger):
            self._continuation = Continuation(log, marks)
            self._continuation.lead(rounds, fresh=fresh, first=first)
        elif isinstance(self._logger, MLFlowLogger):
            pins.open_mlflow(self._logger)
        elif isinstance(self._logger, WandbLogger):
            self._opens_wandb = pins.is_opened_by_leader(self._logger)
        kept, self._kept = self._kept, []
        for call in kept:
            call()

    def expect_repeats(self) -> None:
        if self._continuation:
            self._continuation.expect_repeats()

    def before_round(self, rounds: int, step: int) -> None:
        if self._continuation:
            self._continuation.before_round(rounds, step, dirty=self._dirty)
        elif self._dirty:
            self._logger.save()
        self._dirty = False

    def after_round(self) -> None:
        self._kept.clear()

    def leave(self, status: str) -> None:
        # MLflow would end the run, which another leader may carry on. If none does, the supervisor ends it.
        if not isinstance(self._logger, MLFlowLogger):
            self._logger.finalize(status)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._leads:
            if not self._is_catching_up():
                frozen = {key: _freeze(value) for key, value in kwargs.items()}
                self._kept.append(functools.partial(self._call, name, method, *map(_freeze, args), **frozen))
            return method(*args, **kwargs)
        if name == "finalize":
            self._announce_checkpoints()
        result = method(*args, **kwargs)
        if name == "finalize":
            self._dirty = False
            if self._continuation:
                self._continuation.close()
            elif self._opens_wandb and isinstance(self._logger, WandbLogger):
                pins.finish_wandb(self._logger)
        elif name != "save":
            self._dirty = True
        elif not self._continuation:
            self._dirty = False
        return result

    def _announce_checkpoints(self) -> None:
        """Loggers that upload checkpoints at the end learn of them on the leader only, which was another process."""
        checkpoints, self._unannounced = self._unannounced, []
        for callback in checkpoints:
            if callback.best_model_path or callback.last_model_path:
                self._logger.after_save_checkpoint(proxy(callback))


def _readable(logger: Logger) -> ReadableLog | None:
    if isinstance(logger, CSVLogger):
        return csv_log.CsvLog(logger)
    return tensorboard_log.TensorBoardLog(logger) if isinstance(logger, TensorBoardLogger) else None


def _freeze(value: Any) -> Any:
    """The caller may reuse its dict, or change a tensor in place."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, dict):
        return {key: _freeze(item) for key, item in value.items()}
    return value
