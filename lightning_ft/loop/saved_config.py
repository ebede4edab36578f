"""Makes LightningCLI's `SaveConfigCallback` safe to run again, and to run without its first leader.

Left alone, it writes nothing if the leader dies in set-up, and takes its own file for another run's after a restart.
"""

import functools
import os
import sys
from itertools import count
from typing import TYPE_CHECKING

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer

from lightning_ft.errors import ConfigurationError
from lightning_ft.loop.context import callbacks_of

if TYPE_CHECKING:
    from lightning.pytorch.cli import SaveConfigCallback


def guard_saved_config(trainer: Trainer, *, resumes: bool) -> None:
    """In the supervisor, once the loggers are pinned: only here is an existing file known to be an earlier start's."""
    cli = sys.modules.get("lightning.pytorch.cli")  # importing it would load jsonargparse for every program
    for callback in callbacks_of(trainer):
        # A subclass with a `setup` of its own may save anything anywhere.
        if cli and type(callback).setup is cli.SaveConfigCallback.setup:
            _guard(trainer, callback, resumes)  # type: ignore[arg-type]


def _guard(trainer: Trainer, callback: "SaveConfigCallback", resumes: bool) -> None:
    if not callback.already_saved:
        path = _choose_path(str(trainer.log_dir), callback, resumes) if callback.save_to_log_dir else None
        vars(callback)["setup"] = functools.partial(_setup, callback, path)


def _choose_path(folder: str, callback: "SaveConfigCallback", resumes: bool) -> str:
    """A resume with other settings gets `config.1.yaml` and so on, which keeps the first start's record."""
    files, first = get_filesystem(folder), os.path.join(folder, callback.config_filename)
    stem, suffix = os.path.splitext(first)

    def is_free(path: str) -> bool:
        if callback.overwrite or not files.isfile(path):
            return True
        return files.cat_file(path) == callback.parser.dump(callback.config, skip_none=False).encode()

    if is_free(first):
        return first
    if not resumes:
        raise ConfigurationError(
            f"{first} holds the configuration of another run. Resume that run with ckpt_path, choose another folder, "
            'or pass save_config_kwargs={"overwrite": True} to LightningCLI.'
        )
    return next(filter(is_free, (f"{stem}.{number}{suffix}" for number in count(1))))


def _setup(
    callback: "SaveConfigCallback", path: str | None, trainer: Trainer, pl_module: LightningModule, stage: str
) -> None:
    def save() -> None:
        if path is not None:
            get_filesystem(path).makedirs(os.path.dirname(path), exist_ok=True)
            callback.parser.save(callback.config, path, skip_none=False, overwrite=True, multifile=callback.multifile)
        callback.save_config(trainer, pl_module, stage)

    if not callback.already_saved:
        trainer.strategy._leader_does("saving the configuration", save)  # type: ignore[attr-defined]
        callback.already_saved = True
