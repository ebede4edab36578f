"""The sockets that a lone supervisor and its replicas really listen on."""

import json
import os

import psutil
import pytest
import torch.distributed as dist
from lightning.pytorch import Callback

from tests.cluster.hosts import Hosts
from tests.cluster.network import INTERFACE, Network


class MakesAGroup(Callback):
    def __init__(self, root):
        self.root = root

    def setup(self, trainer, *args, **kwargs):
        self.group = dist.new_group(backend="gloo")
        (self.root / f"nccl {trainer.global_rank}").write_text(json.dumps(os.environ.get("NCCL_SOCKET_IFNAME")))


@pytest.mark.parametrize(
    "named",
    [
        {"environment": {"GLOO_SOCKET_IFNAME": INTERFACE, "NCCL_SOCKET_IFNAME": INTERFACE}},
        {"strategy": {"interface": INTERFACE}},
    ],
    ids=["variables", "argument"],
)
def test_a_lone_supervisor_listens_on_loopback_only(tmp_path, named):
    with Network(1) as network, Hosts(tmp_path, 1, 2, network=network, heartbeat_timeout=30) as hosts:
        hosts.start(callbacks=[MakesAGroup(tmp_path)], val=False, **named)
        hosts.throttle.run_to(1)
        processes = network.processes(0)
        with network.inside(0):  # psutil sees the sockets of its own namespace only
            listening = [_addresses(process) for process in processes]
    assert listening == [{"127.0.0.1"}] * 3
    assert [json.loads(file.read_text()) for file in tmp_path.glob("nccl *")] == ["lo", "lo"]


def _addresses(process):
    return {each.laddr.ip for each in process.net_connections("inet") if each.status == psutil.CONN_LISTEN}
