"""Launches the peers, and does for torchft what its users' scheduler would."""

import importlib
import os
import pickle
import sys
from functools import partial
from importlib.machinery import PathFinder
from multiprocessing.process import BaseProcess

from typing_extensions import override

from benchmarks.jobs import Job, Unavailable
from benchmarks.workloads import Workload

PEERS_VARIABLE = "LIGHTNING_FT_PEERS"
"""Names the folder that holds the packages of requirements.txt."""
_TORCHFT_MODULE = "benchmarks.peers.torchft_replica"
_MOST_CRASHES = 10


class TorchftJob(Job):
    """A dead replica is started again at once, in a fresh interpreter."""

    def __init__(self, workload: Workload, replicas: int, *, tuned: bool) -> None:
        super().__init__(f"torchft, {'tuned' if tuned else 'default'}", replicas)
        self._workload = workload
        self._timeouts = "tuned" if tuned else "default"
        self._packages = os.environ.get(PEERS_VARIABLE, "")
        self._processes: dict[int, BaseProcess] = {}
        self._crashes = 0

    @override
    def launch(self) -> None:
        (self.folder / "workload").write_bytes(pickle.dumps(self._workload))
        if PathFinder.find_spec("torchft", [self._packages, *sys.path]) is None:
            raise Unavailable("torchft is not installed; see benchmarks/peers/requirements.txt")
        self._lighthouse = self.fork(partial(self._call, "serve_lighthouse", self.folder, self._timeouts))
        self.wait_until((self.folder / "lighthouse").exists, "a listening lighthouse")
        # Nothing times the first start, so it may as well be quick.
        for slot in range(self.replicas):
            self._processes[slot] = self.fork(partial(self._call, "train", self.folder, self._timeouts, slot))

    def _call(self, function: str, *arguments: object) -> None:
        sys.path.insert(0, self._packages)
        getattr(importlib.import_module(_TORCHFT_MODULE), function)(*arguments)

    @override
    def tend(self) -> None:
        if not self._lighthouse.is_alive():
            raise self.failure("lost its lighthouse")
        for slot, process in self._processes.items():
            if process.is_alive():
                continue
            self._crashes += process.exitcode != -9
            if self._crashes > _MOST_CRASHES:
                raise self.failure("keeps crashing")
            path = os.pathsep.join([self._packages, os.environ["PYTHONPATH"]])
            self._processes[slot] = self.run_module(_TORCHFT_MODULE, self.folder, self._timeouts, slot, PYTHONPATH=path)


class TorchrunJob(Job):
    """Torch's DDP. When a rank dies, torchrun restarts all of them from a checkpoint."""

    def __init__(self, workload: Workload, replicas: int) -> None:
        super().__init__("torchrun", replicas)
        self._workload = workload

    @override
    def launch(self) -> None:
        (self.folder / "workload").write_bytes(pickle.dumps(self._workload))
        self.run_module(
            "torch.distributed.run",
            "--standalone",
            "--local-addr=127.0.0.1",
            f"--nproc-per-node={self.replicas}",
            "--max-restarts=1000",
            "--monitor-interval=0.05",
            f"--log-dir={self.folder / 'torchrun'}",
            "--module",
            "benchmarks.peers.torchrun_worker",
            self.folder,
            # With a shared store, restarted ranks often read their predecessors' addresses, and fail.
            TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1",
        )
