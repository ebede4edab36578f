"""Wakes gloo through its sockets, since nothing in its API interrupts a wait."""

import os
import socket
import stat
import struct
import sys
from collections.abc import Collection, Iterable
from contextlib import suppress

Address = tuple[str, int]

_CONNECT_TIMEOUT_S = 1.0
_SYN_SENT = 2
_SO_PEERNAME = 28  # Linux's, which unlike `getpeername` answers while a call is still ringing


def shut_connections(own: Address, peers: Collection[Address]) -> bool:
    """Shuts the connections that the listener `own` accepted, and those made to the listeners `peers`.

    Unlike closing, shutting also reaches the other end when forked children hold copies of the descriptor.
    Returns whether one of them had not been answered yet. Gloo makes such a call again, three times.
    """
    unanswered = False
    for name in os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"):
        # Descriptors come and go during the scan, and a listener has no peer. Gloo aborts if its listener is shut.
        with suppress(OSError):
            # Closing a copy of a file's descriptor would drop this process's locks on the file.
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            with _copy_of(int(name)) as connection:
                if connection.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                (remote, is_answered), local = _peer_of(connection), _without_scope(connection.getsockname())
                is_tcp = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                if is_tcp and (local == own or remote in peers):
                    unanswered |= not is_answered
                    connection.shutdown(socket.SHUT_RDWR)
    return unanswered


def parse_sockaddr(raw: bytes) -> Address:
    # The BSDs, macOS among them, spend the first byte of a sockaddr on its length.
    family = struct.unpack_from("H", raw)[0] if sys.platform == "linux" else raw[1]
    if family not in (socket.AF_INET, socket.AF_INET6):
        raise ValueError(f"gloo's record has an unknown format (address family {family})")
    host = socket.inet_ntop(family, raw[4:8] if family == socket.AF_INET else raw[8:24])
    return host, int.from_bytes(raw[2:4], "big")


def stand_in_for(ranks: Iterable[int], own: Address) -> None:
    """Connects to our own listener in the name of each of `ranks`, and hangs up.

    Gloo waits five times its timeout for a peer to connect, with no socket to shut. This ends the wait, and is
    ignored for a peer that has connected. A caller introduces itself by a number that, on a new device, is its rank.
    """
    for rank in ranks:
        try:
            with socket.create_connection(own, _CONNECT_TIMEOUT_S) as connection:
                connection.sendall(struct.pack("n", rank))
        except TimeoutError:
            return  # our own address is cut off, and each further try would hold the caller as long
        except OSError:
            continue


def _peer_of(connection: socket.socket) -> tuple[Address, bool]:
    """Also whether it has answered. Raises `OSError` for a listener."""
    try:
        return _without_scope(connection.getpeername()), True
    except OSError:
        if sys.platform != "linux" or connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _SYN_SENT:
            raise
    length = 16 if connection.family == socket.AF_INET else 28
    return parse_sockaddr(connection.getsockopt(socket.SOL_SOCKET, _SO_PEERNAME, length)), False


def _without_scope(address: tuple[str, int]) -> Address:
    return address[0].partition("%")[0], address[1]


def _copy_of(descriptor: int) -> socket.socket:
    """A copy cannot be closed and reused for another socket between our looking at it and shutting it."""
    copy = os.dup(descriptor)
    try:
        # Under `setdefaulttimeout`, Python makes a socket non-blocking, for its owner too, unless told that it is.
        return socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=copy)
    except OSError:
        os.close(copy)
        raise
