"""`on_train_batch_start` fires once a batch on each replica, unless it edits the batch: then adopted ones need it."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_ft.plugin.accessors import user_callbacks

_HOOK = "on_train_batch_start"
_DEEPEST_NESTING = 4


class BatchStartHooks:
    """Watches whether the hooks edit a batch, and runs them for another replica's."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before: list[tuple[object, int]] | None = None
        self.edited = False
        self.edited_anywhere = False
        """What the members have agreed on."""

    def watch(self, batch: Any) -> None:
        self._before = list(_parts(batch)) if not self.edited and hooks_of(self._trainer, _HOOK) else None

    def compare(self, batch: Any) -> None:
        before, self._before = self._before, None
        if before is not None:
            after = list(_parts(batch))
            self.edited = [(id(p), version) for p, version in before] != [(id(p), version) for p, version in after]

    def run(self, batch: Any, batch_idx: int) -> None:
        module = self._trainer.lightning_module
        outer, module._current_fx_name = module._current_fx_name, _HOOK
        for hook in hooks_of(self._trainer, _HOOK):
            hook(batch, batch_idx)
        module._current_fx_name = outer


def hooks_of(trainer: Trainer, name: str) -> list[Callable[..., object]]:
    """The user's own, taking what the module's would."""
    module = trainer.lightning_module
    callbacks = [callback for callback in user_callbacks(trainer) if is_overridden(name, callback, Callback)]
    hooks = [functools.partial(getattr(callback, name), trainer, module) for callback in callbacks]
    return [*hooks, getattr(module, name)] if is_overridden(name, module) else [*hooks]


def _parts(value: Any, depth: int = 0) -> Iterator[tuple[object, int]]:
    """Every object in a batch, with a number that rises when it is changed in place."""
    if isinstance(value, Tensor):
        yield value, 0 if value.is_inference() else value._version
        return
    yield value, 0
    if depth < _DEEPEST_NESTING:
        children = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        for child in value.values() if isinstance(value, dict) else children:
            yield from _parts(child, depth + 1)
