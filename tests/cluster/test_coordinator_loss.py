"""The coordinator dies, freezes, or comes back empty."""

import pytest

from tests.cluster.hosts import Hosts, read_key
from tests.cluster.network import SERVERS, Network
from tests.cluster.servers import Standalone
from tests.harness import fit


def is_away(hosts, host):
    return [event["reachable"] for event in hosts.events(host, "coordinator")][-1:] == [False]


def test_it_is_killed_and_restarted_empty_and_then_a_replica_is_killed(tmp_path, six):
    with Standalone() as server, Hosts(tmp_path, 3, 2, coordinator=server.url()) as hosts:
        hosts.start()
        hosts.throttle.run_to(3)
        server.kill()
        hosts.wait(lambda: all(is_away(hosts, host) for host in range(3)))
        hosts.throttle.run_to(6)
        server.start()
        hosts.kill_replica(0, 0)
        hosts.heal(0, 6, slots=[0])
        hosts.assert_finished(six)
        assert len({view["lineage"] for host in range(3) for view in hosts.events(host, "view")}) == 1


@pytest.mark.parametrize("thawed", [True, False], ids=["for a while", "to the end"])
def test_a_frozen_one_stops_no_step_and_evicts_nobody(tmp_path, two, thawed):
    with Standalone() as server, Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        hosts.start()
        hosts.throttle.run_to(3)
        server.freeze()
        hosts.wait(lambda: is_away(hosts, 0) and is_away(hosts, 1))
        hosts.throttle.run_to(20)
        if thawed:
            server.thaw()
            hosts.kill_replica(1, 1)
            hosts.heal(1, 20)
        hosts.assert_finished(two)
        assert len(hosts.events(0, "lost")) == thawed


def test_an_evicted_host_that_alone_reaches_the_empty_coordinator_starts_no_second_history(tmp_path, six):
    with (
        Network(hosts=3) as network,
        Standalone(network) as server,
        Hosts(tmp_path, 3, 2, network=network, coordinator=server.url(), initial_replicas=1) as hosts,
    ):
        hosts.start()
        hosts.throttle.run_to(3)
        network.isolate(2)
        hosts.throttle.run_to(6)
        server.kill()
        network.restore()
        for host in (0, 1):
            network.cut(host, SERVERS)
            network.cut(host, 2)
        server.start()
        # Long enough as the controller to have given up on the others, if silence counted.
        beats = set()
        hosts.wait(lambda: beats.add(read_key(server, "chair", network)) or len(beats) > 30)
        hosts.throttle.run_to(9)
        assert [view["number"] for view in hosts.events(2, "view")] == [0]
        assert len(hosts.events(2, "started")) == 2
        network.restore()
        hosts.heal(2, 9)
        hosts.assert_finished(six)


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_loss_while_it_is_away_ends_in_a_snapshot_that_resumes_exactly(tmp_path, accumulate):
    options = {"accumulate_grad_batches": accumulate, "max_epochs": 2}
    reference = fit(tmp_path / "reference", devices=2, **options)
    with (
        Standalone() as server,
        Hosts(tmp_path, 2, 1, coordinator=server.url(), snapshots=True, quorum_timeout=4) as hosts,
    ):
        hosts.start(**options)
        hosts.throttle.run_to(7)
        server.kill()
        hosts.kill(0)
        hosts.throttle.allow()
        assert hosts.exit_codes(1) == [75]
        assert "needed a new view and got none for 4 s" in hosts.console(1)
        assert [event["step"] for event in hosts.events(1, "snapshot")] == [7]
        server.start()
        hosts.start(**options)
        hosts.assert_finished(reference)
        assert hosts.events(0, "healed")[0]["step"] == 7
