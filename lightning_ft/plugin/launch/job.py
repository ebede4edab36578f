"""One call of `fit`, `validate`, `test` or `predict`: what each replica runs, and what it asks of other machines."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from lightning.fabric.utilities.distributed import _suggested_max_num_threads
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.data.seeds import RandomState
from lightning_ft.engine.policy import uses_ordered_reduction
from lightning_ft.errors import ConfigurationError
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.ipc.link import Link
from lightning_ft.membership.records import RunSpec
from lightning_ft.membership.sealing import MAX_REPLICAS
from lightning_ft.plugin.accessors import callbacks_of, snapshot_callback
from lightning_ft.plugin.launch.fp32_precision import Fp32Precision
from lightning_ft.plugin.launch.handback import Handback
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.replica import Replica
from lightning_ft.plugin.setup_record import Origins
from lightning_ft.plugin.sharding.sizes import shards_its_model, sizes_of
from lightning_ft.settings import Settings
from lightning_ft.snapshots.format import Entry
from lightning_ft.supervisor.calls import Assignment, Calls
from lightning_ft.supervisor.placement import Placement
from lightning_ft.supervisor.starting.files import OpenFiles
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.transport.backend import uses_nccl

_SHARED_TRAINER_ARGUMENTS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision")
_SHARED_SETTINGS = ("min_replicas", "init_sync", "batch_policy", "heartbeat_timeout", "verify_every")


class TorchSettings:
    """Process-wide settings that decide results. A fresh interpreter has none of them, and a fork reseeds `random`."""

    def __init__(self, replicas_on_this_computer: int) -> None:
        self._random, self._seed = RandomState(), torch.initial_seed()
        wanted = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
        # Torch reads the variable when it is imported, and a program may set it later.
        most = int(wanted) if wanted.isdecimal() else _suggested_max_num_threads(replicas_on_this_computer)
        self._threads = max(min(torch.get_num_threads(), most), 1)
        self._dtype = torch.get_default_dtype()
        self._deterministic = torch.are_deterministic_algorithms_enabled()
        self._warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
        self._cudnn = {name: getattr(torch.backends.cudnn, name) for name in ("enabled", "benchmark", "deterministic")}
        self._fp32_precision = Fp32Precision.read()

    def apply(self) -> None:
        # A script that has been run again may have seeded itself by its rank.
        if Rerun.current is None or torch.initial_seed() == self._seed:
            self._random.restore()
        torch.cuda.manual_seed_all(torch.initial_seed())  # once CUDA starts, if it ever does
        torch.set_num_threads(self._threads)
        torch.set_default_dtype(self._dtype)
        for name, value in self._cudnn.items():
            setattr(torch.backends.cudnn, name, value)
        self._fp32_precision.apply()
        try:
            torch.get_float32_matmul_precision()
        except RuntimeError:
            Patch.TF32_ADVICE.replace(lambda device: None)
        if self._deterministic:
            torch.use_deterministic_algorithms(True, warn_only=self._warn_only)


@dataclass(frozen=True)
class Briefing:
    """What the caller has settled for its replicas."""

    placement: Placement
    torch_settings: TorchSettings
    origins: Origins
    continues_logs: bool

    def local_rank(self, slot: int) -> int:
        return self.placement.local_rank_offset + slot % self.placement.block_size

    def variables(self, trainer: Trainer, slot: int) -> dict[str, str]:
        ranks = {"RANK": slot, "GLOBAL_RANK": slot, "LOCAL_RANK": self.local_rank(slot)}
        sizes = {"WORLD_SIZE": trainer.world_size, "LOCAL_WORLD_SIZE": trainer.num_devices}
        numbers = ranks | sizes | {"NODE_RANK": slot // trainer.num_devices}
        return {name: str(n) for name, n in numbers.items()} | self.placement.variables


@dataclass
class Job:
    """The trainer's call, and what a replica needs to make it as the caller would have."""

    trainer: Trainer
    function: Callable[..., Any]
    arguments: dict[str, Any]
    briefing: Briefing
    handback: Handback | None = None
    """Made before a fork, or while a warm process has time, which spares each replacement that."""

    def __call__(self, config: ReplicaConfig, link: Link, files: OpenFiles) -> None:
        trainer, briefing, slot = self.trainer, self.briefing, config.id.slot
        os.environ.update(briefing.variables(trainer, slot))
        briefing.torch_settings.apply()
        _keep_forking_workers()
        handback = self.handback or Handback(trainer, self.arguments)
        strategy: Any = trainer.strategy
        strategy._local_rank = briefing.local_rank(slot)
        strategy._replica = replica = Replica(
            trainer, config, link, files, handback, briefing.origins, continues_logs=briefing.continues_logs
        )
        replica.reader.weights_only = self.arguments.get("weights_only")
        replica.run(self.function, self.arguments)


