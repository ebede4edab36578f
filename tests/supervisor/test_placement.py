"""Each launcher's variables, read through Lightning's own cluster environments."""

import os
import socket

import pytest
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import KubeflowEnvironment, LightningEnvironment

from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.launch.cluster import placement_of
from lightning_ft.supervisor.placement import Placement

MASTER = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1234"}


@pytest.fixture(autouse=True)
def _no_interface():
    del os.environ["GLOO_SOCKET_IFNAME"]


@pytest.fixture
def names(monkeypatch):
    """Host names, each with its address or an iterator of answers (None: not found)."""
    table, real = {}, socket.getaddrinfo

    def lookup(host, *args, **kwargs):
        answer = table.get(host, host)
        answer = answer if isinstance(answer, str | None) else next(answer)
        return real(answer or "", *args, **kwargs, flags=socket.AI_NUMERICHOST)

    monkeypatch.setattr(socket, "getaddrinfo", lookup)
    return table


def placed(variables, devices=2, num_nodes=3, coordinator=None, interface=None, environment=None, timeout=30):
    os.environ.update(variables)
    detected = Trainer(accelerator="cpu", devices=1, logger=False)._accelerator_connector.cluster_environment
    return placement_of(
        cluster_environment=environment or detected,
        devices=devices,
        num_nodes=num_nodes,
        coordinator=coordinator,
        interface=interface,
        timeout=timeout,
    )


