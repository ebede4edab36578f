"""Clears away what a logger's failed write has left, where that would keep its log from being read."""

import importlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning.pytorch.loggers import Logger, MLFlowLogger, TensorBoardLogger

from lightning_ft.storage import storage_problem

_MORE_THAN_A_RUNS_RECORD = 4096


@contextmanager
def kept_readable(logger: Logger, call: str) -> Iterator[None]:
    """Around one of the logger's methods."""
    if call == "finalize" and (folder := _mlflow_folder(logger)):
        # MLflow empties the run's meta.yaml before it writes it anew, and cannot open a run without it.
        with tempfile.TemporaryFile(dir=folder) as probe:
            probe.write(bytes(_MORE_THAN_A_RUNS_RECORD))
    hparams = _absent_hparams(logger) if call in ("save", "finalize") else None
    try:
        yield
    except Exception as error:
        if storage_problem(error):
            with suppress(OSError):
                if hparams:  # Lightning writes the file only if it is absent.
                    os.unlink(hparams)
                elif folder := _mlflow_folder(logger):
                    _repair_mlflow(folder, call)
        raise


def _absent_hparams(logger: Logger) -> str | None:
    if not isinstance(logger, TensorBoardLogger):
        return None
    path = os.path.join(logger.log_dir, logger.NAME_HPARAMS_FILE)
    return None if os.path.exists(path) else path


def _repair_mlflow(folder: Path, call: str) -> None:
    if call == "log_metrics":
        for path in filter(Path.is_file, folder.glob("metrics/**/*")):
            _cut_to_whole_lines(path)
    elif call == "log_hyperparams":
        for path in filter(Path.is_file, folder.glob("params/**/*")):
            if not path.stat().st_size:  # MLflow would refuse the real value, as a change.
                path.unlink()


def _mlflow_folder(logger: Logger) -> Path | None:
    """The run's, in a file store."""
    if not (isinstance(logger, MLFlowLogger) and logger._run_id and logger._experiment_id):
        return None
    store = importlib.import_module("mlflow.utils.file_utils").local_file_uri_to_path(str(logger._tracking_uri))
    folder = Path(store, logger._experiment_id, logger._run_id)
    return folder if os.path.isdir(folder) else None


def _cut_to_whole_lines(path: Path) -> None:
    """One torn line, or one empty file, makes MLflow refuse the whole run."""
    with path.open("r+b") as file:
        start = file.seek(max(path.stat().st_size - _MORE_THAN_A_RUNS_RECORD, 0))
        size = file.truncate(start + file.read().rfind(b"\n") + 1)
    if not size:
        path.unlink()
