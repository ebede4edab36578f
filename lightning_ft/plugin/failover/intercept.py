"""Replaces a method on one of the user's objects, in this replica only."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def intercept(owner: object, name: str, replacement: Callable[..., Any]) -> None:
    vars(owner)[name] = _Replacement(owner, name, replacement)


class _Replacement:
    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the owner gets its own method back, and not this replica's sockets and threads."""
        return functools.partial, (_call_stock, self._owner, self._name)


def _call_stock(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner, type(owner))(*args, **kwargs)
