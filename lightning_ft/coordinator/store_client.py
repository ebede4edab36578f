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
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.deadlines import TimedCalls, seconds_until

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_NUMBER = struct.Struct("=q")
_READY = b"\0"
_MAX_VALUE_BYTES = 8 * 2**20  # the server's own limit
_KEYS_PER_REQUEST = 256  # the server parses a request anew each time that more of it arrives


class _Query(IntEnum):
    VALIDATE = 0
    SET = 1
    COMPARE_SET = 2
    ADD = 4
    CHECK = 5
    DELETE_KEY = 8
    MULTI_GET = 10
    PING = 13


class StoreClient:
    """Make requests inside `call`. Each raises `OSError` by its deadline, and the next one connects anew."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lookup = TimedCalls()
        self._socket: socket.socket | None = None
        self._received = bytearray()

    def get_many(self, keys: Sequence[str], deadline: float) -> list[bytes]:
        """In one round trip. An absent key reads as empty."""
        request = bytearray()
        for start in range(0, len(keys), _KEYS_PER_REQUEST):
            batch = keys[start : start + _KEYS_PER_REQUEST]
            request += bytes([_Query.MULTI_GET]) + _SIZE.pack(len(batch)) + _sized(*map(_name, batch))
        link = self._send(request, deadline)
        return [self._receive_value(link, deadline) for _ in keys]

    def count_and_compare_set(self, counter: str, key: str, expected: bytes, value: bytes, deadline: float) -> bytes:
        """`add(counter, 1)`, then `compare_set(key, expected, value)`, in one round trip."""
        request = _addition(counter, 1) + bytes([_Query.COMPARE_SET]) + _sized(_name(key), expected, value)
        link = self._send(request, deadline)
        self._receive(link, _NUMBER.size, deadline)
        return self._receive_value(link, deadline)

    def set(self, key: str, value: bytes, deadline: float) -> None:
        # The server does not answer a write, so a ping tells us that it has arrived.
        nonce = os.urandom(4)
        link = self._send(bytes([_Query.SET]) + _sized(_name(key), value) + bytes([_Query.PING]) + nonce, deadline)
        self._receive(link, len(nonce), deadline)

    def add(self, key: str, amount: int, deadline: float) -> int:
        return self._receive_number(self._send(_addition(key, amount), deadline), deadline)

    def has_all(self, keys: Sequence[str], deadline: float) -> bool:
        link = self._send(bytes([_Query.CHECK]) + _SIZE.pack(len(keys)) + _sized(*map(_name, keys)), deadline)
        return self._receive(link, len(_READY), deadline) == _READY

    def delete(self, key: str, deadline: float) -> bool:
        return self._receive_number(self._send(bytes([_Query.DELETE_KEY]) + _sized(_name(key)), deadline), deadline) > 0

    @contextmanager
    def call(self, timeout: float) -> Iterator[float]:
        """Gives the deadline. It hangs up after any failure, or a late answer would be taken for the next call's."""
        try:
            yield time.monotonic() + timeout
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        self._socket = None
        self._received.clear()

    def _send(self, request: bytes | bytearray, deadline: float) -> socket.socket:
        if not self._socket:
            self._socket = self._dial(deadline)
            self._greet(self._socket, deadline)
        self._socket.settimeout(seconds_until(deadline))
        self._socket.sendall(request)
        return self._socket

    def _dial(self, deadline: float) -> socket.socket:
        look_up = functools.partial(socket.getaddrinfo, *self._endpoint, type=socket.SOCK_STREAM)
        try:
            found: list = look_up(flags=socket.AI_NUMERICHOST)
        except socket.gaierror:  # only a name can keep us waiting, and so needs a thread
            found = self._lookup.run(look_up, deadline)
        failure = OSError("the name has no address")
        for tried, (*_, address) in enumerate(found):
            try:
                link = socket.create_connection(address[:2], seconds_until(deadline) / (len(found) - tried))
            except OSError as error:
                failure = error
                continue
            link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return link
        raise failure

    def _greet(self, link: socket.socket, deadline: float) -> None:
        nonce = os.urandom(4)
        link.sendall(bytes([_Query.VALIDATE]) + _MAGIC + bytes([_Query.PING]) + nonce)
        if self._receive(link, len(nonce), deadline) != nonce:
            raise ConnectionError("what listens there is not a TCPStore")

    def _receive_number(self, link: socket.socket, deadline: float) -> int:
        return _NUMBER.unpack(self._receive(link, _NUMBER.size, deadline))[0]

    def _receive_value(self, link: socket.socket, deadline: float) -> bytes:
        (size,) = _SIZE.unpack(self._receive(link, _SIZE.size, deadline))
        if size > _MAX_VALUE_BYTES:
            raise ConnectionError("what listens there is not a TCPStore")
        return self._receive(link, size, deadline)

    def _receive(self, link: socket.socket, size: int, deadline: float) -> bytes:
        while len(self._received) < size:
            link.settimeout(seconds_until(deadline))
            chunk = link.recv(2**16)
            if not chunk:
                raise ConnectionError("it closed the connection")
            self._received += chunk
        data = bytes(self._received[:size])
        del self._received[:size]
        return data


def _addition(key: str, amount: int) -> bytes:
    return bytes([_Query.ADD]) + _sized(_name(key)) + _NUMBER.pack(amount)


def _name(key: str) -> bytes:
    """With the slash that torch's client adds, so that the expiry, which uses that client, sees the same keys."""
    return f"/{key}".encode()


def _sized(*parts: bytes) -> bytes:
    return b"".join(_SIZE.pack(len(part)) + part for part in parts)
