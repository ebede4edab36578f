"""Pins what we rely on in gloo's private rendezvous format, against the installed gloo."""

import os
import socket
import struct
from datetime import timedelta

import psutil
import pytest
from torch.distributed import ProcessGroupGloo

from lightning_ft.transport import gloo_flags
from lightning_ft.transport.records import Record


def has_ipv6_loopback():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.parametrize("flag", ["0", "1"])
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_record_holds_the_listener_and_numbers_equal_to_the_ranks(fork, server, host, flag):
    if host == "::1" and not has_ipv6_loopback():
        pytest.skip("no IPv6 on this machine")

    def member(pipe, rank):
        def listeners():
            return {tuple(each.laddr) for each in psutil.Process().net_connections() if each.status == "LISTEN"}

        os.environ[gloo_flags.RANK_AS_SEQUENCE_NUMBER] = flag
        inherited, store = listeners(), server.connect()
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname=host)]
        ProcessGroupGloo(store, rank, 3, options).barrier().wait(timedelta(seconds=30))
        return store.get(f"0/{rank}"), listeners() - inherited

    for child in [fork(member, rank) for rank in range(3)]:
        raw, listeners = child.receive()
        record = Record.parse(raw)
        assert {record.listener} == listeners
        assert record.has_sequence_numbers == raw.endswith(struct.pack("3n", 0, 1, 2)) == (flag == "0")


def test_an_unknown_format_is_refused():
    with pytest.raises(ValueError, match="unknown format"):
        Record.parse(struct.pack("NN", 0, 136) + bytes(136))
