"""Ports for servers that cannot choose their own, while other tests are taking theirs."""

import socket


def reserve_port():
    """Nothing listens there, and for a minute a server gets it on 127.0.0.1 only by name, with SO_REUSEADDR.

    The end that hangs up first stays in TIME_WAIT, which holds the port without a descriptor for forks to inherit.
    """
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]
