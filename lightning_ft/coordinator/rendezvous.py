"""The store through which the members of one gloo group find each other."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.coordinator.url import Endpoint, format_endpoint


class Rendezvous:
    """The part of torch's `Store` that a group needs, served by a `StoreServer`.

    It connects on first use. Each call raises `OSError` within `timeout`, and none waits for a key.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._client = StoreClient(endpoint)
        self._lock = threading.Lock()  # with lazy connections, gloo reads records from threads of its own
        weakref.finalize(self, self._client.close)

    def set(self, key: str, value: bytes | str) -> None:
        with self._call() as deadline:
            self._client.set(key, value.encode() if isinstance(value, str) else value, deadline)

    def add(self, key: str, amount: int) -> int:
        with self._call() as deadline:
            return self._client.add(key, amount, deadline)

    def check(self, keys: Sequence[str]) -> bool:
        with self._call() as deadline:
            return self._client.has_all(keys, deadline)

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        with self._call() as deadline:
            values = self._client.get_many(keys, deadline)
            if not all(values) and not self._client.has_all(keys, deadline):
                raise OSError("it no longer holds the group's records")
            return values

    def delete_key(self, key: str) -> bool:
        with self._call() as deadline:
            return self._client.delete(key, deadline)

    def close(self) -> None:
        """Waits for a call that is under way."""
        with self._lock:
            self._client.close()

    @contextmanager
    def _call(self) -> Iterator[float]:
        try:
            with self._lock, self._client.call(self._timeout) as deadline:
                yield deadline
        except OSError as error:
            raise OSError(f"The store at {format_endpoint(self._endpoint)} failed: {error}") from None
