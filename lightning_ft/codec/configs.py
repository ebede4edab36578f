"""OmegaConf containers as plain dicts and lists, and back.

Interpolations are resolved by the sender: they may point outside the container, and a resolver is code.
"""

import re
from enum import Enum
from pathlib import Path
from typing import Any

from omegaconf import MISSING, DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

# The lookbehind keeps a long run of backslashes from taking quadratic time.
_INTERPOLATION = re.compile(r"(?<!\\)(\\*)\$\{")
_LEAVES = (type(None), bool, int, float, str, bytes)


def values_of(config: DictConfig | ListConfig) -> Any:
    if isinstance(config, DictConfig):
        return {key: _value_at(config, key) for key in config}
    return [_value_at(config, index) for index in range(len(config))]


def config_from(values: object) -> DictConfig | ListConfig:
    if type(values) not in (dict, list):
        raise ValueError("a config is a dict or a list")
    return (DictConfig if type(values) is dict else ListConfig)(_inert(values))


def _value_at(config: Any, key: Any) -> object:
    try:
        value = config[key]
    except OmegaConfBaseException:
        return MISSING  # Reading it fails on the receiver, as it does here.
    return values_of(value) if isinstance(value, DictConfig | ListConfig) else value


def _inert(value: Any) -> Any:
    cls = type(value)
    if cls is dict:
        return {_leaf(key): _inert(item) for key, item in value.items()}
    if cls is list or cls is tuple:
        return [_inert(item) for item in value]
    return _INTERPOLATION.sub(r"\1\1\\${", value) if cls is str else _leaf(value)


def _leaf(value: object) -> object:
    # OmegaConf would take a dataclass for a schema, and call its default factories.
    if type(value) not in _LEAVES and not issubclass(type(value), Path | Enum):
        raise ValueError(f"a config cannot hold a {type(value).__name__}")
    return value


def holds_only_plain_values(values: object) -> bool:
    try:
        _inert(values)
    except ValueError:
        return False
    return True
