"""What the protocol needs of a coordinator."""

from collections.abc import Sequence
from typing import Protocol


class CoordinatorUnavailable(Exception):
    """No answer in time. A write may or may not have been applied."""


class Coordinator(Protocol):
    """One run's keys. One thread uses it at a time, each call has a deadline, and no write is ever sent twice."""

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        """The latest values, None where there is none. The keys need not all be read at the same instant."""

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        """Atomically stores `value` if the key holds `expected`, and returns what it holds now. None means absent."""

    def close(self) -> None: ...
