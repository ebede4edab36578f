"""Loaders that can only be read from front to back, and only by the replica that built them."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_leaves

from lightning_ft.data.seeds import derive, reseed, seeded
from lightning_ft.healing.digests import digest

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

    def __init__(self, loader: Iterable[Any], seed: int) -> None:
        self.loader = loader
        self.bookmark: Bookmark | None = None
        """Where the next batch begins. Set it before the first read to spare a stateful loader the way there."""
        self._seed = seed
        self._cursor: _Cursor | None = None

    def batch(self, epoch: int, position: int) -> Any:
        cursor = self._cursor
        if cursor is None or cursor.epoch != epoch or cursor.position > position:
            cursor = self._cursor = self._open(epoch, position)
        batch = END
        while cursor.position <= position and cursor.upcoming is not END:
            batch = cursor.upcoming if cursor.position == position else END
            cursor.position += 1
            self._read_ahead(cursor)
        return batch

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
        self._cursor, start = None, 0
        if self.bookmark is not None and self.bookmark[0] == epoch and 0 < self.bookmark[1] <= position:
            _, start, state = self.bookmark
            self.loader.load_state_dict(state)  # type: ignore[attr-defined]
        with seeded(derive(self._seed, epoch)):
            cursor = _Cursor(epoch, start, iter(self.loader))
        self._read_ahead(cursor)
        return cursor

    def _read_ahead(self, cursor: _Cursor) -> None:
        if hasattr(self.loader, "state_dict") and hasattr(self.loader, "load_state_dict"):
            self.bookmark = (cursor.epoch, cursor.position, self.loader.state_dict())
        reseed(derive(self._seed, cursor.epoch, cursor.position))
        cursor.upcoming = next(cursor.iterator, END)


def fingerprint(batch: Any) -> str | None:
    """Equal for equal batches. None if the batch holds nothing that can be compared."""
    leaves = [leaf for part in tree_leaves(batch) for leaf in _opened(part)]
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    plain = [leaf.tolist() if hasattr(leaf, "__array__") else leaf for leaf in leaves if not isinstance(leaf, Tensor)]
    plain = [leaf for leaf in plain if isinstance(leaf, str | bytes | int | float | list)]
    return f"{digest(tensors)}{derive(0, repr(plain))}" if tensors or plain else None


def _opened(value: Any) -> list[Any]:
    """Looks one level into a batch class of the user's own."""
    return [value] if isinstance(value, Tensor) or not hasattr(value, "__dict__") else tree_leaves(vars(value))
