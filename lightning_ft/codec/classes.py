"""Finds the program's own classes by name, and makes their instances without running any of their code."""

import dataclasses
import enum
import functools
import inspect
import sys
from collections.abc import Collection, Mapping
from types import MemberDescriptorType
from typing import Any

# Nothing down here imports Lightning.
_ATTRIBUTE_DICTS = [f"{package}.utilities.data:AttributeDict" for package in ("lightning.fabric", "lightning_fabric")]


class Unsendable(Exception):
    """A value is not plain data. `steps` gathers the way to it, innermost first."""

    def __init__(self, value: object, flaw: str = "") -> None:
        cls = type(value)
        super().__init__(f"a {cls.__module__}.{cls.__qualname__}".replace("builtins.", "") + (flaw and f" that {flaw}"))
        self.steps: list[str] = []


class UnknownClass(Exception):
    """A message names a class that this process has not imported."""


def name_of(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


@functools.lru_cache(maxsize=1024)
def find(name: str) -> type:
    module, path = name.split(":", 1)
    found: object = sys.modules.get(module)
    for attribute in path.split("."):
        # Statically, since a module's __getattr__ may import.
        found = inspect.getattr_static(found, attribute, None)
    if not issubclass(type(found), type):
        raise UnknownClass(f"it holds a {name[:200]!r}, and this replica has imported no such class")
    return found  # type: ignore[return-value]


@functools.lru_cache(maxsize=1024)
def family_of(cls: type) -> str | None:
    """The name of the kind that rebuilds the class's instances, if there is one."""
    if issubclass(cls, enum.Enum):
        return "enum"
    if name_of(cls) in _ATTRIBUTE_DICTS:
        return "AttributeDict"
    if hasattr(cls, "__del__"):
        return None
    native = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    if native is tuple and hasattr(cls, "_fields"):
        return "namedtuple"
    if native is object and dataclasses.is_dataclass(cls):
        return "dataclass"
    return "str subclass" if native is str else None


def is_findable(cls: type) -> bool:
    try:
        if find(name_of(cls)) is cls:
            return True
        find.cache_clear()  # A notebook may have defined it again.
        return find(name_of(cls)) is cls
    except UnknownClass:
        return False


def attributes_of(instance: object) -> dict[str, Any]:
    cls: type = type(instance)
    attributes = dict(object.__getattribute__(instance, "__dict__")) if cls.__dictoffset__ else {}
    attributes.pop("__orig_class__", None)  # Left by calling Generic[T].
    for name, slot in _slots_of(cls).items():
        try:
            attributes[name] = slot.__get__(instance)
        except AttributeError:
            continue
    return attributes


def with_attributes(instance: Any, attributes: Mapping[str, Any]) -> Any:
    cls: type = type(instance)
    slots = _slots_of(cls)
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(instance, value)
        elif type(name) is str:
            object.__getattribute__(instance, "__dict__")[name] = value
        else:
            raise ValueError(f"{name!r} is not the name of a field")
    return instance


def enum_key(member: enum.Enum) -> str | int:
    if member._name_ in type(member).__members__:
        return member._name_
    if not _has_stock_flags(type(member)):
        raise Unsendable(member, "is not one of its class's named members")
    return member._value_


def enum_member(cls: type[enum.Enum], key: str | int) -> enum.Enum:
    if type(key) is str:
        return cls._member_map_[key]
    if type(key) is not int or not _has_stock_flags(cls):
        raise ValueError(f"{name_of(cls)} has no such member")
    return cls(key)


def _has_stock_flags(cls: type) -> bool:
    """Whether the standard library alone makes the combinations of these flags."""
    return issubclass(cls, enum.Flag) and cls._missing_.__module__ == "enum"


def inert_keys(keys: Collection[object]) -> Collection[object]:
    for key in keys:
        if type(key) is not str and type(key) is not int and _runs_code_as_key(key):
            raise Unsendable(key, "is used as a key and has, or holds something with, its own __hash__ or __eq__")
    return keys


def _runs_code_as_key(value: object) -> bool:
    """Whether putting the value into a set or a dict would call a `__hash__` or `__eq__` that somebody wrote."""
    cls: type = type(value)
    family = family_of(cls)
    if family not in (None, "enum") and any(map(_is_handwritten, (cls.__hash__, cls.__eq__))):
        return True
    if issubclass(cls, tuple):
        return any(map(_runs_code_as_key, tuple.__iter__(value)))  # type: ignore[arg-type]
    return family == "dataclass" and any(map(_runs_code_as_key, attributes_of(value).values()))


def _is_handwritten(method: object) -> bool:
    return inspect.isfunction(method) and method.__code__.co_filename != "<string>"


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if isinstance(member, MemberDescriptorType)
    }
