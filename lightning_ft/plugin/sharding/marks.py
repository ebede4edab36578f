"""Tells the caller's layers that a call has trained from those that were put in or moved since.

A weight on the meta device has no value by which to know it, and one that a hook makes is not there at all. So each
layer carries a mark, which also goes into its copies.
"""

from collections.abc import Container, Iterable
from typing import TypedDict

from torch import Tensor, nn

from lightning_ft.plugin.sharding import state

MARK = "_lightning_ft_trained"
"""On a layer, its `Mark`. On a parameter on the meta device, `True`."""


class Mark(TypedDict):
    path: str
    """Of the folder that has its weights."""
    names: list[str]
    """The layer's, in that folder."""
    lacking: list[str]
    """The weights that only the folder has, by their names within the layer."""
    meta: dict[str, Tensor]


def held_by(module: nn.Module) -> dict[str, Tensor]:
    """The weights that have values."""
    weights = state.weights_by_name(module).items()
    return {name: weight for name, weight in weights if not (nn.parameter.is_lazy(weight) or weight.is_meta)}


def put(module: nn.Module, path: str, lacking: Iterable[str]) -> None:
    layers = _layers_of(module)
    for layer in layers.values():
        meta: dict[str, Tensor] = dict(_meta_parameters(layer))
        vars(layer)[MARK] = Mark(path=path, names=[], lacking=[], meta=meta)
        for parameter in meta.values():
            vars(parameter)[MARK] = True
    for name, layer in layers.items():
        vars(layer)[MARK]["names"].append(name)
    for name in lacking:
        owner = _nearest(layers, name)
        vars(layers[owner])[MARK]["lacking"].append(name.removeprefix(_joined(owner, "")))


def remove(module: nn.Module) -> None:
    for layer in module.modules():
        vars(layer).pop(MARK, None)


class Changes:
    """What has become of the module's layers since the call that wrote `path`. None: no folder can be read for it."""

    def __init__(self, module: nn.Module, path: str | None) -> None:
        self.strays: list[str] = []
        """Trained weights without values, that are not in `path` under their present names."""
        self._held = set(held_by(module))
        self._is_in_place: dict[str, bool] = {}
        self._replaced: set[str] = set()
        for name, layer in _layers_of(module).items():
            mark: Mark = vars(layer).get(MARK) or Mark(path="", names=[], lacking=[], meta={})
            self._is_in_place[name] = is_in_place = mark["path"] == path and name in mark["names"]
            others = {key: each for key, each in _meta_parameters(layer).items() if mark["meta"].get(key) is not each}
            self._replaced |= {_joined(name, key) for key in others}
            strays = [key for key, each in others.items() if MARK in vars(each)]
            strays += [] if is_in_place else [key for key in mark["lacking"] if key not in others]
            self.strays += [whole for key in strays if (whole := _joined(name, key)) not in self._held]

    def is_new(self, name: str) -> bool:
        """Whether what the folder has under this name was another weight's. Those with values are not judged."""
        is_in_place = self._is_in_place[_nearest(self._is_in_place, name)]
        return name not in self._held and (name in self._replaced or not is_in_place)


def _layers_of(module: nn.Module) -> dict[str, nn.Module]:
    return {state.plain_name(name): layer for name, layer in module.named_modules(remove_duplicate=False)}


def _meta_parameters(layer: nn.Module) -> dict[str, nn.Parameter]:
    return {key: each for key, each in layer.named_parameters(recurse=False, remove_duplicate=False) if each.is_meta}


def _nearest(layers: Container[str], name: str) -> str:
    """The innermost of the layers that a weight lies in."""
    while (name := name.rpartition(".")[0]) and name not in layers:
        pass
    return name


def _joined(layer: str, key: str) -> str:
    return f"{layer}.{key}" if layer else key
