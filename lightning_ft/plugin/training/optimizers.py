"""Takes a trainer's optimizers back, as far as that is possible without a copy of their tensors."""

from collections.abc import Callable, Iterable
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.core.optimizer import LightningOptimizer
from torch import Tensor
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from lightning_ft.attributes.undo import refill
from lightning_ft.attributes.walk import version_of
from lightning_ft.transport.digests import fingerprint


def optimizers_in(trainer: Trainer) -> list[Optimizer]:
    """With those that they wrap or combine."""
    found = list(trainer.optimizers)
    for optimizer in found:
        for value in vars(optimizer).values():
            for part in value if isinstance(value, list | tuple) else (value,):
                if isinstance(part, Optimizer) and not isinstance(part, LightningOptimizer) and part not in found:
                    found.append(part)
    return found


def remember_bindings(trainer: Trainer) -> Callable[[], None]:
    """Returns a function that undoes a swap of optimizers or schedulers, and the rebinding in `load_state_dict`."""
    strategy = trainer.strategy
    optimizers, configs = strategy.optimizers, strategy.lr_scheduler_configs
    lists = [(optimizers, list(optimizers)), (configs, list(configs))]
    # A wrapper's may be properties.
    bound = [(vars(each), _among(vars(each), ("state", "param_groups"))) for each in optimizers_in(trainer)]
    bound += [(vars(config), dict(vars(config))) for config in configs]

    def undo() -> None:
        for container, contents in lists:
            refill(container, contents)  # type: ignore[arg-type]
        for attributes, values in bound:
            attributes.update(values)
        strategy.lr_scheduler_configs = configs
        if strategy.optimizers is not optimizers:  # Setting them wraps each anew.
            strategy.optimizers = optimizers

    return undo


def versions_in(trainer: Trainer) -> list[int]:
    """They change with an update. A fused one raises only those of its counters."""
    parts = [(list(each.state.values()), each.param_groups) for each in optimizers_in(trainer)]
    return list(map(version_of, _leaves(parts)))


class Moments:
    """The states as they are now. They are too large to be copied for a rare accident, so a write is only noticed."""

    def __init__(self, trainer: Trainer, *, by_value: bool) -> None:
        """Only `by_value` finds a write through `.data`, and that costs a pass over the states."""
        self._optimizers = optimizers_in(trainer)
        tables = (table for each in self._optimizers for table in (each.state, *each.state.values()))
        self._tables = [(table, dict(table)) for table in tables if isinstance(table, dict)]
        self._by_value = by_value
        self._before = self._look()

    def undo(self) -> bool:
        """After the bindings have been. Returns false if a tensor has been written to, and so stays changed."""
        for table, entries in self._tables:
            refill(table, entries)
        return self._look() == self._before

    def _look(self) -> object:
        values = _leaves([list(each.state.values()) for each in self._optimizers])
        tensors = [value for value in values if isinstance(value, Tensor)] if self._by_value else []
        return (self._by_value and fingerprint(values, tensors)) or list(map(version_of, values))


def _leaves(items: Iterable[Any]) -> list[Any]:
    """Like `tree_leaves`, which takes microseconds to find out that a tensor is one."""
    leaves = []
    for item in items:
        if isinstance(item, Tensor):
            leaves.append(item)
        elif type(item) in (dict, list, tuple):
            leaves += _leaves(item.values() if type(item) is dict else item)
        else:
            leaves += tree_leaves(item)
    return leaves


def _among(attributes: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: attributes[name] for name in names if name in attributes}
