"""Shows what faults have cost in the user's logs and progress bar."""

from typing import Any

from lightning.pytorch import Trainer

from lightning_ft.engine.health import Health
from lightning_ft.plugin.patches import Patch


def add_to_logged_rows(trainer: Trainer, health: Health) -> None:
    """To the rows of training steps, so that a log has as many as it would under ddp, if the user logs any."""
    connector = trainer._logger_connector
    log_step, log_row = connector.update_train_step_metrics, connector.log_metrics

    def log_row_with_ours(metrics: dict[str, Any], step: int | None = None) -> None:
        row: dict[str, Any] = metrics | health.metrics()
        log_row(row, step)

    def log_step_with_ours() -> None:
        with Patch.LOG_ROW.replaced(log_row_with_ours, on=connector):
            log_step()

    Patch.STEP_ROW.replace(log_step_with_ours, on=connector)


def show_in_progress_bar(trainer: Trainer, health: Health) -> None:
    metrics = health.metrics()
    shown = metrics if metrics["ft/faults"] else {"ft/live_replicas": metrics["ft/live_replicas"]}
    trainer._logger_connector._progress_bar_metrics.update(shown)
