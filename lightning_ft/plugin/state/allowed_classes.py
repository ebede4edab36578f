"""The classes that a snapshot may hold without `weights_only=False`: plain data, and those of the program's state."""

import argparse
import collections
import datetime
import decimal
import enum
import fractions
import functools
import inspect
import pathlib
import random
import sys
import types
import typing
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import omegaconf
import torch
from lightning.pytorch import Trainer
from torch import nn
from torch._weights_only_unpickler import _get_allowed_globals
from torch.utils.data import DataLoader, Dataset

from lightning_ft.attributes.walk import FRAMEWORK, SCALARS, is_installed
from lightning_ft.codec import classes
from lightning_ft.plugin.state.pickle_needs import Need, needs_of_value

_MOST_OBJECTS_IN_AN_ATTRIBUTE = 10_000
_MODULE_INTERNALS = frozenset(vars(nn.Module()))
_RUN_BY_UNPICKLING = ("__new__", "__setstate__", "__del__", "__getattr__", "__getattribute__", "__setattr__")
_RUN_BY_FILLING = ("__setitem__", "append", "extend", "add")
_MADE_LATER = ("torch.nn.modules.", "torch.optim.")
"""Layers, optimizers and schedulers, which a program often makes only after the checkpoint is loaded."""
_RARE_NODES = ("nodes:EnumNode", "base:UnionNode")
_RUN_ANYTHING = (
    *(f"builtins:{name}" for name in ("eval", "exec", "compile", "open", "getattr", "setattr", "type", "__import__")),
    *("_operator:getitem", "_operator:attrgetter", "_operator:methodcaller", "operator:attrgetter"),
    *("operator:methodcaller", "torch.storage:_load_from_bytes", "torch.serialization:load"),
)
_PACKAGES_THAT_RUN_ANYTHING = ("_pickle", "cloudpickle", "dill", "importlib", "os", "pickle", "posix", "subprocess")


class AllowedClasses:
    """Make it where Lightning loads a checkpoint, after `setup`: a later start will have just the same there."""

    def __init__(self, trainer: Trainer) -> None:
        self._own = {need for need in _needs_of_program(trainer) if not _runs_anything(need)}

    def refuse(self, needs: Iterable[Need]) -> set[Need]:
        return {need for need in beyond_torch(needs) - _plain_data() - self._own if not _runs_no_code(need)}


def beyond_torch(needs: Iterable[Need]) -> set[Need]:
    """What `weights_only=True` refuses, given `torch.serialization.add_safe_globals`."""
    names = set(_get_allowed_globals())
    for each in torch.serialization.get_safe_globals():
        names.add(each[1] if isinstance(each, tuple) else f"{each.__module__}.{each.__qualname__}")
    known = {need for need in needs if need.use in ("hold", "call", "blank") and need.name.replace(":", ".") in names}
    return set(needs) - known - {Need("fill", "collections:OrderedDict"), Need("fill", "collections:Counter")}


def _needs_of_program(trainer: Trainer) -> Iterator[Need]:
    module = trainer.lightning_module
    stateful = [*trainer.callbacks, *filter(None, [trainer.datamodule])]  # type: ignore[attr-defined]
    # Each part may be unfit to pickle, or not be ready yet. It is then in no snapshot, or is reported with the first.
    for owner in (module, *stateful):
        with suppress(Exception):
            yield from needs_of_value((owner.hparams, type(owner.hparams)))
        with suppress(Exception):
            yield from needs_of_value(None if owner is module else owner.state_dict())
        for name, value in list(vars(owner).items()):
            if type(value) not in SCALARS and name not in _MODULE_INTERNALS:
                yield from _needs_of_attribute(value, (type(trainer), type(module), Dataset, DataLoader))
        for hook in ("configure_optimizers", "on_save_checkpoint", "state_dict"):
            with suppress(Exception):
                yield from _named_in(getattr(owner, hook, None))
    for layer in module.modules():
        if type(layer).get_extra_state is not nn.Module.get_extra_state:
            with suppress(Exception):
                yield from needs_of_value(layer.get_extra_state())


