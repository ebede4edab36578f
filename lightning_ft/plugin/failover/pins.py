"""Where a run's loggers write: a folder or a tracker's run, pinned as plain data that can travel to other machines."""

import importlib
import secrets
import warnings
from typing import Any

from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger

from lightning_ft.events import say
from lightning_ft.plugin.failover import csv_log, tensorboard_log
from lightning_ft.plugin.failover.repairs import kept_readable

Pin = dict[str, Any]

_KINDS = (WandbLogger, MLFlowLogger, CSVLogger, TensorBoardLogger)
_CONTINUES = "lightning_ft.continues"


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
                open_mlflow(logger)
            _ = logger.version
    return [{"kind": kind, **_describe(logger)} for logger in loggers if (kind := _kind_of(logger))]


def point_at(loggers: list[Logger], pins: list[Pin]) -> None:
    """Creates nothing. Pins are matched by kind, since a program may give some machines fewer loggers."""
    unused = list(pins)
    for logger in loggers:
        if pin := next((pin for pin in unused if pin["kind"] == _kind_of(logger)), None):
            unused.remove(pin)
            _point_at(logger, pin)


def take_back(loggers: list[Logger], pins: list[Pin]) -> None:
    """Readies a supervisor's loggers for whatever its program logs after the run."""
    point_at(loggers, pins)
    for logger in loggers:
        if isinstance(logger, MLFlowLogger) and logger._run_id is not None:
            try:
                open_mlflow(logger)
                end_mlflow(logger)
            except Exception as error:  # A server that is down must not cost the trained model.
                warnings.warn(
                    f"MLflow's run could not be looked up and ended after the training: {error!r}", stacklevel=1
                )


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
        point_wandb_at(logger, pin["run"])
    elif isinstance(logger, MLFlowLogger):
        point_mlflow_at(logger, pin["run"], pin["experiment"])
    elif isinstance(logger, CSVLogger | TensorBoardLogger) and not _describe(logger).items() <= pin.items():
        logger._name, logger._version, logger._experiment = pin["name"], pin["version"], None
        if isinstance(logger, CSVLogger):
            csv_log.pin(logger, creates=False)


def point_wandb_at(logger: WandbLogger, run: str) -> None:
    if logger.version != run and not is_opened_by_leader(logger):
        _forget_wandb_run(logger)
    if is_opened_by_leader(logger):
        logger._id = logger._wandb_init["id"] = run
        logger._wandb_init["resume"] = "allow"


def is_opened_by_leader(logger: WandbLogger) -> bool:
    """Whether there is no run in the supervisor to attach to."""
    return logger._experiment is None and getattr(logger, "_attach_id", None) is None


def finish_wandb(logger: WandbLogger) -> None:
    """A replica runs no exit handlers, so W&B's service would lose what it has not yet written."""
    if logger._experiment is not None:
        logger._experiment.finish()
        _forget_wandb_run(logger)


def _forget_wandb_run(logger: WandbLogger) -> None:
    wandb: Any = importlib.import_module("wandb")
    # Lightning would take up `wandb.run`, whatever its id.
    logger._experiment = wandb.run = None
    vars(logger).pop("_attach_id", None)


def point_mlflow_at(logger: MLFlowLogger, run: str | None, experiment: str | None) -> None:
    if run is not None and run != logger._run_id:
        logger._run_id, logger._experiment_id, logger._initialized = run, experiment, False


def open_mlflow(logger: MLFlowLogger) -> None:
    """A store of this machine's own lacks the first leader's run, and gets one run that stands in for it."""
    try:
        _ = logger.experiment
    except importlib.import_module("mlflow.exceptions").MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST" or logger._run_id is None:
            raise
        client, absent = logger._mlflow_client, logger._run_id
        experiment = client.get_experiment_by_name(logger._experiment_name)
        found = experiment and client.search_runs([experiment.experiment_id], f"tags.`{_CONTINUES}` = '{absent}'")
        logger._run_id, logger._experiment_id = found[0].info.run_id if found else None, None
        if not found:
            say(f"this machine's MLflow store lacks run {absent}; logging to a new run, tagged {_CONTINUES}")
            logger.tags = {**(logger.tags or {}), _CONTINUES: absent}
        _ = logger.experiment


def end_mlflow(logger: MLFlowLogger) -> None:
    """The last leader has ended the run only in the store that it could reach."""
    client, run = logger._mlflow_client, logger._run_id
    if logger._initialized and run is not None and client.get_run(run).info.status == "RUNNING":
        with kept_readable(logger, "finalize"):
            client.set_terminated(run, "FINISHED")
