import socket

import pytest
from lightning.fabric.plugins.environments import LightningEnvironment

import tests.harness  # noqa: F401
from tests.ports import reserve_port


def any_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.mark.parametrize("choose", [reserve_port, lambda: LightningEnvironment().main_port], ids=["ours", "ddp's"])
def test_a_reserved_port_goes_only_to_the_server_that_names_it(choose):
    """Were the ports merely free, 10,000 binds would take dozens of them."""
    reserved = {choose() for _ in range(50)}
    assert reserved.isdisjoint(any_port() for _ in range(10_000))
    for port in reserved:
        socket.create_server(("127.0.0.1", port)).close()
