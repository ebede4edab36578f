"""The test network does what other tests rely on, and addresses are chosen rightly on it."""

import os
import socket
import subprocess

import pytest

from lightning_ft.coordinator.connect import connect
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.launch.cluster import placement_of
from lightning_ft.supervisor import addresses
from tests.cluster.network import INTERFACE, SERVERS, Network
from tests.cluster.servers import Etcd, Standalone
from tests.harness import wait_until


@pytest.fixture(params=[False, True], ids=["ipv4", "ipv6"])
def network(request):
    del os.environ["GLOO_SOCKET_IFNAME"]
    with Network(hosts=2, ipv6=request.param) as network:
        yield network


def arrives(network, sender, receiver):
    family = socket.AF_INET6 if network.ipv6 else socket.AF_INET
    with network.inside(receiver):
        ear = socket.socket(family, socket.SOCK_DGRAM)
    with network.inside(sender):
        mouth = socket.socket(family, socket.SOCK_DGRAM)
    with ear, mouth:
        ear.bind((network.address(receiver), 0))
        mouth.sendto(b"?", ear.getsockname())
        ear.settimeout(0.2)
        try:
            return ear.recv(1) == b"?"
        except TimeoutError:
            return False


def place_on(network, host, **options):
    with network.inside(host):
        options = {"coordinator": None, "interface": None} | options
        return placement_of(cluster_environment=None, devices=1, num_nodes=2, **options)


def test_cuts_drop_what_they_should(network):
    network.cut(0, 1, one_way=True)
    wait_until(lambda: arrives(network, 1, 0) and arrives(network, 0, SERVERS))
    assert not arrives(network, 0, 1)
    network.restore()
    network.isolate(SERVERS)
    wait_until(lambda: arrives(network, 0, 1))
    assert not arrives(network, SERVERS, 0) and not arrives(network, 0, SERVERS)


@pytest.mark.parametrize("kind", ["standalone", "etcd"])
def test_a_coordinator_serves_other_hosts(network, kind, tmp_path):
    with Standalone(network) if kind == "standalone" else Etcd(tmp_path, network=network) as server:
        for host in (0, 1):
            os.environ["NODE_RANK"] = str(host)
            placement = place_on(network, host, coordinator=server.url())
            assert (placement.address, placement.interface) == (network.address(host), INTERFACE)
            with network.inside(host):
                coordinator = connect(CoordinatorUrl.parse(server.url()), timeout=30)
                assert coordinator.swap("first", None, b"%d" % host) == b"0"
                coordinator.close()


def test_a_second_interface_carries_the_channels_while_the_master_keeps_its_address(network):
    script = "link add fast0 type veth peer name fast1\naddress add 10.78.0.1/24 dev fast0\n"
    subprocess.run([*network.prefix(0), "ip", "-batch", "-"], input=script, text=True, check=True)
    os.environ.update(MASTER_ADDR=network.address(0), MASTER_PORT="1234", NODE_RANK="0")
    placement = place_on(network, 0, interface="fast0")
    assert (placement.address, placement.listen_address) == ("10.78.0.1", network.address(0))
    assert str(placement.url) == f"tcp://{network.endpoint(0, 1234)}/default"


def test_the_interface_corrects_a_machines_own_name(network, monkeypatch):
    monkeypatch.setattr(addresses, "resolve", lambda host, deadline: ["127.0.1.1"])
    os.environ.update(MASTER_ADDR="first", MASTER_PORT="1234", NODE_RANK="0")
    placement = place_on(network, 0, interface=INTERFACE)
    assert placement.address == placement.listen_address == placement.url.endpoints[0][0] == network.address(0)


def test_loopback_cannot_serve_a_run_whose_master_is_elsewhere(network):
    os.environ.update(MASTER_ADDR=network.address(0), MASTER_PORT="1234", NODE_RANK="1", GLOO_SOCKET_IFNAME="lo")
    with pytest.raises(ConfigurationError, match="GLOO_SOCKET_IFNAME=lo is the loopback interface, but MASTER_ADDR"):
        place_on(network, 1)
