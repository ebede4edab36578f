"""Brings a loader that has just been built to a bookmark, by the shortest way that gives the batches it describes."""

import copy
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_ft.codec import Codec
from lightning_ft.data.bookmarks import Closing, History, Place, State
from lightning_ft.data.loader_state import Attributes, Value
from lightning_ft.data.reader import MOST_REPEATED_BATCHES, Reader, length_of

_INCOMPARABLE = "the stream's batches hold objects that cannot be compared, so its place could not be checked"
_DIFFERENT = "the stream gave other batches when it was read again; does it shuffle without a seed?"
_HIDDEN = (
    "the stream gave other batches when it was read again; it shuffles without a seed, or its persistent workers or "
    "an iterator that it keeps have state that could not be restored"
)
_LEFT_IN_WORKERS = "what the stream's persistent workers kept of a loaded state for later epochs could not be checked"
_NOT_SET = "the stream's attribute {} is set between epochs by something other than on_train_epoch_start"


@dataclass(frozen=True)
class _Way:
    distance: int
    """How many batches it reads and discards."""
    go: Callable[[], bool]
    """Whether it has arrived."""


class Seek:
    """One search for a place."""

    def __init__(self, reader: Reader, place: Place) -> None:
        self.flaw: str | None = None
        self.later_flaw: str | None = None
        """One that counts from the next epoch on."""
        self._reader = reader
        self._place = place
        self._opening = place["opening"]
        self._found = Attributes(reader.loader)
        """As the start hooks of the epoch that is asked for have left them."""

    @property
    def distance(self) -> int:
        """If the first way leads there."""
        return self._ways()[0].distance

    def run(self, *, for_later_epoch: bool) -> None:
        reader, found = self._reader, self._found
        if not self._arrive():
            self.flaw = _HIDDEN if self._opening["is_hidden"] else _DIFFERENT
        if self._place["digest"] is None:
            self.flaw = _INCOMPARABLE
        if for_later_epoch:
            Attributes(reader.loader).carry(self._set_by_hooks(found))
        elif self.flaw:
            by_reading = self._opening["set_by_reading"]
            values = found.values_beyond(reader.fresh)
            Attributes(reader.loader).carry({path: values[path] for path in values if path not in by_reading})

    def _arrive(self) -> bool:
        *shortcuts, longest = self._ways()
        for way in shortcuts:
            # A loader may refuse a state or an attribute in any manner. An error of its own comes again below.
            with suppress(Exception):
                if way.go():
                    return True
        with suppress(Exception):
            return longest.go()
        self._reset(self._found.values_beyond(self._reader.fresh))
        return self._read_epoch()

    def _ways(self) -> list[_Way]:
        reader, place, opening = self._reader, self._place, self._opening
        position, state, closing, history = place["position"], place["state"], place["closing"], opening["history"]
        by_state = []
        if state and closing and not reader.lag:
            by_state = [_Way(0, partial(self._load_end, state, closing))]
        elif state:
            by_state = [_Way(position - state["position"], partial(self._load, state))]
        if opening["is_hidden"] and history:
            repeat = _Way(length_of(history) + position, partial(self._repeat, history))
            # A state that is loaded stays in persistent workers, out of our sight, so it is for long ways only.
            is_short = history["is_whole"] and repeat.distance <= MOST_REPEATED_BATCHES
            ways = [] if is_short and reader.has_persistent_workers else by_state
            if reader.has_persistent_workers and history["is_whole"] and history["epochs"]:
                # Workers that only count the epochs need no more than the start of each.
                brief: History = {**history, "epochs": [(first, stop, 1) for first, stop, _ in history["epochs"]]}
                ways.append(_Way(length_of(brief) + position, partial(self._repeat, brief, gives_up=True)))
            return [*ways, repeat]
        # Only a second epoch can show that attributes are all that carries over.
        if closing and closing["is_all"] and not opening["is_first_epoch"]:
            by_state.append(_Way(1, partial(self._skip_to_end, closing)))
        return [*by_state, _Way(position, self._read_again)]

    def _load(self, state: State) -> bool:
        reader = self._reader
        self._reset(self._opening["attributes"])
        reader.start(self._place["epoch"], Codec(None).loads(state["encoded"]))
        reader.position = reader.reads = state["position"]
        reader.digest = state["digest"]
        reader.states.append(state)
        reader.read_ahead()
        arrived = self._read_on()
        if arrived and reader.has_persistent_workers:
            self.later_flaw = _LEFT_IN_WORKERS
        return arrived

    def _load_end(self, state: State, closing: Closing) -> bool:
        """No batch is left to compare. The state takes effect in an iterator, and what outlasts that carries over."""
        self._reset(self._opening["attributes"])
        self._reader.start(self._place["epoch"], Codec(None).loads(state["encoded"]))
        self._end(closing)
        return True

    def _skip_to_end(self, closing: Closing) -> bool:
        self._reset(self._opening["attributes"])
        if not self._begins_alike():
            return False
        self._end(closing)
        return True

    def _end(self, closing: Closing) -> None:
        reader = self._reader
        if closing["is_exhausted"]:
            reader.leave()
        Attributes(reader.loader).carry(closing["attributes"])
        reader.jump_to_end(self._place)

    def _read_again(self) -> bool:
        self._reset(self._opening["attributes"])
        return self._read_epoch()

    def _repeat(self, history: History, *, gives_up: bool = False) -> bool:
        reader = self._reader
        self._reset(history["attributes"])
        for first, stop, reads in history["epochs"]:
            for epoch in range(first, stop):
                reader.start(epoch)
                reader.read_ahead()
                reader.advance(reads - 1)
                reader.leave()
        reader.opening = self._opening
        Attributes(reader.loader).carry(self._opening["attributes"])
        return (self._begins_alike() or not gives_up) and self._read_on()

    def _read_epoch(self) -> bool:
        self._begins_alike()
        return self._read_on()

    def _begins_alike(self) -> bool:
        self._reader.start(self._place["epoch"])
        self._reader.read_ahead()
        return self._opening["first"] in (None, self._reader.digest)

    def _read_on(self) -> bool:
        reader, place = self._reader, self._place
        reader.advance(place["position"], last=place["reads"] == place["position"])
        return reader.reads == place["reads"] and place["digest"] in (None, reader.digest)

    def _reset(self, values: dict[str, Value]) -> None:
        """Undoes an earlier attempt, then makes the loader a fresh one but for these values."""
        reader = self._reader
        reader.leave()
        reader.opening = self._opening
        for data_loader in reader.fresh.data_loaders:
            data_loader._iterator = None  # Persistent workers would keep the dataset as it was.
        now = Attributes(reader.loader)
        for path, attribute in self._found.items():
            if not attribute.is_like(now.get(path)):
                attribute.put_back()
        self._found.carry(reader.fresh.values_at(self._found.changed_since(reader.fresh)) | values)

    def _set_by_hooks(self, found: Attributes) -> dict[str, Value]:
        """What this process's hooks have set for the later epoch, as opposed to what they set once, long ago."""
        opening, fresh = self._opening, self._reader.fresh
        known, here = opening["set_by_hooks"], found.values_beyond(fresh)
        values = {
            path: value
            for path, value in here.items()
            if value != opening["attributes"].get(path) and (known is None or path not in opening["set_by_reading"])
        }
        for path in known or ():
            if path not in found or (value := found[path].value) is None:
                continue
            if path in here or path in opening["set_by_reading"] or path not in opening["attributes"]:
                values[path] = value
            else:
                self.flaw = self.flaw or _NOT_SET.format(path.lstrip("."))
        return values


def seek_unchecked(reader: Reader, bookmark: tuple[int, int, dict[str, Any]], epoch: int) -> None:
    """To a bookmark of release 0.1, which has nothing but the loader's own state."""
    reader.start(epoch, copy.deepcopy(bookmark[2]))
    if bookmark[0] == epoch:
        reader.position = reader.reads = bookmark[1]
        reader.read_ahead()
    else:
        # The state takes effect in an iterator. What outlasts that one carries over into this epoch.
        reader.open(epoch)
