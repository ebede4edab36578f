"""What we cannot run correctly, refused with the reason and the way round."""

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import BatchSizeFinder, LearningRateFinder
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import distributed, nn
from torch.optim import LBFGS

from lightning_ft.codec.shards import is_sharded
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.sharding import refusals as sharded
from lightning_ft.plugin.sharding.sizes import shards_its_model, sizes_of
from lightning_ft.settings import Settings
from lightning_ft.transport.backend import uses_nccl

_REFUSED_CALLBACKS = {
    BatchSizeFinder: "it restarts the loops, which a joiner cannot follow. Run it on one device beforehand",
    LearningRateFinder: "it restarts the loops, which a joiner cannot follow. Run it on one device beforehand",
}


def check_trainer(trainer: Trainer, settings: Settings) -> None:
    """In the supervisor, before any replica starts."""
    check_devices(vars(trainer.strategy)["_parallel_devices"], settings)
    if distributed.is_initialized():
        raise ConfigurationError(
            "FaultTolerantStrategy makes its own process groups, and a default one would not survive the loss of a "
            "replica. Remove the call of init_process_group, or call destroy_process_group first."
        )
    if settings.min_replicas > (replicas := trainer.world_size // sizes_of(trainer).workers):
        raise ConfigurationError(
            f"min_replicas={settings.min_replicas} is more than the run's {replicas} replicas. "
            "Lower it, or raise devices."
        )
    if "://" in trainer.default_root_dir:
        raise ConfigurationError(
            f"default_root_dir={trainer.default_root_dir!r}: the event log needs a local or mounted folder. "
            "Give the URL to the logger and to ModelCheckpoint instead."
        )
    if shards_its_model(trainer):
        sharded.check_trainer(trainer, settings)
    if settings.verify_every and trainer.world_size < 2:
        raise ConfigurationError("verify_every compares replicas, and this run has only one. Raise devices.")
    for callback in callbacks_of(trainer):
        for kind, reason in _REFUSED_CALLBACKS.items():
            if isinstance(callback, kind):
                raise ConfigurationError(f"{kind.__name__} cannot work under FaultTolerantStrategy: {reason}.")
    for step in ("training_step", "validation_step", "test_step", "predict_step"):
        hook = getattr(trainer.lightning_module, step)
        if hook is not None and is_param_in_hook_signature(hook, "dataloader_iter", explicit=True):
            raise ConfigurationError(
                f"{step}(dataloader_iter) hides which batches it reads, so they cannot be redone. Take `batch`."
            )


def check_devices(devices: list[torch.device], settings: Settings) -> None:
    kind, backend = devices[0].type, settings.process_group_backend
    if kind not in ("cpu", "cuda"):
        raise ConfigurationError(
            f"FaultTolerantStrategy does not run on {kind} devices. Pass accelerator='cpu' or 'cuda'."
        )
    if backend == "nccl" and kind == "cpu":
        raise ConfigurationError("process_group_backend='nccl' needs CUDA devices. Leave it at None on the CPU.")
    if not uses_nccl(devices[0], backend):
        return
    if len(set(devices)) < len(devices):
        raise ConfigurationError("NCCL needs a GPU for each replica. To share one, pass process_group_backend='gloo'.")
    if not distributed.is_nccl_available():
        raise ConfigurationError("This build of torch has no NCCL. Pass process_group_backend='gloo'.")


def check_module(module: LightningModule) -> None:
    """In a replica, once the model is complete."""
    for name, part in module.named_modules():
        if isinstance(part, nn.Embedding | nn.EmbeddingBag) and part.sparse and part.weight.requires_grad:
            raise ConfigurationError(
                f"{name!r} has sparse gradients, which are not reduced. Build it with sparse=False."
            )
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if is_sharded(tensor) and not shards_its_model(module.trainer):
            raise ConfigurationError(
                f"{name!r} is sharded, and under FaultTolerantStrategy each rank has to hold the whole model. Use "
                "FaultTolerantModelParallelStrategy, and shard over self.device_mesh."
            )
        if nn.parameter.is_lazy(tensor):
            raise ConfigurationError(f"{name!r} is lazy. Run one forward pass before fit, as DDP also needs.")


def check_optimizers(trainer: Trainer) -> None:
    own = {id(parameter) for parameter in trainer.lightning_module.parameters()}
    for optimizer in trainer.optimizers:
        name = type(optimizer).__name__
        if isinstance(optimizer, LBFGS):
            raise ConfigurationError(
                f"{name} searches along each replica's own loss, so they would drift apart. Use an optimizer that "
                "needs only the gradient."
            )
        if any(kind.__module__.startswith("torch.distributed.optim") for kind in type(optimizer).__mro__):
            raise ConfigurationError(
                f"{name} keeps state that only one replica holds, which would be lost with it. Use the optimizer "
                "that it wraps."
            )
        if any(id(parameter) not in own for group in optimizer.param_groups for parameter in group["params"]):
            raise ConfigurationError(
                f"{name} trains a tensor that is not a parameter of the LightningModule, so it would be neither "
                "reduced nor healed. Register it as an nn.Parameter of the module."
            )
