"""A client for `TCPStore`'s requests that never wait, on a plain socket.

Torch's own client cannot serve a coordinator that may go away. It ignores its timeout while the server is frozen or
cut off, cannot be interrupted, prints a C++ stack trace for each failure, looks its server up in reverse DNS, and
waits for absent keys instead of reporting them. The format is that of torch's `TCPStoreBackend.hpp`; the tests hold
it against the real server.
"""

import functools
import os
import socket
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from lightning_ft.coordinator.url import Endpoint, format_endpoint
from lightning_ft.deadlines import TimedCalls, seconds_until

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_NUMBER = struct.Struct("=q")
_READY = b"\0"
_MAX_VALUE_BYTES = 8 * 2**20  # the server's own limit
_KEYS_PER_REQUEST = 256  # the server parses a request anew each time that more of it arrives
_VALIDATE, _SET, _COMPARE_SET, _ADD, _CHECK = b"\0", b"\1", b"\2", b"\4", b"\5"
_DELETE_KEY, _APPEND, _MULTI_GET, _PING = bytes([8]), bytes([9]), bytes([10]), bytes([13])


class StoreClient:
    """With the names of torch's `Store`, so that a gloo group can meet through it. No request waits for a key.

    It connects on first use. Each request raises `OSError` within `timeout`, and the next one connects anew.
    """

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint = endpoint
        self._timeout = timeout
        self._deadline = 0.0
        self._lock = threading.RLock()  # with lazy connections, gloo reads records from threads of its own
        self._lookup = TimedCalls()
        self._socket: socket.socket | None = None
        self._received = bytearray()

    def get_many(self, keys: Sequence[str]) -> list[bytes]:
        """In one round trip. An absent key reads as empty."""
        batches = (keys[start : start + _KEYS_PER_REQUEST] for start in range(0, len(keys), _KEYS_PER_REQUEST))
        with self._answer_to(b"".join(_on_keys(_MULTI_GET, batch) for batch in batches)):
            return [self._receive_value() for _ in keys]

    def multi_get(self, keys: Sequence[str]) -> list[bytes]:
        values = self.get_many(keys)
        if not all(values) and not self.check(keys):
            raise OSError(f"The store at {format_endpoint(self._endpoint)} no longer holds the group's records.")
        return values

    def count_and_compare_set(self, counter: str, index: str, key: str, expected: bytes, value: bytes) -> bytes:
        """In one round trip: `add(counter, 1)`, a line in `index` if the key is to be new, and `compare_set`."""
        listing = b"" if expected else _APPEND + _sized(_name(index), f"{key}\n".encode())
        with self._answer_to(_addition(counter, 1) + listing + _COMPARE_SET + _sized(_name(key), expected, value)):
            self._receive(_NUMBER.size)
            return self._receive_value()

    def set(self, key: str, value: bytes | str) -> None:
        # The server does not answer a write, so a ping tells us that it has arrived.
        data = value.encode() if isinstance(value, str) else value
        with self._answer_to(_SET + _sized(_name(key), data) + _PING + _MAGIC):
            self._receive(len(_MAGIC))

    def add(self, key: str, amount: int) -> int:
        with self._answer_to(_addition(key, amount)):
            return _NUMBER.unpack(self._receive(_NUMBER.size))[0]

    def check(self, keys: Sequence[str]) -> bool:
        with self._answer_to(_on_keys(_CHECK, keys)):
            return self._receive(len(_READY)) == _READY

    def delete_key(self, key: str) -> bool:
        with self._answer_to(_DELETE_KEY + _sized(_name(key))):
            return _NUMBER.unpack(self._receive(_NUMBER.size))[0] > 0

    def close(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket, self._received = None, bytearray()

    __del__ = close

    @contextmanager
    def _answer_to(self, request: bytes) -> Iterator[None]:
        """It hangs up after any failure, or a late answer would be taken for the next request's."""
        with self._lock:
            self._deadline = time.monotonic() + self._timeout
            try:
                self._connection().sendall(request)
                yield
            except BaseException as error:
                self.close()
                if isinstance(error, OSError):
                    raise OSError(f"The store at {format_endpoint(self._endpoint)} failed: {error}") from error
                raise

    def _connection(self) -> socket.socket:
        if not self._socket:
            self._socket, nonce = self._dial(), os.urandom(4)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(_VALIDATE + _MAGIC + _PING + nonce)
            if self._receive(len(nonce)) != nonce:
                raise ConnectionError("what listens there is not a TCPStore")
        self._socket.settimeout(seconds_until(self._deadline))
        return self._socket

    def _dial(self) -> socket.socket:
        look_up = functools.partial(socket.getaddrinfo, *self._endpoint, type=socket.SOCK_STREAM)
        try:
            found: list = look_up(flags=socket.AI_NUMERICHOST)
        except socket.gaierror:  # only a name can keep us waiting, and so needs a thread
            found = self._lookup.run(look_up, self._deadline)
        failure = OSError("the name has no address")
        for tried, (*_, address) in enumerate(found):
            try:
                return socket.create_connection(address[:2], seconds_until(self._deadline) / (len(found) - tried))
            except OSError as error:
                failure = error
        raise failure

    def _receive_value(self) -> bytes:
        (size,) = _SIZE.unpack(self._receive(_SIZE.size))
        if size > _MAX_VALUE_BYTES:
            raise ConnectionError("what listens there is not a TCPStore")
        return self._receive(size)

    def _receive(self, size: int) -> bytes:
        while len(self._received) < size:
            if not (chunk := self._connection().recv(2**16)):
                raise ConnectionError("it closed the connection")
            self._received += chunk
        data = bytes(self._received[:size])
        del self._received[:size]
        return data


def _addition(key: str, amount: int) -> bytes:
    return _ADD + _sized(_name(key)) + _NUMBER.pack(amount)


def _on_keys(query: bytes, keys: Sequence[str]) -> bytes:
    return query + _SIZE.pack(len(keys)) + _sized(*map(_name, keys))


def _name(key: str) -> bytes:
    """With the slash that torch's client adds, so that the expiry, which uses that client, sees the same keys."""
    return f"/{key}".encode()


def _sized(*parts: bytes) -> bytes:
    return b"".join(_SIZE.pack(len(part)) + part for part in parts)
