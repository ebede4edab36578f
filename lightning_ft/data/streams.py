"""Loaders that can only be read from front to back, and only by the replica that built them."""

import copy
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from lightning_ft.data.seeds import derive, reseed, seeded

END: Any = object()
"""Stands for the batch after the last."""

Bookmark = tuple[int, int, dict[str, Any]]
"""An epoch, a position in it, and the loader's `state_dict` there."""


@dataclass
class _Cursor:
    epoch: int
    position: int
    iterator: Iterator[Any]
    upcoming: Any = END


class Stream:
    """Reads one batch ahead, since the replicas have to know that a batch is the last before they train on it."""

    def __init__(self, loader: Iterable[Any], seed: int, reason: str = "a stream") -> None:
        self.loader = loader
        self.reason = reason
        """What keeps this loader from being sharded."""
        self.bookmark: Bookmark | None = None
        """Where the next batch begins. Set it before the first read to spare a stateful loader the way there."""
        self._seed = seed
        self._cursor: _Cursor | None = None

    def batch(self, epoch: int, position: int, *, last: bool = False) -> Any:
        """Positions must rise within an epoch. With `last`, no batch is read ahead, only to be thrown away.

        A replacement may join after the end of its stream. Its last batch then pads the epoch's final step.
        """
        cursor = self._cursor
        if cursor is None or cursor.epoch != epoch:
            cursor = self._cursor = self._open(epoch, position)
        batch = END
        while cursor.position <= position and cursor.upcoming is not END:
            batch, cursor.upcoming = cursor.upcoming, END
            cursor.position += 1
            # Only where the next boundary may need it: a loader's state can be slow to get.
            if cursor.position > position:
                self._mark(epoch, cursor.position)
            if not (last and cursor.position > position):
                self._read_ahead(cursor)
        return batch

    def distance_to(self, epoch: int, position: int) -> int:
        """How many batches the first read has to discard on its way there."""
        if self._cursor is not None:
            return 0
        marked_epoch, marked, _ = self.bookmark or (epoch, 0, None)
        return position - marked if marked_epoch == epoch and marked <= position else position

    @property
    def has_more(self) -> bool:
        return self._cursor is not None and self._cursor.upcoming is not END

    def whole(self, seed: int) -> Iterator[Any]:
        """All batches, under random numbers that are the same on every replica."""
        reseed(seed)
        iterator = iter(self.loader)
        for position in itertools.count():
            reseed(derive(seed, position))
            if (batch := next(iterator, END)) is END:
                return
            yield batch

    def _open(self, epoch: int, position: int) -> _Cursor:
        bookmark = self.bookmark if self._cursor is None else None
        self._cursor, start = None, 0  # Ends the old workers before new ones start.
        with seeded(derive(self._seed, epoch)):
            if bookmark is not None and bookmark[:2] <= (epoch, position):
                self.loader.load_state_dict(copy.deepcopy(bookmark[2]))  # type: ignore[attr-defined]
                if bookmark[0] == epoch:
                    start = bookmark[1]
                else:
                    # The state takes effect in an iterator. What outlasts that one carries over into this epoch.
                    iter(self.loader)
                    reseed(derive(self._seed, epoch))
            cursor = _Cursor(epoch, start, iter(self.loader))
        self._read_ahead(cursor)
        return cursor

    def _read_ahead(self, cursor: _Cursor) -> None:
        reseed(derive(self._seed, cursor.epoch, cursor.position))
        cursor.upcoming = next(cursor.iterator, END)
        if cursor.upcoming is END:
            self._mark(cursor.epoch + 1, 0)

    def _mark(self, epoch: int, position: int) -> None:
        if hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict"):
            # A copy, since the state may hold a list that reading ahead changes.
            self.bookmark = (epoch, position, copy.deepcopy(self.loader.state_dict()))
