"""Wakes gloo through its sockets, since nothing in its API interrupts a wait."""

import os
import socket
import stat
import struct
from collections.abc import Collection, Iterable
from contextlib import suppress

Address = tuple[str, int]

_CONNECT_TIMEOUT_S = 1.0


def shut_connections(own: Address, peers: Collection[Address]) -> None:
    """Shuts the connections that the listener `own` accepted, and those made to the listeners `peers`.

    Unlike closing, shutting also reaches the other end when forked children hold copies of the descriptor.
    """
    for name in os.listdir("/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"):
        # Descriptors come and go during the scan, and a listener has no peer. Gloo aborts if its listener is shut.
        with suppress(OSError):
            # Closing a copy of a file's descriptor would drop this process's locks on the file.
            if not stat.S_ISSOCK(os.fstat(int(name)).st_mode):
                continue
            with _copy_of(int(name)) as connection:
                if connection.family not in (socket.AF_INET, socket.AF_INET6):
                    continue
                remote, local = connection.getpeername()[:2], connection.getsockname()[:2]
                is_tcp = connection.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
                if is_tcp and (local == own or remote in peers):
                    connection.shutdown(socket.SHUT_RDWR)


def stand_in_for(ranks: Iterable[int], own: Address) -> None:
    """Connects to our own listener in the name of each of `ranks`, and hangs up.

    Gloo waits five times its timeout for a peer to connect, with no socket to shut. This ends the wait, and is
    ignored for a peer that has connected. A caller introduces itself by a number that, on a new device, is its rank.
    """
    for rank in ranks:
        with suppress(OSError), socket.create_connection(own, _CONNECT_TIMEOUT_S) as connection:
            connection.sendall(struct.pack("n", rank))


def _copy_of(descriptor: int) -> socket.socket:
    """A copy cannot be closed and reused for another socket between our looking at it and shutting it."""
    copy = os.dup(descriptor)
    try:
        # Under `setdefaulttimeout`, Python makes a socket non-blocking, for its owner too, unless told that it is.
        return socket.socket(type=socket.SOCK_STREAM | getattr(socket, "SOCK_NONBLOCK", 0), fileno=copy)
    except OSError:
        os.close(copy)
        raise
