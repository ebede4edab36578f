"""Hands a logger from one leader to the next.

A follower keeps the calls that it has made since the last round. The leader flushes before it contributes to a round,
so completing one proves those calls done. A follower that becomes the leader makes the calls that it still keeps.

A call that meets a full disk is not made again, since it may have done half its work. The exceptions are `save` and
`log_hyperparams`, which can be. CSV and TensorBoard logs keep their rows until there is room.
"""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from weakref import proxy

from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch import Tensor

from lightning_ft.events import say
from lightning_ft.plugin.failover import csv_log, event_files, pins, tensorboard_log
from lightning_ft.plugin.failover.continuation import Continuation, ReadableLog
from lightning_ft.plugin.failover.outages import Outages
from lightning_ft.plugin.failover.repairs import kept_readable
from lightning_ft.plugin.patches import Patch
from lightning_ft.storage import storage_problem

_PAUSE_FOR_EACH_SECOND_WASTED = 20
"""A save that fails may have read the whole log first. This bounds the share of the run's time that goes into such."""
_RECURRING = ("log_metrics", "log_hyperparams", "save", "flush")


class LoggerFailover:
    """Stands between Lightning and one logger, on every replica."""

    def __init__(self, logger: Logger, outages: Outages, is_catching_up: Callable[[], bool]) -> None:
        """`is_catching_up`: whether this replica is running hooks that the run as a whole is past."""
        self._logger = logger
        self._outages = outages
        self._name = event_files.LOG_NAME if isinstance(logger, TensorBoardLogger) else type(logger).__name__
        self._is_catching_up = is_catching_up
        self._next_save_at = 0.0
        self._failures = 0
        self._unlogged: list[Callable[[], object]] = []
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
        with self._surviving("lead"):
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
            with self._surviving("lead"):
                self._continuation.expect_repeats()

    def before_round(self, rounds: int, step: int) -> None:
        if self._continuation and self._continuation.before_round(rounds, step):
            self._dirty = True
        if not (self._dirty or self._name in self._outages) or time.monotonic() < self._next_save_at:
            return
        self._log_hyperparams_again()
        if self._continuation:
            with self._surviving("flush"):
                self._continuation.flush(rounds + 1)
        else:
            self._logger.save()
        self._dirty = False

    def after_round(self) -> None:
        self._kept.clear()

    def leave(self, status: str) -> None:
        # MLflow would end the run, which another leader may carry on. If none does, the supervisor ends it.
        if not isinstance(self._logger, MLFlowLogger):
            self._logger.finalize(status)

    def _call(self, name: str, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        def for_later() -> Callable[[], object]:
            frozen = {key: _freeze(value) for key, value in kwargs.items()}
            return functools.partial(self._call, name, method, *map(_freeze, args), **frozen)

        if not self._leads:
            if not self._is_catching_up():
                self._kept.append(for_later())
            try:
                return method(*args, **kwargs)
            except Exception as error:  # It writes on every rank, and the leader reports for all.
                if not storage_problem(error):
                    raise
                return None
        if name == "save" and time.monotonic() < self._next_save_at:
            return None
        if name in ("finalize", "log_hyperparams"):
            self._log_hyperparams_again()
        if name == "finalize":
            self._next_save_at = 0.0
            self._announce_checkpoints()
        result, has_failed = None, True
        with self._surviving(name), kept_readable(self._logger, name):
            result, has_failed = method(*args, **kwargs), False
        if name == "log_hyperparams" and has_failed:
            self._unlogged.append(for_later())
        if name == "finalize":
            self._dirty, self._unlogged = False, []
            if self._continuation:
                with self._surviving("flush"):
                    self._continuation.close()
            elif self._opens_wandb and isinstance(self._logger, WandbLogger):
                pins.finish_wandb(self._logger)
        elif name != "save":
            self._dirty = True
        elif not self._continuation:
            self._dirty = False
        return result

    @contextmanager
    def _surviving(self, call: str) -> Iterator[None]:
        """A call that may never come again is taken to work once a save does."""
        part, started, failures = call if call in _RECURRING else "save", time.monotonic(), self._failures
        try:
            yield
        except Exception as error:
            if not self._outages.failed(self._name, part, error):
                raise
            self._failures += 1
            if call in ("save", "flush", "log_hyperparams"):
                now = time.monotonic()
                self._next_save_at = now + (now - started) * _PAUSE_FOR_EACH_SECOND_WASTED
        else:
            if call == part and failures == self._failures:  # The logger's methods call one another.
                self._outages.worked(self._name, part)

    def _log_hyperparams_again(self) -> None:
        calls, self._unlogged = self._unlogged, []
        for call in calls:
            call()

    def _announce_checkpoints(self) -> None:
        """Loggers that upload checkpoints at the end learn of them on the leader only, which was another process."""
        checkpoints, self._unannounced = self._unannounced, []
        for callback in checkpoints:
            if callback.best_model_path or callback.last_model_path:
                self._logger.after_save_checkpoint(proxy(callback))


def guard_last_call(logger: Logger) -> None:
    """When a run raises, Lightning finalizes the caller's loggers. A full disk must not replace the run's own error."""

    def finalize(status: str) -> None:
        del vars(logger)["finalize"]
        try:
            with kept_readable(logger, "finalize"):
                logger.finalize(status)
        except Exception as error:
            if (cause := storage_problem(error)) is None:
                raise
            say(f"{type(logger).__name__} cannot record how the run has ended: {cause}")

    if "finalize" not in vars(logger):
        Patch.LOGGER.replace(finalize, on=logger, name="finalize")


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
