"""Follows the values of cells from look to look, puts earlier ones back, and takes over another process's."""

import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_ft.attributes.records import (
    ABSENT,
    CONTAINERS,
    Reading,
    Record,
    Records,
    begin_record,
    finish,
    is_stand_in,
    rebuild,
    record_of,
    stand_in_for,
)
from lightning_ft.attributes.undo import refill
from lightning_ft.attributes.walk import SCALARS, Cell, version_of

_SMALL_BYTES = 4096


class _Sight(NamedTuple):
    """A cell as it was last seen."""

    cell: Cell
    reading: Reading
    contents: Any = None
    """A container's items, by reference."""
    version: int = 0
    leaves: list[tuple[object, int]] | None = None
    """Of a container of tensors on a GPU, with their versions."""

    @property
    def record(self) -> Record:
        return finish(self.reading)


Sights = Mapping[str, _Sight]


class Tracker:
    """The first look is the baseline, which a replacement has by itself. Only what has changed since is reported."""

    def __init__(self) -> None:
        self.changed: set[str] = set()
        self._sights: dict[str, _Sight] = {}
        self._has_looked = False

    @property
    def records(self) -> Records:
        return Records({name: self._sights[name].reading for name in sorted(self.changed)})

    @property
    def sights(self) -> Sights:
        return dict(self._sights)

    def look(self, cells: Iterable[Cell], *, thorough: bool) -> set[str]:
        """Returns what has changed since the last look. Unless `thorough`, `cells` need not be all.

        Nor is a GPU then awaited for what has changed before, which is taken to have changed again.
        """
        sights, news, seen = self._sights, set[str](), set[str]()
        unread: list[tuple[_Sight, _Sight]] = []
        for cell in cells:
            seen.add(cell.name)
            last = sights.get(cell.name)
            if last is not None and last.cell.value is cell.value and last.cell.holder is cell.holder:
                is_still = not thorough and cell.name not in self.changed and _looks_untouched(last)
                if is_still or (type(cell.value) in SCALARS and last.reading is not ABSENT):
                    continue
            sight = sights[cell.name] = _see(cell, last, trusts_items=not thorough or cell.name in self.changed)
            compares = thorough or cell.name not in self.changed
            if last is not None and compares and callable(sight.reading):
                unread.append((last, sight))
            elif last is None or (last.record if compares else last.reading) != sight.reading:
                news.add(cell.name)
        news.update(sight.cell.name for last, sight in unread if last.record != sight.record)
        for name, (cell, reading, _, _, _) in list(sights.items()):
            if name not in seen and reading is not ABSENT and _is_gone(cell, thorough):
                sights[name] = _Sight(cell._replace(value=None), ABSENT)
                news.add(name)
        if not self._has_looked:
            self._has_looked, news = True, set()
        self.changed |= news
        return news

    def changed_since(self, earlier: Sights) -> set[str]:
        """Call it after a look."""
        return {name for name, now in self._sights.items() if name not in earlier or earlier[name].record != now.record}

    def rebound_since(self, earlier: Sights) -> set[str]:
        """The cells that hold another object now, which their records need not tell. Call it after a look."""
        now = self._sights
        return {
            n for n, then in earlier.items() if is_stand_in(then.record) and now[n].cell.value is not then.cell.value
        }

    def remember(self) -> Callable[[], None]:
        """Returns a function that, after a look, takes back all changes from now on as if they had never been."""
        sights, changed = self.sights, set(self.changed)

        def forget() -> None:
            self.restore(sights, self.changed | self.rebound_since(sights))
            self.changed = set(changed)

        return forget

    def restore(self, earlier: Sights, names: Collection[str]) -> None:
        """Call it after a look."""
        # What is removed goes first, since the container that held it may then be filled as a whole.
        for name in sorted(names, key=lambda name: name in earlier and earlier[name].record is not ABSENT):
            now, then = self._sights[name], earlier.get(name)
            if then is None or then.record is ABSENT:
                _remove(now.cell)
                self._sights[name] = _Sight(now.cell._replace(value=None), ABSENT)
            elif then is not now:
                value = then.cell.value
                if then.contents is not None:
                    refill(value, then.contents)
                if not is_stand_in(then.record) and record_of(value) != then.record:
                    value = rebuild(then.record, value)
                _assign(then.cell, value)
                self._sights[name] = _see(then.cell._replace(value=value), None, trusts_items=False)

    def adopt(self, records: Mapping[str, Record], holders: Mapping[str, Any]) -> list[str]:
        """Call it after a thorough look. Returns the cells whose objects this process lacks, and cannot be sent."""
        own = {name: sight.record for name, sight in self._sights.items()}
        lacking = [name for name, record in records.items() if is_stand_in(record) and own.get(name) != record]
        # Its other attributes may say that such an object has been made, and then it never would be.
        incomplete = {name.rpartition(".")[0] for name in lacking}
        sharers = Counter(id(sight.cell.value) for sight in self._sights.values())
        agreeing = Counter((id(self._sights[n].cell.value), r) for n, r in records.items() if n in self._sights)
        for name, record in sorted(records.items(), key=lambda item: item[1] != ABSENT):
            owner, _, key = name.rpartition(".")
            if own.get(name, ABSENT) == record or is_stand_in(record) or owner in incomplete:
                continue
            cell = self._sights[name].cell if name in own else Cell(name, holders.get(owner), key, None)
            if record == ABSENT:
                _remove(cell)
            elif cell.holder is not None:
                in_place = sharers[id(cell.value)] == agreeing[id(cell.value), record]
                _assign(cell, rebuild(record, cell.value if in_place else None))
        return lacking

    def rebase(self, changed: Iterable[str]) -> None:
        """After a look: only these count as changed."""
        self.changed = {name for name in changed if name in self._sights}


