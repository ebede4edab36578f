"""Chooses the batch policy and the reduction, and says which promises hold."""

from typing import Any

import torch

from lightning_ft.errors import ConfigurationError
from lightning_ft.loop.context import Context

_MOST_REPLICAS_FOR_ORDERED = 32


def uses_ordered_reduction(reduction: str, size: int) -> bool:
    if reduction != "auto":
        return reduction == "ordered"
    return size <= _MOST_REPLICAS_FOR_ORDERED or torch.are_deterministic_algorithms_enabled()


class Policy:
    """It changes only on facts that every member learns in the same step."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self.ordered = uses_ordered_reduction(context.settings.reduction, context.size)
        self.obstacle: str | None = None
        """Why one replica cannot compute another's batch."""
        self.hooks_edit_batches = False

    @property
    def fixed(self) -> bool:
        return self.obstacle is None and self._context.settings.batch_policy != "elastic"

    def rule_out_takeover(self, obstacle: str, *, announce: bool = False) -> None:
        if self._context.settings.batch_policy == "fixed":
            raise ConfigurationError(
                f"batch_policy='fixed' needs survivors to compute a lost replica's batches, which they cannot with "
                f"{obstacle}. Use batch_policy='elastic' or 'auto'."
            )
        if self.obstacle is None:
            self.obstacle = obstacle
            if announce:
                self._context.announce(f"step {self._context.trainer.global_step}: {self.describe()}")

    def describe(self) -> str:
        if self.obstacle:
            exact = f"no, because a lost replica's batches cannot be redone with {self.obstacle}"
        elif not self.fixed:
            exact = "no, because the elastic policy moves a lost replica's batches to later steps"
        else:
            exact = "yes" if self.ordered else "no, because the native reduction's order depends on who is alive"
        policy, reduction = "fixed" if self.fixed else "elastic", "ordered" if self.ordered else "native"
        return f"batch policy: {policy}; reduction: {reduction}; bit-exact: {exact}"

    def state_dict(self) -> dict[str, Any]:
        return {"obstacle": self.obstacle, "hooks_edit_batches": self.hooks_edit_batches}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.obstacle, self.hooks_edit_batches = state["obstacle"], state["hooks_edit_batches"]
