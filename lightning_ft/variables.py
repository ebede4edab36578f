"""`LIGHTNING_FT_*` variables, for programs in which a library builds the strategy from its name."""

import difflib
import functools
import inspect
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from typing import Any, TypeVar, cast

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.settings import Settings

F = TypeVar("F", bound=Callable[..., None])

_PREFIX = "LIGHTNING_FT_"
_TEXTS = ("coordinator", "interface")
_OF_SHARDING = ("data_parallel_size", "tensor_parallel_size", "save_distributed_checkpoint")
_SETTINGS = (*(field.name for field in fields(Settings)), *_TEXTS, *_OF_SHARDING)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_LIKENESS_OF_A_TYPO = 0.8


def with_variables(init: F) -> F:
    """For a strategy's `__init__`. A variable gives a setting that the call does not; an empty one counts as unset."""
    _, *parameters = inspect.signature(init).parameters
    names = [name for name in _SETTINGS if name in parameters]

    @functools.wraps(init)
    def wrapper(self: object, *args: Any, **given: Any) -> None:
        texts, passed = _read(names), {*parameters[: len(args)], *given}
        found = {name: _parse(name, texts[name]) for name in names if name in texts and name not in passed}
        try:
            init(self, *args, **given, **found)
        except ConfigurationError as error:
            if not (sources := [_PREFIX + name.upper() for name in found if name in str(error)]):
                raise
            raise ConfigurationError(f"{error} It comes from {' and '.join(sources)}.") from None

    return cast(F, wrapper)


def _read(names: list[str]) -> dict[str, str]:
    """It points out misspellings of `names` only, so that a subclass and its base do not both."""
    texts = {}
    for variable, value in os.environ.items():
        # They often come from a file.
        if variable.upper().startswith(_PREFIX) and (text := value.removeprefix("\ufeff").strip()):
            texts[name := variable[len(_PREFIX) :].lower()] = text
            like = [] if name in _SETTINGS else difflib.get_close_matches(name, _SETTINGS, 1, _LIKENESS_OF_A_TYPO)
            if like and like[0] in names:
                say(f"{variable} is not a setting, and is ignored; did you mean {_PREFIX}{like[0].upper()}?")
    return texts


def _parse(name: str, text: str) -> object:
    """What is none of these is left to the argument's own check."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if name in _TEXTS:
        return text
    if name == "stop_signal" and text.upper() in signal.Signals.__members__:
        return int(signal.Signals[text.upper()])
    for number in (int, float):
        with suppress(ValueError):
            return number(text)
    return text.lower()
