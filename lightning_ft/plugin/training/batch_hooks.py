"""`on_train_batch_start` fires once a batch on each replica, unless it edits the batch: then adopted ones need it."""

from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Callback
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor

from lightning_ft.plugin.context import Context

_DEEPEST_NESTING = 4


class BatchStartHooks:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._before: list[tuple[object, int]] | None = None
        self.edited = False

    def watch(self, batch: Any) -> None:
        self._before = list(_parts(batch)) if not self.edited and self._hooks() else None

    def compare(self, batch: Any) -> None:
        before, self._before = self._before, None
        if before is not None:
            after = list(_parts(batch))
            self.edited = [(id(p), version) for p, version in before] != [(id(p), version) for p, version in after]

    def run(self, batch: Any, batch_idx: int) -> None:
        module = self._context.module
        outer, module._current_fx_name = module._current_fx_name, "on_train_batch_start"
        for hook in self._hooks():
            hook(batch, batch_idx)
        module._current_fx_name = outer

    def _hooks(self) -> list[Callable[[Any, int], object]]:
        trainer, module = self._context.trainer, self._context.module
        hooks: list[Callable[[Any, int], object]] = [
            lambda batch, index, callback=callback: callback.on_train_batch_start(trainer, module, batch, index)  # type: ignore[misc]
            for callback in self._context.user_callbacks
            if is_overridden("on_train_batch_start", callback, Callback)
        ]
        return [*hooks, module.on_train_batch_start] if is_overridden("on_train_batch_start", module) else hooks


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
