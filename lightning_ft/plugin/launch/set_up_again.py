"""Has a guarded `setup` run again in a later call, where what it made was one rank's own or could not be handed back.

Each of ddp's ranks keeps what it has set up. Our next replicas all start from the leader's attributes, so behind an
`if self.data is None` each would go on with the leader's shard.
"""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import nn

from lightning_ft.attributes.inventory import Inventory

NOTE = "_lightning_ft_before_setup"
"""On an owner: what some attributes were before `setup`, each in a tuple that is empty if it was absent."""


class SetUpAgain:
    """One call's part in that."""

    def __init__(self, owners: Mapping[str, Any], inventory: Inventory) -> None:
        self._owners = owners
        self._inventory = inventory
        self._layers = {name: _layers_of(owner) for name, owner in owners.items()}
        self._hidden: list[tuple[dict[str, Any], str, Any, tuple[Any, ...]]] = []
        self._made: dict[tuple[str, str], bool] = {}
        """Each owner and attribute that set-up has assigned, and whether it is a flag."""
        self._ranked: set[tuple[str, str]] = set()

    def before_set_up(self) -> None:
        for owner in self._owners.values():
            attributes: dict[str, Any] = owner.__dict__
            for key, before in attributes.get(NOTE, {}).items():
                if key in attributes:
                    self._hidden.append((attributes, key, attributes.pop(key), before))
                if before:
                    attributes[key] = before[0]

    def after_set_up(self, gather: Callable[[Callable[[], Any]], Mapping[int, Any]]) -> None:
        for attributes, key, value, before in self._hidden:
            if key not in attributes or (before and attributes[key] is before[0]):
                attributes[key] = value  # This stage does not make it.
        self._hidden = []
        made = {(owner, key): value for owner, key, value in self._inventory.assigned()}
        values = {name: value for name, value in made.items() if not isinstance(value, bool)}
        everyones = gather(lambda: {name: self._inventory.signature_of(value) for name, value in values.items()})
        self._ranked = {name for name in made if len({each.get(name) for each in everyones.values()}) > 1}
        # Behind the same flag, new layers would take the place of the trained ones.
        builders = {name for name, owner in self._owners.items() if _layers_of(owner) != self._layers[name]}
        self._made = {name: value is True and name[0] not in builders for name, value in made.items()}

    def notes(self, remade: Collection[str]) -> list[tuple[Any, dict[str, Any]]]:
        """For the caller's owners, with the flags that may say that set-up is done. `remade`: further attributes."""
        due = self._ranked | {name for name in self._made if ".".join(name) in remade}
        notes = []
        for owner in sorted({owner for owner, _ in due}):
            keys = [
                key for (each, key), is_flag in self._made.items() if each == owner and (is_flag or (each, key) in due)
            ]
            before = self._inventory.attributes_before(owner)
            note = {key: (before[key],) if key in before else () for key in keys}
            notes.append((self._owners[owner], {NOTE: note | before.get(NOTE, {})}))
        return notes


def _layers_of(owner: object) -> list[int]:
    parts = (*owner._modules.values(), *owner._parameters.values()) if isinstance(owner, nn.Module) else ()
    return list(map(id, parts))
