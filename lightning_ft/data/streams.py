"""Loaders that can only be read from front to back, and only by the replica that built them."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

from lightning_ft.attributes.walk import settings_in
from lightning_ft.data.bookmarks import Bookmark
from lightning_ft.data.copies import copy_of
from lightning_ft.data.reader import END, Reader
from lightning_ft.data.seeds import derive, reseed, seed_generator
from lightning_ft.data.seeking import Seek, seek_unchecked

__all__ = ["END", "Bookmark", "Stream"]

_NO_BOOKMARK = "the stream went on without a bookmark to check its place against"
_STALE_BOOKMARK = "the stream went on from a bookmark of an earlier epoch, so its place could not be checked"
_OLD_BOOKMARK = "the snapshot is from an earlier release, and has nothing to check the stream's place against"
_UNCOPIED = "a step was done again on a batch that cannot be copied, and may have edited it the first time"


@dataclass(frozen=True)
class _Answer:
    """One call of `batch`, and how things stood after it."""

    asked: tuple[int, int]
    batch: Any
    is_copy: bool
    has_more: bool
    bookmark: Bookmark | None


class Stream:
    """Reads one batch ahead, since the replicas have to know that a batch is the last before they train on it."""

    def __init__(self, loader: Iterable[Any], seed: int, reason: str = "a stream") -> None:
        self.loader = loader
        self.reason = reason
        """What keeps this loader from being sharded."""
        self.bookmark: Bookmark | None = None
        """Where the next batch begins. Set it before the first read to go on where another process was."""
        self.has_more = False
        self.flaw: str | None = None
        """Why the batches may not be those of an uninterrupted run. It completes "bit-exact: no, because"."""
        self._seeking: Callable[[], AbstractContextManager[None]] = nullcontext
        self._later_flaw: str | None = None
        self._seed = seed
        self._reader = Reader(loader, seed)
        self._is_entered = False
        self._marked: tuple[Bookmark | None, bool] | None = None
        self._kept: list[_Answer] = []
        self._to_repeat: deque[_Answer] = deque()

    def observe(self, on_start: Callable[[int], None], seeking: Callable[[], AbstractContextManager[None]]) -> None:
        """`on_start` gets the epoch of each new iterator. `seeking` is around reading again what has been trained on.

        Neither may refer to this stream, or its workers would outlive it until the next garbage collection.
        """
        self._reader.on_start, self._seeking = on_start, seeking

    def batch(self, epoch: int, position: int, *, last: bool = False) -> Any:
        """Positions must rise within an epoch. With `last`, no batch is read ahead, only to be thrown away.

        A replacement may join after the end of its stream. Its last batch then pads the epoch's final step.
        """
        while self._to_repeat:
            if (answer := self._to_repeat.popleft()).asked == (epoch, position):
                return self._repeat(answer)
        reader = self._reader
        if self._marked is not None and not self._kept:
            self._marked = self.bookmark, self.has_more  # It may have been assigned since the mark.
        try:
            batch = self._read(epoch, position, last)
        except BaseException:
            # A collective of the loader's has failed, which has ended its generator. It is sought as a new one is.
            self._is_entered = False
            if self.bookmark is None:
                self._start_afresh()
            raise
        self.bookmark, self.has_more = reader.place, reader.upcoming is not END
        if self._marked is not None:
            kept = batch if batch is END else copy_of(batch)
            is_copy = batch is END or kept is not batch or isinstance(batch, int | float | str | bytes | tuple)
            self._kept.append(_Answer((epoch, position), kept, is_copy, self.has_more, self.bookmark))
        return batch

    def seed_by(self, rank: int) -> None:
        """From now on it draws other random numbers than the other ranks do, and begins again."""
        self._seed = derive(self._seed, "rank", rank)
        self._start_afresh(seeds_generators=True)
        self.bookmark, self.has_more, self._is_entered, self._kept = None, False, False, []

    def mark(self) -> None:
        """A step begins. Its batches are kept until the next mark."""
        self._marked, self._kept = (self.bookmark, self.has_more), []

    def unmark(self) -> None:
        """The step is committed, and nothing is kept until the next begins."""
        self._marked, self._kept = None, []

    def rewind(self) -> None:
        """The step is abandoned, and will ask for its batches again."""
        if self._marked is not None and self._kept:
            self.bookmark, self.has_more = self._marked
            self._to_repeat.extendleft(reversed(self._kept))
            self._kept = []

    def distance_to(self, epoch: int, position: int) -> int:
        """How many batches the first read has to discard on its way there. More, if a state turns out not to work."""
        if self._is_entered:
            return 0
        if (bookmark := self._bookmark_before(epoch, position)) is None:
            return position
        if isinstance(bookmark, dict):
            distance, marked = Seek(self._reader, bookmark).distance, (bookmark["epoch"], bookmark["position"])
        else:
            distance, marked = 0, bookmark[:2]
        return distance + position - (marked[1] if marked[0] == epoch else 0)

    def whole(self, seed: int) -> Iterator[Any]:
        """All batches, under random numbers that are the same on every replica."""
        reseed(seed)
        iterator = iter(self.loader)
        for position in itertools.count():
            reseed(derive(seed, position))
            if (batch := next(iterator, END)) is END:
                return
            yield batch

    def _start_afresh(self, *, seeds_generators: bool = False) -> None:
        reader = self._reader
        reader.leave()
        for attribute in reader.fresh.values():
            attribute.put_back()
        for cell in settings_in("", getattr(self.loader, "dataset", self.loader), set()) if seeds_generators else ():
            seed_generator(cell.value, derive(self._seed, cell.name))
        self._reader = Reader(self.loader, self._seed)
        self._reader.on_start = reader.on_start

    def _read(self, epoch: int, position: int, last: bool) -> Any:
        if not self._is_entered:
            with self._seeking():
                self._enter(epoch, position)
            self._is_entered = True
        if self._reader.epoch != epoch:
            self.flaw = self.flaw or self._later_flaw
            self._reader.open(epoch)
        return self._reader.advance(position + 1, last=last)

    def _repeat(self, answer: _Answer) -> Any:
        self._kept.append(answer)
        self.bookmark, self.has_more = answer.bookmark, answer.has_more
        if not answer.is_copy:
            self.flaw = self.flaw or _UNCOPIED
        return END if answer.batch is END else copy_of(answer.batch)

    def _bookmark_before(self, epoch: int, position: int) -> Bookmark | None:
        if (bookmark := self.bookmark) is None:
            return None
        marked = (bookmark["epoch"], bookmark["position"]) if isinstance(bookmark, dict) else bookmark[:2]
        return bookmark if marked <= (epoch, position) else None

    def _enter(self, epoch: int, position: int) -> None:
        bookmark = self._bookmark_before(epoch, position)
        if isinstance(bookmark, dict):
            seek = Seek(self._reader, bookmark)
            seek.run(for_later_epoch=bookmark["epoch"] < epoch)
            self.flaw, self._later_flaw = seek.flaw, seek.later_flaw
            if (bookmark["epoch"] + 1, 0) < (epoch, position):
                self.flaw = self.flaw or _STALE_BOOKMARK
        elif bookmark is not None:
            seek_unchecked(self._reader, bookmark, epoch)
            self.flaw = _OLD_BOOKMARK
        elif position or self.bookmark:
            self.flaw = _NO_BOOKMARK
