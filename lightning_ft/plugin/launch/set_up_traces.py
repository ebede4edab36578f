"""What `setup` and `configure_model` have done to the attributes of a sharded model's layers.

It stays behind, since the next call runs both anew. An attribute that they have assigned and that changes later, such
as a counter, does go back: the next set-up is then shown the value from before.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torchmetrics import Metric

from lightning_ft.attributes.inventory import Change, Inventory

_HOOKS = [key for key in vars(nn.Module()) if "hook" in key]


class SetUpTraces:
    """Make it when set-up is over. Attributes go by the names of the inventory's groups."""

    def __init__(self, owners: Mapping[str, Any], inventory: Inventory, is_sealed: Callable[[Any], bool]) -> None:
        layers = {name: each for name, each in owners.items() if _is_layer(each)}
        changes = {n: each for n, each in inventory.changes(lambda: None).items() if n.rpartition(".")[0] in layers}
        # `fully_shard` adds some of its hooks only in the first forward pass.
        hooks = {f"{name}.{key}" for name in layers for key in _HOOKS}
        self._names = changes.keys() | hooks
        self._edited = {n for n, each in changes.items() if not _only_assign(each, layers[n.rpartition(".")[0]])}
        watched = {(id(layers[name.rpartition(".")[0]]), name.rpartition(".")[2]) for name in changes.keys() - hooks}
        self._since = Inventory(
            layers,
            {},
            {},
            lambda owner, key, _: (id(owner), key) not in watched,
            lambda value: is_sealed(value) or _is_of_sharding(value),
        )

    def sort(self, changes: Mapping[str, list[Change]], lost: dict[str, str]) -> tuple[set[str], set[str]]:
        """Those of the call's `changes` that stay behind, and those of set-up's that go back. Adds to `lost`."""
        later = self._since.changes(lambda: None).keys() & changes.keys()
        for name in sorted(later & self._edited):
            lost[name] = "setup or configure_model changes it in place, and the next call would do so again"
        returning = later - self._edited
        return self._names - returning, returning


def _is_layer(owner: object) -> bool:
    return isinstance(owner, nn.Module) and not isinstance(owner, Metric)


def _only_assign(changes: list[Change], layer: nn.Module) -> bool:
    return all(target is layer for _, target, _ in changes)


def _is_of_sharding(value: object) -> bool:
    is_torchs = type(value).__module__.startswith(("torch.distributed", "torch._dynamo"))
    return is_torchs or _is_layer(value) or isinstance(value, nn.Parameter)
