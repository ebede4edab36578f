"""Lists of millions of indices, and of their batches, that take neither a Python object each nor time to open."""

import functools
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DistributedSampler

from lightning_ft.transport.digests import fingerprint

_BATCHES_IN_A_CHUNK = 1024
_INDICES_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Computed(Sequence[Any]):
    """Each item is made when it is asked for."""

    length: int
    item: Callable[[int], Any]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, position: Any) -> Any:
        return self.item(range(self.length)[position])


@functools.lru_cache(maxsize=1)
def _permutation(length: int, seed: int) -> np.ndarray:
    dtype = torch.int32 if length < 2**31 else torch.int64
    return torch.randperm(length, generator=torch.Generator().manual_seed(seed), dtype=dtype, device="cpu").numpy()


class Split:
    """What `DistributedSampler.__iter__` would give each rank now. That lists all the samples for every one."""

    def __init__(self, sampler: DistributedSampler[Any], items: Sequence[Any] | None = None) -> None:
        """`items`: what the indices stand for."""
        self._length = len(sampler.dataset)  # type: ignore[arg-type]
        self._total, self._size = sampler.total_size, sampler.num_replicas
        self._items = items
        self._order = _permutation(self._length, sampler.seed + sampler.epoch) if sampler.shuffle else None

    @staticmethod
    def fits(sampler: DistributedSampler[Any]) -> bool:
        """Not if the dataset has shrunk or grown since, on which torch has its own say."""
        length, total = len(sampler.dataset), sampler.total_size  # type: ignore[arg-type]
        return 0 < total <= length if sampler.drop_last else 0 < length <= total

    def count(self, rank: int) -> int:
        return len(range(rank, self._total, self._size))

    def samples(self, rank: int, start: int, count: int) -> list[Any]:
        places = range(rank, self._total, self._size)[start : start + count]
        indices = np.arange(places.start, places.stop, places.step) % self._length  # The padding starts over.
        listed = (indices if self._order is None else self._order[indices]).tolist()
        return listed if self._items is None else [self._items[index] for index in listed]

    def batches(self, rank: int, batch_size: int | None, *, drop_last: bool) -> Computed:
        count = self.count(rank)
        if batch_size is None:
            return Computed(count, lambda position: self.samples(rank, position, 1)[0])
        length = count // batch_size if drop_last else -(-count // batch_size)
        return Computed(length, lambda position: self.samples(rank, position * batch_size, batch_size))


class QuickSampler(DistributedSampler[Any]):
    """The same order, for a batch sampler of the user's own to draw from."""

    def __iter__(self) -> Iterator[Any]:
        if not Split.fits(self):
            return super().__iter__()
        split, rank = Split(self), self.rank
        starts = range(0, split.count(rank), _INDICES_AT_ONCE)
        return chain.from_iterable(split.samples(rank, start, _INDICES_AT_ONCE) for start in starts)


class Listing(Sequence[Any]):
    """All that a sampler yields. Integers, and lists of them, are kept in arrays."""

    def __init__(self, batches: Iterable[Any]) -> None:
        rest = iter(batches)
        self._chunks = list(map(_packed, iter(lambda: list(islice(rest, _BATCHES_IN_A_CHUNK)), [])))
        self._length = sum(map(len, self._chunks))

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, position: Any) -> Any:
        chunk, place = divmod(range(self._length)[position], _BATCHES_IN_A_CHUNK)
        return self._chunks[chunk][place]

    def fingerprint(self) -> str | None:
        parts = [fingerprint(chunk) for chunk in self._chunks]
        return None if None in parts else fingerprint(parts)


@dataclass(frozen=True)
class _Packed:
    numbers: bytes
    kind: type
    """A dataset may tell Python's integers from numpy's."""
    ends: "array[int] | None"
    """Of the batches. None if each is a single number."""

    def __len__(self) -> int:
        return len(self.numbers) // 8 if self.ends is None else len(self.ends) - 1

    def __getitem__(self, place: int) -> Any:
        numbers = np.frombuffer(self.numbers, np.int64)
        if self.ends is None:
            return self.kind(numbers[place])
        batch = numbers[self.ends[place] : self.ends[place + 1]]
        return batch.tolist() if self.kind is int else list(batch)


def _packed(batches: list[Any]) -> _Packed | list[Any]:
    is_nested = set(map(type, batches)) == {list}
    numbers = list(chain.from_iterable(batches)) if is_nested else batches
    kinds = set(map(type, numbers))
    if kinds not in ({int}, {np.int64}):
        return batches
    try:
        packed = array("q", numbers).tobytes()
    except OverflowError:
        return batches
    return _Packed(packed, kinds.pop(), array("q", accumulate(map(len, batches), initial=0)) if is_nested else None)
