"""Measures what setting up a group costs the store. For a table: `python -m tests.transport.store_traffic 64`."""

import socket
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import psutil
from torch.distributed import PrefixStore, ProcessGroupGloo

from lightning_ft.transport.group import Group
from tests.transport.processes import FOREVER_S, Child, StoreServer

SET_UPS = {
    "torch": None,
    "plain": {"fast": False, "full_mesh": True},
    "fast mesh": {"fast": True, "full_mesh": True},
    "fast lazy": {"fast": True, "full_mesh": False},
}


def measure(set_up: str, size: int) -> tuple[int, int]:
    """Returns the packets sent to the store and the bytes both ways, by the kernel's count, up to the first barrier."""
    server = StoreServer()
    child = Child(_measure, server, SET_UPS[set_up], size)
    try:
        return child.receive()
    finally:
        child.end()
        server.end()


def _measure(pipe: Connection, server: StoreServer, options: dict[str, bool] | None, size: int) -> tuple[int, int]:
    clients = [server.connect() for _ in range(size)]

    def join(rank: int) -> object:
        if options is not None:
            group = Group(lambda: clients[rank], "g", rank, size, timeout=FOREVER_S, **options)
            group.run(lambda channel: channel.all_gather(b""))
            return group
        stock = ProcessGroupGloo._Options()
        stock._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        gloo = ProcessGroupGloo(PrefixStore("g", clients[rank]), rank, size, stock)
        gloo.barrier().wait()
        return gloo

    descriptors = [each.fd for each in psutil.Process().net_connections() if each.raddr[1:] == (server.port,)]
    before = _counters(descriptors)
    with ThreadPoolExecutor(size) as pool:
        pipe.groups = list(pool.map(join, range(size)))  # never destroyed: the process is about to end
    after = _counters(descriptors)
    return after[0] - before[0], after[1] - before[1]


def _counters(descriptors: list[int]) -> tuple[int, int]:
    packets = total = 0
    for descriptor in descriptors:
        with socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as connection:
            info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
        total += sum(struct.unpack_from("QQ", info, 120))  # tcpi_bytes_acked, tcpi_bytes_received
        packets += struct.unpack_from("I", info, 156)[0]  # tcpi_data_segs_out
    return packets, total


if __name__ == "__main__":
    for name in SET_UPS:
        print("{:10} {:7,} packets {:10,} bytes".format(name, *measure(name, int(sys.argv[1]))))
