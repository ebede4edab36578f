"""A client for three of `TCPStore`'s requests, on a plain socket.

Torch's own client cannot serve a coordinator that may go away. It ignores its timeout while the server is frozen or
cut off, cannot be interrupted, prints a C++ stack trace for each failure, looks its server up in reverse DNS, and
waits for absent keys instead of reporting them. The format is that of torch's `TCPStoreBackend.hpp`; the tests hold
it against the real server.
"""

import os
import socket
import struct
from collections.abc import Sequence
from enum import IntEnum

from lightning_ft.quorum.coordinators.errand import Errand, seconds_until
from lightning_ft.quorum.coordinators.url import Endpoint

_MAGIC = struct.pack("=I", 0x3C85F7CE)
_SIZE = struct.Struct("=Q")
_MAX_VALUE_BYTES = 8 * 2**20  # the server's own limit
_KEYS_PER_REQUEST = 256  # the server parses a request anew each time that more of it arrives


class _Query(IntEnum):
    VALIDATE = 0
    COMPARE_SET = 2
    ADD = 4
    MULTI_GET = 10
    PING = 13


class StoreClient:
    """Each call raises `OSError` by its deadline. After that, `close` it: the next call then connects anew."""

    def __init__(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._lookup: Errand[list] = Errand()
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
        add = bytes([_Query.ADD]) + _sized(_name(counter)) + _SIZE.pack(1)
        link = self._send(add + bytes([_Query.COMPARE_SET]) + _sized(_name(key), expected, value), deadline)
        self._receive(link, _SIZE.size, deadline)
        return self._receive_value(link, deadline)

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
        found = self._lookup.run(lambda: socket.getaddrinfo(*self._endpoint, type=socket.SOCK_STREAM), deadline)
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


def _name(key: str) -> bytes:
    """With the slash that torch's client adds, so that the sweep, which uses that client, sees the same keys."""
    return f"/{key}".encode()


def _sized(*parts: bytes) -> bytes:
    return b"".join(_SIZE.pack(len(part)) + part for part in parts)
