"""The coordinator on torch's `TCPStore`: embedded in a supervisor, standalone, or hosted by torchrun's agent."""

import socket
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

from torch.distributed import TCPStore

from lightning_ft.coordinator.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.coordinator.layout import (
    EMPTY,
    LOCKED,
    NEW_KEYS,
    RETENTION_S,
    ROOT,
    VALUE_MARK,
    run_prefix,
    write_counter,
)
from lightning_ft.coordinator.store_client import StoreClient
from lightning_ft.coordinator.url import Endpoint, format_endpoint
from lightning_ft.deadlines import seconds_until
from lightning_ft.errors import ConfigurationError

_OWN_SERVER_TIMEOUT_S = 60.0
_LOCK_POLL_S = 0.001
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class TcpCoordinator:
    """One run's keys in a `TCPStore`."""

    def __init__(self, endpoint: Endpoint, run: str, timeout: float) -> None:
        self._endpoint = endpoint
        self._client = StoreClient(endpoint, timeout)
        self._prefix = run_prefix(run)
        self._counter = write_counter(run)
        self._timeout = timeout

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        with self._call():
            return [_decode(stored) for stored in self._client.get_many([self._prefix + key for key in keys])]

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        if expected == value:
            return self.read([key])[0]
        old, new = _encode(expected), _encode(value)
        deadline = time.monotonic() + self._timeout
        with self._call():
            while True:
                stored = self._client.count_and_compare_set(self._counter, NEW_KEYS, self._prefix + key, old, new)
                if stored != LOCKED:
                    # The store answers with the expected value if the key is absent.
                    return None if stored == old else _decode(stored)
                time.sleep(min(_LOCK_POLL_S, seconds_until(deadline)))

    def close(self) -> None:
        self._client.close()

    @contextmanager
    def _call(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            where = format_endpoint(self._endpoint)
            raise CoordinatorUnavailable(
                f"The coordinator at {where} does not answer: {error.__cause__ or error}."
            ) from None


class StoreServer:
    """A `TCPStore` in this process that listens on one address. Left to itself, it would listen on all."""

    def __init__(self, host: str, port: int = 0, *, timeout: float = _OWN_SERVER_TIMEOUT_S) -> None:
        """`timeout` is for the calls of `store` and of `coordinator`."""
        listener = _listen(host, port)
        # Connections inherit this. Otherwise, that of each machine that lost power would stay open for ever.
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.address: Endpoint = listener.getsockname()[:2]
        self._local = _LOOPBACK_FOR.get(self.address[0], self.address[0]), self.address[1]
        self._timeout = timeout
        self.store = TCPStore(
            *self._local,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
            use_libuv=True,
        )

    def coordinator(self, run: str) -> Coordinator:
        return TcpCoordinator(self._local, run, self._timeout)

    def close(self) -> None:
        """The port is free once nobody else holds `store`."""
        vars(self).pop("store", None)


def _listen(host: str, port: int) -> socket.socket:
    try:
        if not 0 <= port <= 65535:
            raise OSError("the port is outside 0 to 65535")
        found = socket.getaddrinfo(host.removeprefix("[").removesuffix("]"), port, type=socket.SOCK_STREAM)
        family, *_, address = found[0]
        # `create_server` sets SO_REUSEADDR, so a restart need not wait for the old connections to expire.
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=address[0] == "::")
    except (OSError, ValueError) as error:
        raise ConfigurationError(
            f"The coordinator cannot listen on {format_endpoint((host, port))}: {error}. "
            "Give it an address of this machine and a free port."
        ) from None


def _encode(value: bytes | None) -> bytes:
    return EMPTY if value is None else VALUE_MARK + value


def _decode(stored: bytes) -> bytes | None:
    return stored.removeprefix(VALUE_MARK) if stored.startswith(VALUE_MARK) else None


class KeyExpiry:
    """Removes deleted keys, and all keys of idle runs. It lives in the server's process, so no lock outlasts it."""

    def __init__(self, store: TCPStore) -> None:
        self._store = store
        self._keys: dict[str, set[str]] = defaultdict(set)
        self._last_written: dict[str, tuple[bytes, float]] = {}

    def expire(self, now: float) -> None:
        self._learn_new_keys()
        for run, keys in list(self._keys.items()):
            count, since = self._last_written[run] = self._look_at(run, now)
            for key in keys:
                self._remove(key, self._peek(key) if now - since >= RETENTION_S else EMPTY)
            if now - since >= RETENTION_S and self._peek(write_counter(run)) == count:
                self._store.delete_key(write_counter(run))
                del self._last_written[run], self._keys[run]

    def _learn_new_keys(self) -> None:
        lines = self._peek(NEW_KEYS)
        self._compare_set(NEW_KEYS, lines, EMPTY)  # If it has grown meanwhile, it is read again the next time.
        for key in lines.decode(errors="replace").splitlines():
            if key.startswith(ROOT):
                self._keys[key.removeprefix(ROOT).partition("/")[0]].add(key)

    def _look_at(self, run: str, now: float) -> tuple[bytes, float]:
        count = self._peek(write_counter(run))
        before = self._last_written.get(run)
        return before if before and before[0] == count else (count, now)

    def _peek(self, key: str) -> bytes:
        """Unlike `get`, it does not wait for an absent key."""
        return self._compare_set(key, LOCKED, LOCKED)

    def _remove(self, key: str, expected: bytes) -> None:
        if self._compare_set(key, expected, LOCKED) == LOCKED:
            self._store.delete_key(key)

    def _compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return self._store.compare_set(key, expected, value)  # type: ignore[arg-type]
