"""Keeps a rehearsal out of the user's logs.

CSV, TensorBoard and W&B loggers stay what they are, since programs use their experiments, and write elsewhere or
nowhere. There is no telling what any other would write, even as it is built, so a stand-in takes its place.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from lightning.pytorch.loggers.logger import DummyLogger
from typing_extensions import override

from lightning_ft.rehearsal.stage import Stage

DIVERTED = (CSVLogger, TensorBoardLogger, WandbLogger)
_users_folders: dict[str, str] = {}
"""By the folder that stands in for each."""


def needs_stand_in(kind: type) -> bool:
    return kind not in (*DIVERTED, DummyLogger, StandIn)


def divert(logger: Any, stage: Stage) -> None:
    """For one of the kinds that are `DIVERTED`. The second time, it does nothing."""
    if str(logger.save_dir).startswith(str(stage.files)):
        return
    folder = tempfile.mkdtemp(dir=stage.files)
    _users_folders[folder] = logger.save_dir or "."
    if isinstance(logger, WandbLogger):
        logger._offline, logger._log_model, logger._experiment = False, False, None
        logger._wandb_init |= {"mode": "disabled", "dir": folder}
    else:
        _ = logger.version  # Settled in the user's folder, so that `users_path` leads to where a real run would look.
        logger._root_dir, logger._fs, logger._experiment = folder, get_filesystem(folder), None
    logger._save_dir = folder
    if not isinstance(logger, WandbLogger) and not Path(os.path.normpath(logger.log_dir)).is_relative_to(folder):
        logger._name, logger._version, logger._sub_dir = "logs", 0, None  # One of these was a path of its own.


def users_path(path: str) -> str:
    """What a path that was derived from a diverted logger would have been."""
    for ours, theirs in _users_folders.items():
        if path.startswith(ours):
            return theirs + path.removeprefix(ours)
    return path


class StandIn(Logger):
    """Takes any call, and writes nothing."""

    def __init__(self, kind: type, folder: str) -> None:
        # The failover recognises these kinds, and would look for their files and runs.
        self._passes_for = StandIn if issubclass(kind, (*DIVERTED, MLFlowLogger)) else kind
        self._folder = folder

    def __getattribute__(self, name: str) -> Any:
        """Programs pick their logger out with `isinstance`."""
        return super().__getattribute__("_passes_for" if name == "__class__" else name)

    def __getattr__(self, name: str) -> "_Sink":
        return getattr(_Sink(), name)

    @override
    def __reduce__(self) -> tuple[Any, ...]:
        return StandIn, (self._passes_for, self._folder)

    @property
    @override
    def name(self) -> str:
        return "rehearsal"

    @property
    @override
    def version(self) -> int:
        return 0

    @property
    @override
    def save_dir(self) -> str:
        return self._folder

    root_dir = log_dir = save_dir

    @override
    def log_metrics(self, *args: Any, **kwargs: Any) -> None:
        pass

    @override
    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        pass


class _Sink:
    """Unlike Lightning's dummy experiment, it takes chains such as `experiment["loss"].append(1)` and `with`."""

    def __getattr__(self, name: str) -> "_Sink":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    def __call__(self, *args: object, **kwargs: object) -> "_Sink":
        return self

    __getitem__ = __enter__ = __add__ = __call__

    def __exit__(self, *args: object) -> None:
        pass

    __setitem__ = __exit__

    def __iter__(self) -> Iterator[object]:
        return iter(())