def _keep_forking_workers() -> None:
    """Python 3.14 prefers a fork server. A fork cannot use its parent's, and its workers outlive a killed replica."""
    if sys.version_info >= (3, 14) and multiprocessing.get_start_method() == "forkserver":
        multiprocessing.set_start_method("fork", force=True)


def assignment_for(
    trainer: Trainer, placement: Placement, settings: Settings, calls: Calls, ckpt_path: object
) -> Assignment:
    size, fitting = placement.size, trainer.state.fn == TrainerFn.FITTING
    if size > MAX_REPLICAS:
        raise ConfigurationError(f"devices * num_nodes is {size}, and at most {MAX_REPLICAS} replicas are supported.")
    workers = sizes_of(trainer).workers
    if (settings.initial_replicas or 0) > size // workers:
        raise ConfigurationError(
            f"initial_replicas={settings.initial_replicas} is more than the run's {size // workers} replicas. Lower "
            "it, or raise devices or num_nodes."
        )
    device = trainer.strategy.root_device
    options = {
        "the trainer's function": trainer.state.fn and trainer.state.fn.value,
        **{name: getattr(trainer, name) for name in _SHARED_TRAINER_ARGUMENTS},
        **{name: getattr(settings, name) for name in _SHARED_SETTINGS},
        "reduction": "ordered" if uses_ordered_reduction(settings, size // workers, device) else "native",
        "accelerator": device.type,
        "process_group_backend": "nccl" if uses_nccl(device, settings.process_group_backend) else "gloo",
    }
    if shards_its_model(trainer):
        options["data_parallel_size and tensor_parallel_size"] = tuple(sizes_of(trainer))
    needed = min((settings.initial_replicas or size) * workers, size, (calls.machines or size) * placement.block_size)
    # An evaluation loses nothing by starting again.
    can_restart = not fitting or snapshot_callback(trainer) is not None
    described = tuple((name, str(value)) for name, value in options.items())
    return Assignment(
        RunSpec(size, placement.block_size, calls.count, fitting, can_restart, described, workers),
        node=placement.node if calls.block is None else calls.block,
        needed=max(needed - needed % workers, workers),
        checkpoint=_recency_of(ckpt_path) if fitting else (0, 0),
        hosts_coordinator=placement.hosts_coordinator,
        is_private=placement.url is None,
        salvages=fitting and not shards_its_model(trainer) and any(map(_acts_on_exceptions, callbacks_of(trainer))),
    )


def _acts_on_exceptions(callback: Callback) -> bool:
    """Lightning calls that hook in the caller, where it has to find the state of the run, and not that of its start."""
    owner = getattr(callback.on_exception, "__qualname__", "").partition(".")[0]
    if owner == "ModelCheckpoint":
        return bool(getattr(callback, "save_on_exception", False))
    need_no_state = ("Callback", "RichProgressBar", "Snapshot", "TQDMProgressBar")
    return callback.on_exception is not None and owner not in need_no_state


def _recency_of(ckpt_path: object) -> tuple[int, ...]:
    """Only a snapshot's name tells its step. Other checkpoints have to be the same on all machines."""
    if not ckpt_path:
        return -1, 0
    entry = Entry.at(str(ckpt_path))
    return Restart.at(entry).recency if entry else (0, 0)
