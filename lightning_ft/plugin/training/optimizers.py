"""Takes the optimizers' states back, as far as that is possible without a copy of their tensors."""

from collections.abc import Iterable

from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_ft.attributes.undo import refill
from lightning_ft.attributes.walk import version_of
from lightning_ft.transport.digests import fingerprint


class Moments:
    """The states as they are now. They are too large to be copied for a rare accident, so a write is only noticed."""

    def __init__(self, optimizers: Iterable[Optimizer], *, by_value: bool) -> None:
        """Only `by_value` finds a write through `.data`, and that costs a pass over the states."""
        self._states = [(optimizer, optimizer.state) for optimizer in optimizers]
        tables = (table for _, state in self._states for table in (state, *state.values()))
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self._by_value = by_value
        self._before = self._look()

    def undo(self) -> bool:
        """Returns false if a tensor has been written to, and so stays changed."""
        for optimizer, state in self._states:
            if optimizer.state is not state:  # A wrapper's is a property.
                optimizer.state = state
        for table, entries in self._tables:
            refill(table, entries)
        return self._look() == self._before

    def _look(self) -> object:
        values = tree_leaves([list(state.values()) for _, state in self._states])
        return (self._by_value and fingerprint(values)) or list(map(version_of, values))
