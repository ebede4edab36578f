"""Makes LightningCLI's `SaveConfigCallback` safe to run again, and to run without its first leader.

Left alone, it writes nothing if the leader dies in set-up, and takes its own file for another run's after a restart.
"""

import functools
import os
import sys
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch import LightningModule, Trainer

from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.patches import Patch

if TYPE_CHECKING:
    from lightning.pytorch.cli import SaveConfigCallback


def guard_saved_config(trainer: Trainer, collectives: Collectives, *, resumes: bool) -> None:
    cli = sys.modules.get(Patch.SAVE_CONFIG.module_name)  # Importing it would load jsonargparse for every program.
    for callback in callbacks_of(trainer):
        # A subclass with a `setup` of its own may save anything anywhere.
        if cli and type(callback).setup is cli.SaveConfigCallback.setup:
            Patch.SAVE_CONFIG.replace(functools.partial(_setup, callback, collectives, resumes), on=callback)


def _setup(
    callback: Any, collectives: Collectives, resumes: bool, trainer: Trainer, pl_module: LightningModule, stage: str
) -> None:
    already_saved, callback.already_saved = callback.already_saved, True
    if already_saved or collectives.alone:
        return
    if callback.save_to_log_dir:
        folder = str(trainer.log_dir)

        def choose() -> str | None:
            return _choose_name(folder, callback) if trainer.is_global_zero else None

        # A round of its own, or the next leader would take a half-written file for another run's.
        name = next(filter(None, collectives.gather("naming the saved configuration", choose).values()))
        if name != callback.config_filename and not resumes:
            raise ConfigurationError(
                f"{os.path.join(folder, callback.config_filename)} holds the configuration of another run. Resume "
                'that run with ckpt_path, choose another folder, or pass save_config_kwargs={"overwrite": True} to '
                "LightningCLI."
            )
        collectives.leader_does("saving the configuration", lambda: _save(callback, os.path.join(folder, name)))
    collectives.leader_does("save_config", lambda: callback.save_config(trainer, pl_module, stage))


def _choose_name(folder: str, callback: "SaveConfigCallback") -> str:
    """A resume with other settings gets `config.1.yaml` and so on, which keeps the first start's record."""
    files, (stem, suffix) = get_filesystem(folder), os.path.splitext(callback.config_filename)

    def is_free(name: str) -> bool:
        path = os.path.join(folder, name)
        if callback.overwrite or not files.isfile(path):
            return True
        return files.cat_file(path) == callback.parser.dump(callback.config, skip_none=False).encode()

    return next(filter(is_free, chain([stem + suffix], (f"{stem}.{number}{suffix}" for number in count(1)))))


def _save(callback: "SaveConfigCallback", path: str) -> None:
    get_filesystem(path).makedirs(os.path.dirname(path), exist_ok=True)
    callback.parser.save(callback.config, path, skip_none=False, overwrite=True, multifile=callback.multifile)
