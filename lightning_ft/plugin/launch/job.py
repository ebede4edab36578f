"""What a supervisor has each of its replicas run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.distributed import _suggested_max_num_threads
from lightning.pytorch import Trainer

from lightning_ft.data.seeds import RandomState
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.link import Link
from lightning_ft.plugin.replica import Replica
from lightning_ft.plugin.setup_record import Origins
from lightning_ft.supervisor.placement import Placement


class TorchSettings:
    """Process-wide settings that decide results. A fresh interpreter has none of them, and a fork reseeds `random`."""

    def __init__(self, replicas_on_this_computer: int) -> None:
        self._random = RandomState()
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        # Torch reads the variable when it is imported, and a program may set it later.
        most = int(wanted) if wanted.isdecimal() else _suggested_max_num_threads(replicas_on_this_computer)
        self._threads = max(min(torch.get_num_threads(), most), 1)
        self._dtype = torch.get_default_dtype()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._matmul_precision = torch.get_float32_matmul_precision()
        self._cudnn = {name: getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
        convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
        self._cudnn["allow_tf32"] = convolutions.fp32_precision == "tf32"

    def apply(self) -> None:
        self._random.restore()
        torch.cuda.manual_seed_all(torch.initial_seed())  # once CUDA starts, if it ever does
        torch.set_num_threads(self._threads)
        torch.set_default_dtype(self._dtype)
        torch.set_float32_matmul_precision(self._matmul_precision)
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)


@dataclass(frozen=True)
class Job:
    """The trainer's call, and what a replica needs to make it as the caller would have."""

    trainer: Trainer
    function: Callable[[], Any]
    placement: Placement
    torch_settings: TorchSettings
    origins: Origins
    continues_logs: bool

    def __call__(self, config: ReplicaConfig, link: Link) -> None:
        trainer, slot = self.trainer, config.replica_id.slot
        local_rank = self.placement.local_rank_offset + slot % self.placement.block_size
        sizes = {"WORLD_SIZE": trainer.world_size, "LOCAL_WORLD_SIZE": trainer.num_devices}
        os.environ.update({name: str(n) for name, n in {"RANK": slot, "LOCAL_RANK": local_rank, **sizes}.items()})
        self.torch_settings.apply()
        strategy: Any = trainer.strategy
        strategy._local_rank = local_rank
        strategy._replica = replica = Replica(trainer, config, link, self.origins, continues_logs=self.continues_logs)
        replica.run(self.function)
