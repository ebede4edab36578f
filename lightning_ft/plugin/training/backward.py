"""Gives the hooks between a backward pass and the update what they have under DDP: the same inputs on every replica."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ft.plugin.patches import Patch


class AfterBackwardHooks:
    """Holds `on_after_backward` back until the gradient is reduced, since users clip, check and log it there."""

    def __init__(self, trainer: Trainer, reduction_follows: Callable[[], bool]) -> None:
        plugin = trainer.precision_plugin
        self._trainer = trainer
        self._reduction_follows = reduction_follows
        self._stock = plugin.post_backward
        self._held: Tensor | None = None
        Patch.AFTER_BACKWARD.replace(self._post_backward, on=plugin)

    def release(self) -> None:
        loss, self._held = self._held, None
        if loss is not None:
            self._stock(loss, self._trainer.lightning_module)

    def _post_backward(self, loss: Tensor, module: Any) -> Tensor:
        if not self._reduction_follows():
            return self._stock(loss, module)
        self._held = loss.detach()
        return self._held


def before_each_update(trainer: Trainer, action: Callable[[], None]) -> None:
    """Runs `action` after an optimizer's closure, ahead of `on_before_optimizer_step`."""
    stock = trainer.precision_plugin._after_closure

    def after_closure(*args: Any, **kwargs: Any) -> None:
        action()
        stock(*args, **kwargs)

    Patch.BEFORE_UPDATE.replace(after_closure, on=trainer.precision_plugin)
