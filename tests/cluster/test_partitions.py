"""3 hosts with 2 replicas each, in network namespaces, through the loss of machines and links."""

import signal
from contextlib import ExitStack

import pytest

from tests.cluster.hosts import Hosts
from tests.cluster.network import SERVERS, Network
from tests.cluster.servers import Etcd, Standalone
from tests.harness import wait_until


@pytest.fixture
def network():
    with Network(hosts=3) as network:
        yield network


@pytest.fixture
def hosts(request, tmp_path, network):
    kind = getattr(request, "param", "embedded")
    with ExitStack() as stack:
        server = None
        if kind != "embedded":
            server = stack.enter_context(Standalone(network) if kind == "standalone" else Etcd(tmp_path, 3, network))
        hosts = stack.enter_context(Hosts(tmp_path, 3, 2, network=network, coordinator=server and server.url()))
        hosts.server = server
        hosts.start()
        hosts.throttle.run_to(3)
        yield hosts


def with_coordinator(*kinds):
    return pytest.mark.parametrize("hosts", kinds, indirect=True)


def test_a_host_is_killed_and_started_again(hosts, six):
    hosts.kill(2)
    hosts.throttle.run_to(6)
    assert hosts.members(0) == [0, 1, 2, 3]
    hosts.start(2)
    hosts.heal(2, 6)
    hosts.assert_finished(six)
    assert "the coordinator runs on this machine" in hosts.console(0)
    assert "step 3: replica 4 lost" in hosts.console(0)


@pytest.mark.parametrize("one_way", [False, True], ids=["both ways", "one way"])
def test_a_hosts_link_is_cut_and_restored(hosts, network, six, one_way):
    for other in (0, 1):
        network.cut(2, other, one_way=one_way)
    hosts.throttle.run_to(6)
    assert hosts.members(0) == [0, 1, 2, 3]
    network.restore()
    hosts.heal(2, 6)
    hosts.assert_finished(six)
    assert [event["step"] for event in hosts.events(2, "lost")] == [3, 3], "those cut off committed nothing"


@pytest.mark.parametrize("one_way", [False, True], ids=["both ways", "one way"])
def test_a_cut_between_two_hosts_that_reach_the_coordinator_settles(hosts, network, six, one_way):
    network.cut(1, 2, one_way=one_way)
    hosts.throttle.run_to(5)
    views = len(hosts.events(0, "view"))
    wait_until(lambda: "joins once it can" in hosts.console(2))
    hosts.throttle.run_to(10)
    assert (len(hosts.events(0, "view")), hosts.members(0)) == (views, [0, 1, 2, 3])
    assert "is cut off from" in hosts.console(0)
    network.restore()
    hosts.heal(2, 10)
    hosts.assert_finished(six)


@with_coordinator("standalone")
def test_the_leaders_host_is_dropped_if_it_is_the_one_cut_off(hosts, network, six):
    network.cut(0, 1)
    network.cut(0, 2)
    hosts.throttle.run_to(6)
    assert hosts.members(1) == [2, 3, 4, 5]
    network.restore()
    hosts.heal(0, 6)
    hosts.assert_finished(six)


@with_coordinator("standalone")
def test_a_host_that_loses_only_the_coordinator_trains_on(hosts, network, six):
    network.cut(1, SERVERS)
    wait_until(lambda: hosts.events(1, "coordinator"))
    hosts.throttle.run_to(12)
    network.restore()
    wait_until(lambda: hosts.events(1, "coordinator")[-1]["reachable"])
    hosts.assert_finished(six)
    assert not hosts.events(0, "lost")


@with_coordinator("etcd")
def test_host_0_is_lost_for_good_and_then_etcds_leader(hosts, network, six):
    network.isolate(0)  # No reset tells the others.
    hosts.kill(0)
    hosts.throttle.run_to(6)
    assert hosts.members(1) == [2, 3, 4, 5]
    hosts.server.kill(hosts.server.leader())
    hosts.kill_replica(1, 2)
    hosts.heal(1, 6, slots=[2])
    hosts.assert_finished(six, 1, 2)


@with_coordinator("standalone")
@pytest.mark.parametrize("host", [0, 2])
def test_a_host_that_gets_sigterm_leaves_without_stopping_the_others(hosts, six, host):
    hosts.signal(host, signal.SIGTERM)
    step = 3
    while hosts.processes[host].exitcode is None and not hosts.events(host, "lost"):
        hosts.throttle.run_to(step := step + 1)
    assert hosts.exit_codes(host) == [75]
    assert {event["cause"] for event in hosts.events(host, "lost")} == {"left on SIGTERM"}
    hosts.assert_finished(six, *({0, 1, 2} - {host}))


def test_the_embedded_coordinators_host_leaves_and_comes_back(hosts, six):
    hosts.signal(0, signal.SIGTERM)
    step = 3
    while not hosts.events(0, "lost"):
        hosts.throttle.run_to(step := step + 1)
    hosts.throttle.run_to(step := step + 2)
    assert hosts.exit_codes(0) == [75]
    hosts.throttle.run_to(step := step + 2)
    hosts.start(0)
    hosts.heal(0, step)
    hosts.assert_finished(six)


def test_over_ipv6(tmp_path, two):
    with Network(hosts=2, ipv6=True) as network, Hosts(tmp_path, 2, 1, network=network) as hosts:
        hosts.start()
        hosts.throttle.run_to(3)
        hosts.kill_replica(0, 0)
        hosts.heal(0, 3)
        hosts.assert_finished(two)
