"""Chooses a run's folder. It depends only on the command, never on the time, so that a restart finds it again."""

import hashlib
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf
from typing_extensions import override

from examples.mingpt.cli import one_line_errors
from examples.mingpt.errors import BadInput

_MAX_NAME_CHARS = 80


def folder_name(overrides: str) -> str:
    """Names one folder after a job's overrides, which may be long or hold slashes."""
    name = re.sub(r"[^\w=,.+-]", "_", overrides, flags=re.ASCII)[-_MAX_NAME_CHARS:]
    if name != overrides:
        name += "-" + hashlib.sha256(os.fsencode(overrides)).hexdigest()[:8]
    return name or "default"


def run_folder(run_dir: object, fallback: str) -> str:
    """Returns `run_dir` if it is set. Hydra may have read it as a number."""
    return fallback if run_dir in (None, "") else os.path.expanduser(str(run_dir))


def register_resolvers() -> None:
    """Makes the two functions above available to conf/train.yaml."""
    OmegaConf.register_new_resolver("folder_name", folder_name, replace=True)
    OmegaConf.register_new_resolver("run_folder", run_folder, replace=True)


def require_writable(folder: str | Path) -> None:
    """Creates `folder` if need be, and tries a write: permission bits do not show a read-only disk."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            pass
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise BadInput(f"cannot write to the folder {str(folder)!r} ({reason}). Choose another run_dir.") from None


class CheckRunDir(Callback):
    """Hydra writes to the folder before our `main` starts, and would report a failure with a stack trace."""

    @override
    def on_run_start(self, config: DictConfig, **kwargs: Any) -> None:
        with one_line_errors():
            require_writable(config.hydra.run.dir)

    @override
    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        with one_line_errors():
            require_writable(config.hydra.sweep.dir)