def _see(cell: Cell, last: _Sight | None, *, trusts_items: bool) -> _Sight:
    value = cell.value
    contents: Any = None
    if isinstance(value, CONTAINERS):
        contents = dict(value) if isinstance(value, dict) else list(value)
    if cell.is_opened or cell.is_weight:
        return _Sight(cell, stand_in_for(value), contents)
    earlier: Record = ()
    kept = 0
    # A log that grows with each step would cost ever more. A list of a fixed length may be changed in place.
    is_log = trusts_items and last is not None and type(value) is type(last.contents) is list
    if is_log and last is not None and (len(value) > len(last.contents) or last.version):
        kept = len(last.contents) if len(value) >= len(last.contents) and _begins_with(value, last.contents) else 0
        earlier = last.record if kept else ()
    if kept and is_stand_in(earlier):
        return _Sight(cell, stand_in_for(value), contents, 1)
    reading = begin_record(value, earlier, kept)
    leaves = _leaves_of(value) if callable(reading) and not kept else None
    return _Sight(cell, reading, contents, 1 if kept else version_of(value), leaves)


def _leaves_of(value: Any) -> list[tuple[object, int]] | None:
    """None if one of them could change unseen."""
    leaves = tree_leaves(value)
    is_traceable = all(type(leaf) in SCALARS or isinstance(leaf, Tensor) for leaf in leaves)
    return [(leaf, version_of(leaf)) for leaf in leaves] if is_traceable else None


def _is_gone(cell: Cell, is_look_thorough: bool) -> bool:
    """For one that a look has not come across."""
    is_item_in_bulk = cell.is_weight and cell.name.endswith("]")
    if is_item_in_bulk and (is_look_thorough or (not isinstance(cell.holder, dict) and cell.key >= len(cell.holder))):
        return True
    return isinstance(cell.holder, dict) and cell.key not in cell.holder


def _begins_with(items: list[Any], start: list[Any]) -> bool:
    return all(map(operator.is_, items, start))


def _looks_untouched(last: _Sight) -> bool:
    """Spares reading a constant again and again, if it is large or on a device."""
    value = last.cell.value
    if last.cell.is_opened or last.record is ABSENT:
        return False
    if last.leaves is not None:
        now = _leaves_of(value) or []
        if [(id(leaf), version) for leaf, version in now] == [(id(leaf), version) for leaf, version in last.leaves]:
            return True
    is_costly = is_stand_in(last.record) or len(last.record) > 100 or len(last.record[-1]) > _SMALL_BYTES
    if isinstance(value, Tensor):
        return (is_costly or not value.is_cpu) and version_of(value) == last.version
    return is_costly and (len(value) == len(last.contents) if last.contents is not None else is_stand_in(last.record))


def _assign(cell: Cell, value: Any) -> None:
    holder = cell.holder
    if isinstance(holder, dict) or (not isinstance(holder, tuple) and cell.key < len(holder)):
        holder[cell.key] = value


def _remove(cell: Cell) -> None:
    if isinstance(cell.holder, dict):
        cell.holder.pop(cell.key, None)
