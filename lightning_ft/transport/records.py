"""The records by which the members of a gloo group find each other, and their way through the store."""

import struct
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import Store

from lightning_ft.transport.sockets import Address, parse_sockaddr

_LENGTH = struct.Struct("N")
_SHORTEST_PAUSE_S = 0.001
_LONGEST_PAUSE_S = 0.1


class Cancelled(Exception):
    """A wait for the store was called off."""


class Record(NamedTuple):
    """What we need of gloo's private format: a host name and a `sockaddr`, each after its length, then numbers."""

    listener: Address
    has_sequence_numbers: bool

    @classmethod
    def parse(cls, raw: bytes) -> "Record":
        (name_length,) = _LENGTH.unpack_from(raw)
        (address_length,) = _LENGTH.unpack_from(raw, _LENGTH.size + name_length)
        start = 2 * _LENGTH.size + name_length
        return cls(parse_sockaddr(raw[start : start + address_length]), len(raw) > start + address_length)


def wait_until(is_done: Callable[[], bool], cancelled: threading.Event) -> None:
    """Polls, ever more slowly. A store's own `wait` cannot be cancelled, and logs a warning when it times out."""
    start = time.monotonic()
    while not is_done():
        pause_s = min(max((time.monotonic() - start) / 4, _SHORTEST_PAUSE_S), _LONGEST_PAUSE_S)
        if cancelled.wait(pause_s):
            raise Cancelled


def delete_records(store: Store, prefix: str, size: int) -> None:
    """Removes a finished group's keys from the store."""
    for name in (*range(size), "count", "complete"):
        store.delete_key(f"{prefix}/{name}")


class RecordStore(Store):
    """The store as gloo sees it: waits can be cancelled, and a full mesh fetches all its records in one request."""

    def __init__(
        self,
        store: Store,
        prefix: str,
        size: int,
        *,
        lazy: bool,
        cancelled: threading.Event,
        on_record: Callable[[int, Address], None],
    ) -> None:
        """`on_record` hears of each member's listener before gloo uses it, ours first and before any store call."""
        super().__init__()
        self._store = store
        self._prefix = prefix
        self._size = size
        self._lazy = lazy
        self._cancelled = cancelled
        self._on_record = on_record
        self._records: dict[int, bytes] = {}

    def set(self, key: str, value: bytes) -> None:  # type: ignore[override]
        rank = _rank_in(key)
        self._remember(rank, value)
        self._check_cancelled()
        self._store.set(self._key(rank), value)  # type: ignore[arg-type]
        # Only the last to arrive writes "complete", so that the others poll one key instead of one for each member.
        if not self._lazy and self._store.add(self._key("count"), 1) == self._size:
            self._store.set(self._key("complete"), "")

    def wait(self, keys: Sequence[str], timeout: timedelta | None = None) -> None:
        """Does nothing: gloo follows each `wait` with a `get`, which waits."""

    def get(self, key: str) -> bytes:
        rank = _rank_in(key)
        self._check_cancelled()
        if rank not in self._records:
            awaited = [self._key(rank if self._lazy else "complete")]
            wait_until(lambda: self._store.check(awaited), self._cancelled)
            ranks = [rank] if self._lazy else [other for other in range(self._size) if other not in self._records]
            for other, raw in zip(ranks, self._store.multi_get([self._key(other) for other in ranks]), strict=True):
                self._remember(other, bytes(raw))
        return self._records[rank]

    def _remember(self, rank: int, raw: bytes) -> None:
        record = Record.parse(raw)
        if not record.has_sequence_numbers:
            # A member whose environment turns rank-as-sequence-number off would read past the end, and crash.
            raw += struct.pack(f"{self._size}n", *range(self._size))
        self._records[rank] = raw
        self._on_record(rank, record.listener)

    def _check_cancelled(self) -> None:
        if self._cancelled.is_set():
            raise Cancelled

    def _key(self, name: int | str) -> str:
        return f"{self._prefix}/{name}"


def _rank_in(key: str) -> int:
    """Gloo's keys are `<device>/<rank>`, and our groups have one device."""
    return int(key.rpartition("/")[2])
