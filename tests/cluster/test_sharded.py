"""Sharded replicas that span machines, in network namespaces."""

import pytest

from lightning_ft import Snapshot
from tests.cluster.hosts import PROGRAM, Hosts
from tests.cluster.network import Network
from tests.cluster.servers import Standalone
from tests.sharding import programs
from tests.sharding.programs import FSDP


@pytest.fixture
def start(tmp_path):
    with Network(hosts=5) as network, Standalone(network) as server:

        def hosts(nodes, **strategy):
            hosts = Hosts(tmp_path, nodes, 1, network=network, coordinator=server.url(), **strategy)
            hosts.fit = programs.fit
            return hosts

        yield hosts


def test_a_machine_is_lost_its_replica_taken_over_and_a_spare_takes_its_place(tmp_path, start):
    reference = programs.fit(tmp_path / "reference", FSDP, **PROGRAM)
    with start(4, replacement_timeout=0.5) as hosts:
        hosts.start(callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=4)])
        hosts.throttle.run_to(2)
        hosts.kill_replica(3, 3)
        hosts.throttle.run_to(4)
        assert [event["donor"] for event in hosts.events(3, "healed")] == [1]
        hosts.kill(1)
        hosts.throttle.run_to(7)
        assert hosts.members(2) == [2, 3]
        hosts.start(4, callbacks=[Snapshot(tmp_path / "snapshots", every_n_steps=4)])
        hosts.heal(4, 7, slots=[1])
        assert hosts.members(2) == [0, 1, 2, 3]
        hosts.assert_finished(reference, 0, 2, 3, 4)


def test_a_single_replica_waits_for_its_machine_and_resumes(tmp_path, start):
    reference = programs.fit(tmp_path / "reference", FSDP, 1, **PROGRAM)
    with start(2) as hosts:
        options = {"callbacks": [Snapshot(tmp_path / "snapshots", every_n_steps=4)]}
        hosts.start(**options)
        hosts.throttle.run_to(9)  # The snapshot of step 8 has had that of step 4 published.
        hosts.kill(1)
        hosts.throttle.allow()
        hosts.start(2, **options)
        hosts.wait(lambda: hosts.events(0, "generation"))
        (restart,) = hosts.events(0, "generation")
        assert restart["step"] in (4, 8)
        hosts.assert_finished(reference, 0, 2, lost_steps=restart["lost_steps"])


def test_machines_that_share_no_folder_are_refused(tmp_path, start):
    def fit(folder, **options):
        options["callbacks"].append(Snapshot(folder / "snapshots"))
        return programs.fit(folder, **options)

    with start(2, pre_barrier_timeout=8) as hosts:
        hosts.fit = fit
        hosts.start()
        assert hosts.exit_codes() == [1, 1]
        assert "the snapshot folder has to be on a file system that all machines share" in hosts.console(0)
