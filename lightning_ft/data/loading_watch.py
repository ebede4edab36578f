"""What loading a batch changes in a map-style dataset.

A flag that loading raises, or a number that it changes only together with another attribute, is a *marker*: it says
what this process has opened or cached. Another process must keep its own, or it would look for what it does not have.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from lightning_ft.attributes.records import GENERATORS, Record, record_of
from lightning_ft.attributes.walk import Cell, settings_in

_FIRST_WATCHED_BATCHES = 8
_WATCH_EVERY_N_BATCHES = 61
_NUMBERS = (int, float, bool)

MARKERS: dict[str, bool] = {}
"""For each attribute of a class that loading has changed, whether it is a marker. Datasets come and go."""


def is_marker(cell: Cell) -> bool:
    return MARKERS.get(f"{cell.owner}.{cell.key}", False)


def learn_markers(seen: Mapping[str, bool]) -> None:
    for name, is_one in seen.items():
        MARKERS[name] = MARKERS.get(name, True) and is_one


def settings_of(dataset: object, collate: object, suffix: str = "") -> Iterator[Cell]:
    seen: set[int] = set()
    yield from settings_in(f"dataset{suffix}", dataset, seen)
    yield from settings_in(f"collate_fn{suffix}", collate, seen)


def numbers_of(dataset: object, collate: object) -> list[Cell]:
    return [cell for cell in settings_of(dataset, collate) if type(cell.value) in _NUMBERS and not is_marker(cell)]


class LoadingWatch:
    """Compares a dataset's numbers around each batch, and its generators now and then."""

    def __init__(self, dataset: object, collate: object) -> None:
        self.flaw: str | None = None
        """What has changed, in case this is a loader's worker, where it can be neither saved nor set."""
        self._sources = dataset, collate
        self._count = 0
        self._numbers: list[Cell] = []
        self._changed: set[str] = set()

    def around(self, load: Callable[[], Any]) -> Any:
        generators: list[tuple[Cell, Record]] = []
        if self._count < _FIRST_WATCHED_BATCHES or self._count % _WATCH_EVERY_N_BATCHES == 0:
            cells = list(settings_of(*self._sources))
            self._numbers = [cell for cell in cells if type(cell.value) in _NUMBERS]
            generators = [(cell, record_of(cell.value)) for cell in cells if isinstance(cell.value, GENERATORS)]
        self._count += 1
        before = [dict(cell.holder) for cell in self._numbers]
        batch = load()
        for cell, attributes in zip(self._numbers, before, strict=True):
            self._judge(cell, attributes)
        for cell, record in generators:
            if record_of(cell.holder[cell.key]) != record:
                self.flaw = f"the loader's workers draw from {cell.name}, a generator that cannot be saved there"
        return batch

    def _judge(self, cell: Cell, before: dict[str, Any]) -> None:
        """A number that changes only once is taken to have been computed on demand."""
        old, new = before.get(cell.key), cell.holder.get(cell.key)
        if old is new or (type(old) in _NUMBERS and type(new) in _NUMBERS and old == new):
            return
        has_company = any(type(v) not in _NUMBERS and v is not before.get(key) for key, v in cell.holder.items())
        learn_markers({f"{cell.owner}.{cell.key}": has_company or (old is False and new is True)})
        if cell.name in self._changed and not is_marker(cell):
            self.flaw = self.flaw or f"the loader's workers change {cell.name}, which cannot be saved there"
        self._changed.add(cell.name)
