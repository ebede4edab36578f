"""W&B and MLflow runs, for a leader on a machine whose supervisor did not create them."""

import importlib
from typing import Any

from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_ft.events import say

_CONTINUES = "lightning_ft.continues"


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
        client.set_terminated(run, "FINISHED")