def torchrun(rank, tasks=6, agent_store=True):
    numbers = {"RANK": rank, "LOCAL_RANK": rank % 2, "GROUP_RANK": rank // 2, "WORLD_SIZE": tasks}
    agent = {"TORCHELASTIC_RUN_ID": "none", "TORCHELASTIC_USE_AGENT_STORE": agent_store}
    return MASTER | {name: str(value) for name, value in (numbers | agent).items()}


def slurm(rank, nodes=3, per_node=2, hosts="n[07-09]"):
    values = {"PROCID": rank, "LOCALID": rank % per_node, "NODEID": rank // per_node, "NTASKS": nodes * per_node}
    values |= {"NTASKS_PER_NODE": per_node, "NNODES": nodes, "NODELIST": hosts, "JOB_ID": 42, "JOB_NAME": "train"}
    return {f"SLURM_{name}": str(value) for name, value in values.items()}


def layout(placement):
    return placement.size, placement.block_size, placement.node, placement.local_rank_offset


def test_a_lone_supervisor_stays_on_loopback():
    assert placed({}, devices=4, num_nodes=1) == Placement(
        4,
        4,
        0,
        0,
        url=None,
        hosts_coordinator=False,
        external=False,
        address="127.0.0.1",
        interface="lo",
        listen_address=None,
    )


@pytest.mark.parametrize("variable", ["NODE_RANK", "JOB_COMPLETION_INDEX"])
@pytest.mark.parametrize("node", [0, 2, 3])
def test_machines_started_by_hand_or_as_an_indexed_job(variable, node):
    placement = placed(MASTER | {variable: str(node)})
    assert layout(placement) == (6, 2, node, 0)
    assert str(placement.url) == "tcp://127.0.0.1:1234/default"
    assert (placement.hosts_coordinator, placement.external) == (node == 0, False)
    assert placement.listen_address == ("127.0.0.1" if node == 0 else None)


def test_the_pods_of_a_sweep_are_runs_of_their_own():
    placement = placed({"JOB_COMPLETION_INDEX": "5"}, num_nodes=1)
    assert (placement.node, placement.url) == (0, None)


def test_a_coordinator_replaces_the_master_variables():
    placement = placed({"NODE_RANK": "0"}, coordinator="etcd://127.0.0.1:1,127.0.0.1:2/run")
    assert (placement.url.run, placement.hosts_coordinator, placement.external) == ("run", False, True)


def test_one_process_for_each_device_started_by_hand():
    assert layout(placed(MASTER | {"NODE_RANK": "1", "LOCAL_RANK": "1"})) == (6, 1, 3, 1)


@pytest.mark.parametrize("agent_store", [True, False])
@pytest.mark.parametrize("rank", [0, 3, 7])
def test_torchrun(rank, agent_store):
    placement = placed(torchrun(rank, tasks=8, agent_store=agent_store))
    assert layout(placement) == (6, 1, rank, rank % 2)
    assert (placement.hosts_coordinator, placement.external) == (rank == 0 and not agent_store, False)


def test_slurm_on_one_machine_may_use_a_name_that_resolves_to_loopback(names):
    names["n07"] = "127.0.1.1"
    placement = placed(slurm(0, nodes=1, hosts="n07"), num_nodes=1)
    assert layout(placement) == (2, 1, 0, 0)
    assert (str(placement.url), placement.listen_address) == ("tcp://n07:15042/default", "127.0.1.1")


def test_a_lone_slurm_task_supervises_all_devices():
    placement = placed(slurm(0, nodes=1, per_node=1), devices=4, num_nodes=1)
    assert (layout(placement), placement.url) == ((4, 4, 0, 0), None)


def test_environments_that_users_pass():
    class Mine(LightningEnvironment):
        main_address, main_port = "127.0.0.2", 77

        def node_rank(self):
            return 2

    placement = placed({}, environment=Mine())
    assert (layout(placement), str(placement.url)) == ((6, 2, 2, 0), "tcp://127.0.0.2:77/default")
    kubeflow = placed(MASTER | {"RANK": "2", "WORLD_SIZE": "3"}, devices=1, environment=KubeflowEnvironment())
    assert layout(kubeflow) == (3, 1, 2, 0)


@pytest.mark.parametrize("host", ["localhost", "LocalHost", "127.0.0.1\r"])
def test_several_supervisors_may_share_a_machine(host):
    assert placed(MASTER | {"MASTER_ADDR": host, "NODE_RANK": "1"}).address == "127.0.0.1"


def test_a_name_that_resolves_to_loopback_is_refused_unless_an_interface_is_named(names):
    names["first"] = "127.0.1.1"
    variables = MASTER | {"MASTER_ADDR": "first", "NODE_RANK": "0"}
    with pytest.raises(ConfigurationError, match=r"MASTER_ADDR, first, is the loopback address 127.0.1.1.*interface="):
        placed(variables)
    with pytest.raises(ConfigurationError, match="the coordinator's host, first, is the loopback"):
        placed(variables, coordinator="tcp://first/run")
    assert placed(variables, interface="lo").address == "127.0.0.1"


def test_a_name_is_awaited(names, caplog):
    names["pod-0.job"] = iter([None, "127.0.0.1"])
    assert placed({}, num_nodes=1, coordinator="tcp://pod-0.job/run").address == "127.0.0.1"
    assert "Waiting up to 30 s" in caplog.text
    with pytest.raises(ConfigurationError, match=r"no way to the coordinator's host within 0.1 s \(typo: "):
        placed({}, num_nodes=1, coordinator="tcp://typo/run", timeout=0.1)


def test_one_etcd_member_that_resolves_is_enough(names):
    assert placed({}, num_nodes=1, coordinator="etcd://gone,127.0.0.1/run").address == "127.0.0.1"


def test_the_argument_overrides_gloos_variable():
    assert placed({"GLOO_SOCKET_IFNAME": "absent0"}, num_nodes=1, interface="lo").interface == "lo"
    assert placed({"GLOO_SOCKET_IFNAME": "lo,absent0"}, num_nodes=1).interface == "lo"


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        (MASTER, {}, "Set NODE_RANK, from 0 to 2"),
        ({"NODE_RANK": "0"}, {}, "Set MASTER_ADDR and MASTER_PORT"),
        (MASTER | {"NODE_RANK": "-1"}, {}, "NODE_RANK='-1': expected a whole number"),
        (MASTER | {"NODE_RANK": "1"}, {"num_nodes": 1}, "Raise num_nodes"),
        (MASTER | {"NODE_RANK": "0", "MASTER_PORT": "http"}, {}, "MASTER_PORT='http': expected"),
        (MASTER | {"NODE_RANK": "0", "MASTER_PORT": "0"}, {}, "MASTER_PORT='0': expected"),
        (MASTER | {"NODE_RANK": "0", "MASTER_ADDR": "a:80"}, {}, "MASTER_ADDR='a:80'"),
        (MASTER | {"NODE_RANK": "0", "MASTER_ADDR": "0.0.0.0"}, {}, "which is no machine's"),
        (torchrun(0, tasks=4), {}, "needs 6 tasks, but TorchElasticEnvironment counts 4"),
        (torchrun(1), {"devices": 1}, "local rank 1, but Trainer.devices=1. has no device"),
        (slurm(3) | MASTER, {}, "spans machines, but MASTER_ADDR, 127.0.0.1, is the loopback"),
        ({}, {"num_nodes": 1, "interface": "absent0"}, r"interface='absent0'.*lo \(127.0.0.1\)"),
        ({"GLOO_SOCKET_IFNAME": "absent0"}, {"num_nodes": 1}, "GLOO_SOCKET_IFNAME=absent0: this machine has no such"),
    ],
)
def test_mistakes_are_named(variables, options, message):
    with pytest.raises(ConfigurationError, match=message):
        placed(variables, **options)
