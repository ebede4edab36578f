"""One replica under torchft, and its lighthouse. Every server listens on loopback only."""

import os
import pickle
import signal
import socket
import sys
from datetime import timedelta
from http.server import ThreadingHTTPServer
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torchft
from torch.distributed import GradBucket, TCPStore
from torchft.checkpointing import HTTPTransport
from torchft.coordination import LighthouseServer, ManagerServer

from benchmarks.commits import CommitLog
from benchmarks.workloads import optimizer_for

LOOPBACK = "127.0.0.1"
_TIMEOUT = {"default": timedelta(seconds=60), "tuned": timedelta(seconds=1)}
# The defaults are the `torchft_lighthouse` command's. With the class's own join timeout, 100 ms, a replica that is a
# little late is left out and healed again at every step.
_LIGHTHOUSE = {
    "default": {"join_timeout_ms": 60_000},
    "tuned": {"join_timeout_ms": 1000, "heartbeat_timeout_ms": 1000, "quorum_tick_ms": 10},
}


class _SurvivingDDP(torchft.DistributedDataParallel):
    @staticmethod
    def _comm_hook(state: torchft.Manager, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        """The hook that torchft 0.2.0 ships fails an assertion on the survivors of a fault."""
        state.allreduce(bucket.buffer()).wait()
        finished: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        finished.set_result(bucket.buffer())
        return finished


class _LoopbackTransport(HTTPTransport):
    def __init__(self, timeout: timedelta) -> None:
        def on_loopback(_: object, handler: Any) -> ThreadingHTTPServer:
            return ThreadingHTTPServer((LOOPBACK, 0), handler)

        with patch("torchft.checkpointing.http_transport._IPv6HTTPServer", on_loopback):
            super().__init__(timeout, num_chunks=0)

    def address(self) -> str:
        return f"http://{LOOPBACK}:{self._server.server_port}/checkpoint/"


def _manager_on_loopback(**arguments: Any) -> ManagerServer:
    return ManagerServer(**arguments | {"bind": f"{LOOPBACK}:0"})


def serve_lighthouse(folder: Path, timeouts: str) -> None:
    lighthouse = LighthouseServer(bind=f"{LOOPBACK}:0", min_replicas=1, **_LIGHTHOUSE[timeouts])
    port = lighthouse.address().rpartition(":")[2]
    (folder / "lighthouse.draft").write_text(f"http://{LOOPBACK}:{port}")
    (folder / "lighthouse.draft").rename(folder / "lighthouse")
    while True:
        signal.pause()


def train(folder: Path, timeouts: str, slot: int) -> None:
    os.environ["no_proxy"] = LOOPBACK
    workload = pickle.loads((folder / "workload").read_bytes())
    network, dataset, commits = workload.network(), workload.dataset(), CommitLog(folder / "commits")
    plain_optimizer = optimizer_for(network)

    def load(state: dict[str, Any]) -> None:
        network.load_state_dict(state["network"])
        plain_optimizer.load_state_dict(state["optimizer"])

    listener = socket.create_server((LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = TCPStore(LOOPBACK, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    timeout = _TIMEOUT[timeouts]
    with patch("torchft.manager.ManagerServer", _manager_on_loopback):
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(timeout=timeout),
            load_state_dict=load,
            state_dict=lambda: {"network": network.state_dict(), "optimizer": plain_optimizer.state_dict()},
            min_replica_size=1,
            timeout=timeout,
            connect_timeout=timeout,
            rank=0,
            world_size=1,
            store_addr=LOOPBACK,
            store_port=store.port,
            lighthouse_addr=(folder / "lighthouse").read_text(),
            replica_id=f"replica{slot}",
            hostname=LOOPBACK,
            checkpoint_transport=_LoopbackTransport(timeout),
        )
    model, optimizer = _SurvivingDDP(manager, network), torchft.Optimizer(manager, plain_optimizer)
    while True:
        optimizer.zero_grad()
        model(dataset.random_batch(workload.batch_size)).backward()
        before = manager.current_step()
        optimizer.step()
        if manager.current_step() > before and not manager.errored():
            commits.append(slot, manager.current_step(), manager.num_participants())


if __name__ == "__main__":
    train(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))
