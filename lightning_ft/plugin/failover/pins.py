"""Where a run's loggers write, as plain data that can travel to other machines."""

import secrets
import warnings
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_ft.plugin.failover import csv_log, tensorboard_log, trackers

Pin = dict[str, Any]

_KINDS = (WandbLogger, MLFlowLogger, CSVLogger, TensorBoardLogger)


def settle(loggers: list[Logger], *, creates: bool) -> list[Pin]:
    """Settles each logger's folder or run in the supervisor, which outlives every leader."""
    # W&B first, since its `sync_tensorboard` sees only the writers that are made after it.
    for logger in sorted(loggers, key=lambda logger: not isinstance(logger, WandbLogger)):
        if isinstance(logger, CSVLogger):
            csv_log.pin(logger, creates=creates)
        elif isinstance(logger, TensorBoardLogger):
            tensorboard_log.pin(logger)
        elif creates:
            if isinstance(logger, WandbLogger):
                # Leaders attach to this run, and its service process is the caller's, as it would be under ddp.
                _ = logger.experiment
            elif isinstance(logger, MLFlowLogger):
                trackers.open_mlflow(logger)
            _ = logger.version
    return [{"kind": kind, **_describe(logger)} for logger in loggers if (kind := _kind_of(logger))]


def point_at(loggers: list[Logger], pins: list[Pin]) -> None:
    """Creates nothing. Pins are matched by kind, since a program may give some machines fewer loggers."""
    unused = list(pins)
    for logger in loggers:
        if pin := next((pin for pin in unused if pin["kind"] == _kind_of(logger)), None):
            unused.remove(pin)
            _point_at(logger, pin)


def release(loggers: list[Logger]) -> None:
    """Runs in the supervisor however the call ends."""
    for logger in loggers:
        if isinstance(logger, CSVLogger):
            csv_log.unpin(logger)


def take_back(loggers: list[Logger], pins: list[Pin]) -> None:
    """Readies a supervisor's loggers for whatever its program logs after the run."""
    point_at(loggers, pins)
    for logger in loggers:
        if isinstance(logger, MLFlowLogger) and logger._run_id is not None:
            try:
                trackers.open_mlflow(logger)
                trackers.end_mlflow(logger)
            except Exception as error:  # A server that is down must not cost the trained model.
                warnings.warn(f"MLflow's run could not be looked up after the training: {error!r}", stacklevel=1)


def _kind_of(logger: Logger) -> str | None:
    return next((kind.__name__ for kind in _KINDS if isinstance(logger, kind)), None)


def _describe(logger: Logger) -> Pin:
    if isinstance(logger, WandbLogger):
        # The first leader to use this id creates the run.
        return {"run": logger.version or secrets.token_hex(4)}
    if isinstance(logger, MLFlowLogger):
        return {"run": logger._run_id, "experiment": logger._experiment_id}
    version = logger.version
    return {"name": str(logger.name), "version": version if isinstance(version, int) else str(version)}


def _point_at(logger: Logger, pin: Pin) -> None:
    if isinstance(logger, WandbLogger):
        trackers.point_wandb_at(logger, pin["run"])
    elif isinstance(logger, MLFlowLogger):
        trackers.point_mlflow_at(logger, pin["run"], pin["experiment"])
    elif isinstance(logger, CSVLogger | TensorBoardLogger) and not _describe(logger).items() <= pin.items():
        logger._name, logger._version, logger._experiment = pin["name"], pin["version"], None
        if isinstance(logger, CSVLogger):
            csv_log.pin(logger, creates=False)
