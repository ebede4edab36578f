"""Runs the user's hooks within a step so that they see what they would under DDP, whoever computes a batch."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_ft.attributes.walk import version_of
from lightning_ft.plugin.accessors import user_callbacks
from lightning_ft.plugin.patches import Patch
from lightning_ft.transport.digests import fingerprint

_HOOK = "on_train_batch_start"
_DEEPEST_NESTING = 4


class BatchStartHooks:
    """`on_train_batch_start` fires once a batch on each replica. If it edits the batch, adopted ones need it too."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._before: list[tuple[object, int]] | None = None
        self._values: str | None = None
        self.edited = False
        self.edited_anywhere = False
        """What the members have agreed on."""

    def watch(self, batch: Any, *, by_value: bool) -> None:
        """Only `by_value` finds a write to an array, or through `.data`, and that costs a pass over the batch."""
        self._before = list(_parts(batch)) if not self.edited and hooks_of(self._trainer, _HOOK) else None
        self._values = _fingerprint(batch) if by_value and self._before is not None else None

    def compare(self, batch: Any) -> None:
        before, self._before = self._before, None
        if before is not None:
            after = list(_parts(batch))
            self.edited = [(id(p), version) for p, version in before] != [(id(p), version) for p, version in after]
            self.edited |= self._values is not None and self._values != _fingerprint(batch)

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


def _fingerprint(batch: Any) -> str | None:
    return fingerprint(batch, [part for part, _ in _parts(batch) if isinstance(part, Tensor) and part.is_cuda])


def _parts(value: Any, depth: int = 0) -> Iterator[tuple[object, int]]:
    """Every object in a batch, with a number that rises when it is changed in place."""
    yield value, version_of(value)
    if depth < _DEEPEST_NESTING and not isinstance(value, Tensor):
        children = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
        for child in value.values() if isinstance(value, dict) else children:
            yield from _parts(child, depth + 1)


class AfterBackwardHooks:
    """Holds `on_after_backward` back until the gradient is reduced, since users clip, check and log it there."""

    def __init__(self, trainer: Trainer, reduction_follows: Callable[[], bool]) -> None:
        plugin = trainer.precision_plugin
        self._trainer = trainer
        self._reduction_follows = reduction_follows
        self._stock = plugin.post_backward
        self._held: Tensor | None = None
        Patch.AFTER_BACKWARD.replace(self._post_backward, on=plugin)

    def forget(self) -> None:
        self._held = None

    def release(self) -> None:
        loss, self._held = self._held, None
        if loss is not None:
            self._stock(loss, self._trainer.lightning_module)

    def _post_backward(self, loss: Tensor, module: Any) -> Tensor:
        if not self._reduction_follows():
            return self._stock(loss, module)
        self._held = loss.detach()
        return self._held
