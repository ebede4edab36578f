"""Reads a loader epoch by epoch under fixed seeds, and notes what another process would need to get as far."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from lightning_ft.codec import Codec
from lightning_ft.data.bookmarks import Closing, History, Opening, Place, State
from lightning_ft.data.loader_state import Attribute, Attributes
from lightning_ft.data.seeds import derive, reseed, seeded
from lightning_ft.transport.digests import fingerprint

END: Any = object()
"""Stands for the batch after the last."""

MOST_REPEATED_BATCHES = 5000
"""How far a loader is taken through its past again, for state that nothing else restores. The others wait meanwhile."""


class Reader:
    """A loader, and the iterator of its current epoch. Until `open`, that is an empty one of no epoch."""

    def __init__(self, loader: Iterable[Any], seed: int) -> None:
        self.loader: Any = loader
        self.fresh = Attributes(loader)
        self.on_start: Callable[[int], None] = lambda epoch: None
        self.epoch = -1
        self.position = 0
        self.reads = 0
        self.digest: str | None = ""
        self.upcoming = END
        self.opening: Opening = {
            "attributes": {},
            "first": None,
            "is_first_epoch": True,
            "set_by_reading": [],
            "set_by_hooks": None,
            "history": None,
            "is_hidden": False,
        }
        self.closing: Closing | None = None
        with_workers = [each for each in self.fresh.data_loaders if each.num_workers]
        self.has_persistent_workers = any(each.persistent_workers for each in with_workers)
        workers = max((each.num_workers for each in with_workers), default=0)
        self.lag = workers if workers > 1 or self.has_persistent_workers else 0
        """How many batches the state in a bookmark is behind, so that each worker has to show one that is known."""
        self.states: deque[State] = deque(maxlen=self.lag + 1)
        self._seed = seed
        self._iterator: Iterator[Any] = iter(())
        self._at_start = self.fresh
        self._at_end: Attributes | None = None
        self._residue: dict[str, tuple[Attribute, object]] = {}

    @property
    def place(self) -> Place:
        is_due = self.states and self.states[0]["position"] == self.position - self.lag
        return {
            "epoch": self.epoch,
            "position": self.position,
            "reads": self.reads,
            "digest": self.digest,
            "opening": self.opening,
            "state": self.states[0] if is_due else None,
            "closing": self.closing,
        }

    def open(self, epoch: int) -> None:
        """Leaves the current epoch wherever it is, and reads the first batch of this one ahead."""
        before, is_first = self.opening, self.epoch < 0
        by_hooks = None if self._at_end is None else self._known(Attributes(self.loader).changed_since(self._at_end))
        history = None if is_first or not before["history"] else _extended(before["history"], self.epoch, self.reads)
        self.leave()
        self.start(epoch)
        self.read_ahead()
        now = Attributes(self.loader)
        is_hidden = self.has_persistent_workers or now.shares_an_iterator_with(self._at_start)
        by_reading = self._known({*before["set_by_reading"], *now.changed_since(self._at_start)})
        # Those too that are still fresh, since a generator may be seeded differently each time that it is built.
        attributes = self._at_start.values_beyond(self.fresh) | self._at_start.values_at(by_reading)
        if is_first:
            history = {"attributes": attributes, "epochs": [], "is_whole": True}
        self.opening = {
            "attributes": attributes,
            "first": self.digest,
            "is_first_epoch": is_first,
            "set_by_reading": by_reading,
            "set_by_hooks": by_hooks,
            "history": history if is_first or is_hidden else None,
            "is_hidden": is_hidden,
        }

    def leave(self) -> None:
        """Ends the old workers before new ones start."""
        self._iterator, self.upcoming = iter(()), END
        if self._residue:
            now = Attributes(self.loader)
            for path, (before, loaded) in self._residue.items():
                if path in now and now[path].held is loaded:
                    before.put_back()
            self._residue = {}

    def start(self, epoch: int, state: Any = None) -> None:
        """Makes the epoch's iterator, from the loader's own state if one is given, and reads nothing."""
        self.epoch, self.position, self.reads, self.digest = epoch, 0, 0, ""
        self.closing, self._at_end = None, None
        self.states.clear()
        self.on_start(epoch)
        self._at_start = before = Attributes(self.loader)
        with seeded(derive(self._seed, epoch)):
            if state is not None:
                self.loader.load_state_dict(state)
            self._iterator = iter(self.loader)
        if state is not None:
            # Loaders keep the state that they were given, or a flag that they are resuming, until they are read to
            # the end (litdata) or for good (Hugging Face). The next epoch would begin where this one was entered.
            now = Attributes(self.loader)
            self._residue = {
                path: (before[path], now[path].held)
                for path in now.changed_since(before).difference(self.opening["set_by_reading"])
                if path in before and path in self.fresh and isinstance(before[path].held, bool | None)
            }

    def read_ahead(self) -> None:
        reseed(derive(self._seed, self.epoch, self.position))
        self.upcoming = next(self._iterator, END)
        self.reads += 1
        latest = "end" if self.upcoming is END else fingerprint(self.upcoming)
        if self.digest is None or latest is None:
            self.digest = None
        else:
            self.digest = xxhash.xxh3_128_hexdigest((self.digest + latest).encode())

    def advance(self, position: int, *, last: bool = False) -> Any:
        """Up to that position or the end. Returns the last batch on the way, and END if there was none."""
        batch = END
        while self.position < position and self.upcoming is not END:
            batch, self.upcoming = self.upcoming, END
            self.position += 1
            # Only where the next boundary may need it: a loader's state can be slow to get.
            if self.position >= position - self.lag:
                self._note_state()
            if not (last and self.position == position):
                self.read_ahead()
        if self.upcoming is END and self.closing is None:
            self._close()
        return batch

    def jump_to_end(self, place: Place) -> None:
        """For a loader that has been given all that the rest of the epoch would have changed."""
        self.position, self.reads, self.digest = place["position"], place["reads"], place["digest"]
        self.upcoming, self.closing, self._at_end = END, place["closing"], Attributes(self.loader)
        self.states.extend(filter(None, [place["state"]]))

    def _known(self, paths: set[str]) -> list[str]:
        """Those that mean something to a loader that has just been built."""
        return sorted(paths.intersection(self.fresh))

    def _note_state(self) -> None:
        if not (hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict")):
            return
        try:
            encoded = Codec(None).dumps(self.loader.state_dict())
        except Exception:
            self.states.clear()  # It takes arguments, or is not plain data. Reading again does without.
            return
        self.states.append({"position": self.position, "digest": self.digest, "encoded": encoded})

    def _close(self) -> None:
        is_exhausted = self.reads > self.position
        if is_exhausted and not self.lag:
            self._note_state()
        self._at_end = now = Attributes(self.loader)
        changed = now.changed_since(self._at_start).difference(self._residue)
        is_all = all(path in self.fresh and None not in (now[path].value, self.fresh[path].value) for path in changed)
        by_reading = self._known(changed.union(self.opening["set_by_reading"]))
        attributes = now.values_beyond(self.fresh) | now.values_at(by_reading)
        self.closing = {"attributes": attributes, "is_all": is_all, "is_exhausted": is_exhausted}
        self.opening = {**self.opening, "set_by_reading": by_reading}


def length_of(history: History) -> int:
    return sum((stop - first) * reads for first, stop, reads in history["epochs"])


def _extended(history: History, epoch: int, reads: int) -> History:
    epochs = history["epochs"]
    if not history["is_whole"] or length_of(history) + reads > MOST_REPEATED_BATCHES:
        return {**history, "epochs": [(epochs[0][0] if epochs else epoch, epoch + 1, 1)], "is_whole": False}
    if epochs and epochs[-1][1:] == (epoch, reads):
        return {**history, "epochs": [*epochs[:-1], (epochs[-1][0], epoch + 1, reads)]}
    return {**history, "epochs": [*epochs, (epoch, epoch + 1, reads)]}
