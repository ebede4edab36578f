"""A job that finds what an earlier one has left under its name."""

import json

import pytest
from torch.utils.data import DataLoader

from lightning_ft.cli.main import main
from lightning_ft.membership.records import Machine
from lightning_ft.membership.sealing import Sealer, machine_key
from tests.cluster.hosts import Hosts, read_key
from tests.cluster.servers import Etcd, Standalone
from tests.harness import Points


@pytest.mark.parametrize("kind", ["standalone", "etcd"])
def test_a_machine_that_died_while_it_waited_does_not_count(tmp_path, kind):
    def waits():
        sealed = read_key(server, machine_key(1))
        return sealed and Sealer(None).open(machine_key(1), sealed, Machine).present

    coordinator = Standalone() if kind == "standalone" else Etcd(tmp_path)
    with coordinator as server, Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        hosts.throttle.allow()
        hosts.start(1)
        hosts.wait(waits)
        hosts.kill(1)
        hosts.start(0, strategy={"pre_barrier_timeout": 1})
        assert hosts.exit_codes(0) == [1]
        assert "PreBarrierTimeout: 1 of 2 ranks did not arrive within 1 s: 1." in hosts.console(0)
        assert not hosts.events(0, "view")


def validate(run):
    run.trainer.validate(run.model, DataLoader(Points(8), batch_size=4), verbose=False)


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_finished_name_trains_only_a_changed_command_and_shows_nobody_as_training(tmp_path, capsys, nodes):
    with Standalone() as server, Hosts(tmp_path, nodes, 1, coordinator=server.url(), heartbeat_timeout=10) as hosts:
        hosts.throttle.allow()
        for max_steps, fits in [(1, 1), (1, 1), (2, 2)]:
            hosts.start(max_steps=max_steps, val=False, program=validate)
            assert hosts.exit_codes() == [0] * nodes
            assert len(hosts.events(0, "verdict")) == fits
            for host in range(nodes):
                assert main(["status", str(hosts.folder(host)), "--json"]) == 0
                shown = json.loads(capsys.readouterr().out)
                assert (shown["state"], shown["step"]) == ("completed", max_steps)
                assert [replica["state"] for replica in shown["replicas"]] == ["ended"] * nodes
                main(["status", str(hosts.folder(host))])
                assert "training" not in capsys.readouterr().out.split()
