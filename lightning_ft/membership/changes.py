"""The difference between two states, so that what a machine reads of a large run does not grow with the run.

A change proves nothing: its controller may have lost the compare-and-set. What counts is the digest of the result.
"""

import dataclasses
import hashlib
from difflib import SequenceMatcher
from typing import Any

import msgspec
from msgspec.structs import asdict

from lightning_ft.membership.records import Change, RunSpec, Splice, State
from lightning_ft.membership.rules import assign_shards

_DIGEST_BYTES = 16
_VIEW = "view."
_OWNERS, _MEMBERS = f"{_VIEW}owners", f"{_VIEW}members"


def digest_of(state: State) -> bytes:
    return hashlib.sha256(msgspec.msgpack.encode(state)).digest()[:_DIGEST_BYTES]


def between(old: State, new: State) -> Change:
    """Both have a view."""
    before, after = _fields(old), _fields(new)
    keeps_owners = None
    if before[_OWNERS] != after[_OWNERS]:
        # One loss can move the shard of every slot that is away, so the rule is shorter than its outcome.
        keeps_owners = after[_OWNERS] != _owners(after, ())
        before[_OWNERS] = _owners(after, before[_OWNERS] if keeps_owners else ())
    values, splices = {}, {}
    for name, value in after.items():
        if isinstance(value, dict | tuple) and type(before[name]) is type(value):
            if found := _splices(_items(before[name]), _items(value)):
                splices[name] = found
        elif value != before[name]:
            values[name] = value
    return Change(values, splices, keeps_owners)


def apply(old: State, change: Change) -> State:
    """A change that was made for another state gives a wrong one, or any exception."""
    fields = _fields(old) | change.values
    for name in fields:
        if name == _OWNERS and change.keeps_owners is not None:
            fields[name] = _owners(fields, fields[name] if change.keeps_owners else ())
        if name in change.splices:
            items = _items(fields[name])
            for start, stop, inserted in reversed(change.splices[name]):
                items[start:stop] = inserted
            fields[name] = dict(items) if isinstance(fields[name], dict) else items
    view = {name.removeprefix(_VIEW): fields.pop(name) for name in list(fields) if name.startswith(_VIEW)}
    return msgspec.msgpack.decode(msgspec.msgpack.encode(fields | {"view": view}), type=State)


def _fields(state: State) -> dict[str, Any]:
    """With the view's in place of the view, and its members before its owners."""
    fields = asdict(state)
    view = fields.pop("view")
    return fields | {_VIEW + field.name: getattr(view, field.name) for field in dataclasses.fields(view)}


def _owners(fields: dict[str, Any], previous: tuple[int, ...]) -> tuple[int, ...]:
    slots, spec = [slot for slot, _ in fields[_MEMBERS]], msgspec.convert(fields["spec"], RunSpec)
    return assign_shards(len(fields[_OWNERS]), slots, previous, spec.workers)


def _items(value: Any) -> list[Any]:
    return list(value.items() if isinstance(value, dict) else value)


def _splices(old: list[Any], new: list[Any]) -> list[Splice]:
    steps = SequenceMatcher(None, old, new).get_opcodes() if old != new else ()
    return [(start, stop, new[first:last]) for kind, start, stop, first, last in steps if kind != "equal"]
