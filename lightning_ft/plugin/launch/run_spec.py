"""What a call of `fit`, `validate`, `test` or `predict` asks of the other machines, and what it brings."""

import os

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.engine.policy import uses_ordered_reduction
from lightning_ft.errors import ConfigurationError
from lightning_ft.ipc.config import Restart
from lightning_ft.membership.records import RunSpec
from lightning_ft.membership.sealing import MAX_REPLICAS
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.settings import Settings
from lightning_ft.snapshots.format import Entry
from lightning_ft.supervisor.assignment import Assignment
from lightning_ft.supervisor.calls import Calls
from lightning_ft.supervisor.placement import Placement
from lightning_ft.transport.backend import uses_nccl

_SHARED_TRAINER_ARGUMENTS = ("max_epochs", "max_steps", "accumulate_grad_batches", "precision")
_SHARED_SETTINGS = ("min_replicas", "init_sync", "batch_policy", "heartbeat_timeout")


def assignment_for(
    trainer: Trainer, placement: Placement, settings: Settings, calls: Calls, ckpt_path: object
) -> Assignment:
    size, fitting = placement.size, trainer.state.fn == TrainerFn.FITTING
    if size > MAX_REPLICAS:
        raise ConfigurationError(f"devices * num_nodes is {size}, and at most {MAX_REPLICAS} replicas are supported.")
    if (settings.initial_replicas or 0) > size:
        raise ConfigurationError(
            f"initial_replicas={settings.initial_replicas} is more than the run's {size} replicas. Lower it, or raise "
            "devices or num_nodes."
        )
    device = trainer.strategy.root_device
    options = {
        "the trainer's function": trainer.state.fn and trainer.state.fn.value,
        **{name: getattr(trainer, name) for name in _SHARED_TRAINER_ARGUMENTS},
        **{name: getattr(settings, name) for name in _SHARED_SETTINGS},
        "reduction": "ordered" if uses_ordered_reduction(settings, size, device) else "native",
        "accelerator": device.type,
        "process_group_backend": "nccl" if uses_nccl(device, settings.process_group_backend) else "gloo",
    }
    # An evaluation loses nothing by starting again.
    can_restart = not fitting or snapshot_callback(trainer) is not None
    described = tuple((name, str(value)) for name, value in options.items())
    return Assignment(
        RunSpec(size, placement.block_size, calls.count, fitting, can_restart, described),
        node=placement.node if calls.block is None else calls.block,
        needed=min(settings.initial_replicas or size, (calls.machines or size) * placement.block_size),
        checkpoint=_recency_of(ckpt_path) if fitting else (0, 0),
        hosts_coordinator=placement.hosts_coordinator,
        alone=placement.url is None,
    )


def _recency_of(ckpt_path: object) -> tuple[int, ...]:
    """Only a snapshot's name tells its step. Other checkpoints have to be the same on all machines."""
    if not ckpt_path:
        return -1, 0
    entry = Entry.parse(os.path.basename(str(ckpt_path)), str(ckpt_path))
    return Restart.at(entry).recency if entry else (0, 0)
