"""OmegaConf containers as plain dicts and lists, and back.

Interpolations are resolved by the sender: they may point outside the container, and a resolver is code.
"""

import re
from enum import Enum
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from lightning_ft.codec.classes import Unsendable

# The lookbehind keeps a long run of backslashes from taking quadratic time.
_INTERPOLATION = re.compile(r"(?<!\\)(\\*)\$\{")
_LEAVES = (type(None), bool, int, float, str, bytes)


def plain_values(config: DictConfig | ListConfig) -> Any:
    try:
        values = _values_of(config)
        inert(values)
    except RecursionError:
        raise Unsendable(config, "contains itself") from None
    except ValueError:
        raise Unsendable(config, "holds objects") from None
    return values


def _values_of(config: DictConfig | ListConfig) -> Any:
    if isinstance(config, DictConfig):
        return {key: _value_at(config, key) for key in config}
    return [_value_at(config, index) for index in range(len(config))]


def _value_at(config: Any, key: Any) -> object:
    try:
        value = config[key]
    except OmegaConfBaseException:
        return MISSING  # Reading it fails on the receiver, as it does here.
    return _values_of(value) if isinstance(value, DictConfig | ListConfig) else value


def inert(value: Any) -> Any:
    """The values with every interpolation escaped."""
    cls = type(value)
    if cls is dict:
        return {_leaf(key): inert(item) for key, item in value.items()}
    if cls is list or cls is tuple:
        return [inert(item) for item in value]
    return _INTERPOLATION.sub(r"\1\1\\${", value) if cls is str else _leaf(value)


def _leaf(value: object) -> object:
    # OmegaConf would take a dataclass for a schema, and call its default factories.
    if type(value) not in _LEAVES and not issubclass(type(value), Path | Enum):
        raise ValueError(f"a config cannot hold a {type(value).__name__}")
    return value
