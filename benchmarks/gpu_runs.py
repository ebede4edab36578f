"""Short fits on this machine's GPUs, each in a process of its own, so that the caller never starts CUDA."""

import json
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast
from unittest import mock

import torch
from lightning.pytorch import Callback, Trainer, seed_everything
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from typing_extensions import override

from benchmarks import processes
from benchmarks.jobs import JobFailed
from benchmarks.lightning_jobs import WorkloadModule, as_loaded, events_in
from benchmarks.workloads import Workload
from lightning_ft import FaultTolerantModelParallelStrategy, FaultTolerantStrategy
from lightning_ft.plugin.launch import refusals
from lightning_ft.transport.digests import digest

_WARM_UP_STEPS = 10
_POLL_S = 0.02


@dataclass
class Result:
    digest: str
    events: dict[str, list[dict[str, Any]]]
    step_s: float
    peak_bytes: int
    gpu: str


@dataclass
class Fit:
    workload: Workload
    replicas: int
    steps: int
    arguments: dict[str, Any] | None
    """For our strategy. `None`: ddp."""
    options: dict[str, Any] = field(default_factory=dict)
    callbacks: Sequence[Callback] = ()
    shards: int = 0
    """Over how many workers FSDP2 spreads each replica. 0: it is not used."""

    def run(self, timeout: float) -> Result:
        with tempfile.TemporaryDirectory(prefix="lightning-ft-gpu-") as name:
            folder = Path(name)
            process = processes.fork(lambda: self._fit(folder), folder / "console")
            try:
                process.join(timeout)
                status = process.exitcode
            finally:
                processes.end([process])
            if status != 0:
                what = f"did not end within {timeout:.0f} s" if status is None else f"ended with status {status}"
                raise JobFailed(f"{what}\n{(folder / 'console').read_text(errors='replace')[-3000:]}")
            events = {name: events_in(folder, name) for name in ("lost", "healed", "recovered")}
            return Result((folder / "digest").read_text(), events, **json.loads((folder / "figures").read_text()))

    def _fit(self, folder: Path) -> None:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        seed_everything(0, verbose=False)
        gpus = torch.cuda.device_count()
        devices = [torch.device("cuda", slot % gpus) for slot in range(self.replicas * (self.shards or 1))]
        quiet: Any = dict.fromkeys(
            ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
        )
        trainer = Trainer(
            accelerator="cuda",
            devices=min(len(devices), gpus),
            strategy=self._strategy(devices),
            max_steps=self.steps,
            callbacks=[*self.callbacks, _Figures(folder / "figures")],
            default_root_dir=folder,
            **quiet | self.options,
        )
        if len(devices) > gpus:
            trainer.strategy.accelerator = AsSeparateHosts()
        module = (_Sharded if self.shards else WorkloadModule)(self.workload.network())
        with mock.patch.object(refusals, "check_devices"):  # which refuses NCCL on a shared GPU
            trainer.fit(module, DataLoader(self.workload.dataset(), self.workload.batch_size, collate_fn=as_loaded))
        (folder / "digest").write_text(digest(module.state_dict().values()))

    def _strategy(self, devices: list[torch.device]) -> Strategy:
        if self.arguments is None:
            return _ForkedDDP(start_method="fork", parallel_devices=devices)
        if self.shards:
            return FaultTolerantModelParallelStrategy(self.shards, 1, parallel_devices=devices, **self.arguments)
        return FaultTolerantStrategy(parallel_devices=devices, **self.arguments)


class _Sharded(WorkloadModule):
    @override
    def configure_model(self) -> None:
        layers = [each for each in self.network.modules() if isinstance(each, nn.TransformerEncoderLayer)]
        for part in (*layers, self.network):
            fully_shard(part, mesh=cast(Any, self.device_mesh)["data_parallel"])


class AsSeparateHosts(CUDAAccelerator):
    """NCCL refuses two ranks on one GPU of one host. Told that each is a host, it connects them by sockets."""

    @override
    def setup_device(self, device: torch.device) -> None:
        os.environ.update(NCCL_HOSTID=f"process {os.getpid()}", NCCL_IB_DISABLE="1")
        super().setup_device(device)


class _ForkedDDP(DDPStrategy):
    """`strategy="ddp_fork"`, made safe on a machine with several GPUs."""

    @override
    def setup_environment(self) -> None:
        torch.set_num_threads(1)  # Or each GPU's autograd thread renews the fork's thread pool, and they race.
        super().setup_environment()


class _Figures(Callback):
    def __init__(self, file: Path) -> None:
        self._file = file

    @override
    def on_train_batch_end(self, trainer: Trainer, *_: Any, **__: Any) -> None:
        if trainer.global_step in (_WARM_UP_STEPS, trainer.max_steps) and trainer.is_global_zero:
            torch.cuda.synchronize()
            now, began = time.monotonic(), self._file.with_name("began")
            if trainer.global_step == _WARM_UP_STEPS:
                began.write_text(str(now))
                return
            step_s = (now - float(began.read_text())) / (trainer.max_steps - _WARM_UP_STEPS)
            peak, name = torch.cuda.max_memory_allocated(), torch.cuda.get_device_name()
            self._file.write_text(json.dumps({"step_s": step_s, "peak_bytes": peak, "gpu": name}))


class Accident(Callback):
    """Strikes the first replica of a slot before a backward pass. Two steps later the rest wait for its replacement."""

    def __init__(self, slot: int, step: int, strike: Callable[[], object]) -> None:
        self._slot, self._step, self._strike = slot, step, strike

    @override
    def on_before_backward(self, trainer: Trainer, *_: Any) -> None:
        member = vars(trainer.strategy)["_replica"].member
        if (tuple(member.id), trainer.global_step) == ((self._slot, 0), self._step):
            self._strike()
        if trainer.global_step == self._step + 2 and len(member.live) < member.size:
            while not member.vitals.joiners_waiting:  # `Fit.run` has the deadline.
                time.sleep(_POLL_S)
