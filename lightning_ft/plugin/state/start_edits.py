"""What `on_train_start` does to the optimizers' settings, which a checkpoint that is loaded after it would undo.

Lightning loads first, so a program may lower the learning rate there when it resumes. But an edit that the run made
at its first start is part of the checkpoint already, and making it again would change a run that was only interrupted.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.plugin.accessors import set_optimizer_setting, settings_of

Edits = list[list[Any]]
"""Each is the optimizer's index, the group's index, a key and its new value."""


class StartEdits:
    """Notes the edits, and makes the new ones again once the checkpoint is loaded."""

    def __init__(self, trainer: Trainer, log: ReplicaLog) -> None:
        self.edits: Edits = []
        self._trainer = trainer
        self._log = log

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = self._settings()
        yield
        self.edits = [[*place, value] for place, value in self._settings().items() if before.get(place) != value]

    def make_again(self, earlier: Edits) -> None:
        """Those that are not among the `earlier` ones, which the checkpoint has been through."""
        for optimizer, group, key, value in (edit for edit in self.edits if edit not in earlier):
            set_optimizer_setting(self._trainer.optimizers[optimizer].param_groups[group], key, value)
            self._log.announce(f"on_train_start has set {key} to {value}")

    def _settings(self) -> dict[tuple[int, int, str], object]:
        return {
            (optimizer_index, group_index, key): value
            for optimizer_index, optimizer in enumerate(self._trainer.optimizers)
            for group_index, group in enumerate(optimizer.param_groups)
            for key, value in settings_of(group).items()
        }