def _needs_of_attribute(value: object, without: tuple[type, ...]) -> set[Need]:
    with suppress(Exception):
        return needs_of_value(value, without=without, most_objects=_MOST_OBJECTS_IN_AN_ATTRIBUTE)
    return set()


def _named_in(hook: Any) -> Iterator[Need]:
    """What a hook that has yet to run will put into the state, such as a scheduler with its function."""
    function = inspect.unwrap(getattr(hook, "__func__", hook))
    if not (inspect.isfunction(function) and _is_the_programs(str(function.__module__))):
        return
    for value in map(function.__globals__.get, function.__code__.co_names):
        if inspect.isfunction(value) or inspect.isclass(value):
            name = f"{value.__module__}:{value.__qualname__}"
            yield from (Need("hold", name), Need("blank", name))
            methods = (key for key, member in vars(value).items() if inspect.isfunction(member) and key[:2] != "__")
            yield from (Need("hold", f"{name}().{key}") for key in methods)


@functools.cache
def _plain_data() -> frozenset[Need]:
    """Any program's state may come to hold these."""
    config = omegaconf.OmegaConf.create({"list": [0]})
    moment = datetime.datetime.fromtimestamp(0, datetime.timezone.utc)
    samples = [
        *(bool, int, float, complex, str, bytes, list, tuple, set, dict, type(None), collections.deque, pathlib.Path),
        *(b"", range(0), slice(0), frozenset(), collections.deque([0]), collections.defaultdict(int, key=0)),
        *(argparse.Namespace(), types.SimpleNamespace(), functools.partial(int), decimal.Decimal(), random.Random(0)),
        *(fractions.Fraction(), moment, moment.date(), moment.time(), pathlib.Path(), pathlib.PurePosixPath()),
        *(np.zeros(1), np.float32(), np.random.default_rng(0), np.random.RandomState(0), torch.Generator()),
        *(config, type(config), type(config.list), omegaconf.AnyNode()),
        *(omegaconf.StringNode(), omegaconf.IntegerNode(), omegaconf.FloatNode(), omegaconf.BooleanNode()),
        *(omegaconf.BytesNode(), omegaconf.PathNode()),
        *(getattr(typing, name) for name in ("Dict", "List", "Optional", "Tuple", "Union")),
    ]
    return frozenset(needs_of_value(samples) | {Need("blank", f"omegaconf.{name}") for name in _RARE_NODES})


def _runs_no_code(need: Need) -> bool:
    """For a class that the program has imported, and of which it has no instance yet."""
    outer, _, member = need.name.rpartition(".")
    if need.use == "hold" and (owner := _find(outer)) and issubclass(owner, enum.Enum):
        return member in owner.__members__
    kind: Any = _find(need.name)
    if kind is None:
        return False
    if enum.Enum in kind.__mro__:
        return need.use == "hold" or (need.use == "call" and not _is_written(kind._missing_))
    is_known = classes.family_of(kind) or _is_the_programs(kind.__module__) or kind.__module__.startswith(_MADE_LATER)
    methods = {"blank": _RUN_BY_UNPICKLING, "fill": _RUN_BY_FILLING}.get(need.use)
    return bool(is_known and methods and not any(_is_written(getattr(kind, name, None)) for name in methods))


def _find(name: str) -> type | None:
    with suppress(classes.UnknownClass, ValueError):
        return classes.find(name)
    return None


def _is_written(method: object) -> bool:
    """By somebody other than Python, torch and Lightning, whose versions only set attributes."""
    function = getattr(method, "__func__", method)
    if not inspect.isfunction(function) or function.__code__.co_filename == "<string>":
        return False
    return str(function.__module__).partition(".")[0] not in ("dataclasses", "enum", "torch", *FRAMEWORK)


def _is_the_programs(module: str) -> bool:
    return module.partition(".")[0] not in (*sys.stdlib_module_names, *FRAMEWORK) and not is_installed(module)


def _runs_anything(need: Need) -> bool:
    package = need.name.partition(":")[0].partition(".")[0]
    return need.use == "alter" or need.name in _RUN_ANYTHING or package in _PACKAGES_THAT_RUN_ANYTHING
