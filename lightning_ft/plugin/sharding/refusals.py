"""What cannot work with sharded replicas, refused with the reason and the way round."""

import hashlib
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, ModelPruning, OnExceptionCheckpoint, StochasticWeightAveraging
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.codec.shards import is_sharded
from lightning_ft.errors import ConfigurationError, InitMismatch
from lightning_ft.events import say
from lightning_ft.membership.replicas import siblings_of
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.sharding import kept, saving
from lightning_ft.plugin.sharding.names import plain_name, some_of
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.settings import Settings
from lightning_ft.transport.digests import digest


def check_trainer(trainer: Trainer, settings: Settings) -> None:
    """In the supervisor, before any worker starts."""
    if not is_overridden("configure_model", trainer.lightning_module):
        raise ConfigurationError(
            "FaultTolerantModelParallelStrategy needs a configure_model hook that shards the model over "
            "self.device_mesh. For a model that fits one device, use FaultTolerantStrategy."
        )
    if getattr(trainer.precision_plugin, "scaler", None) is not None:
        raise ConfigurationError(
            "precision='16-mixed' would have each worker decide on its own whether a step has overflowed. Use "
            "'bf16-mixed', or fully_shard's MixedPrecisionPolicy."
        )
    if settings.verify_every:
        raise ConfigurationError("verify_every does not work with sharded replicas. Leave it at None.")
    for callback in callbacks_of(trainer):
        if isinstance(callback, ModelPruning | StochasticWeightAveraging):
            raise ConfigurationError(
                f"{type(callback).__name__} needs the whole model, which no worker has. Remove it."
            )
        if isinstance(callback, OnExceptionCheckpoint) or getattr(callback, "save_on_exception", False):
            raise ConfigurationError(
                f"{type(callback).__name__} would save on an exception in the process that called fit, which has no "
                "shard of the model. Use Snapshot, which saves the last step when a run ends with an error."
            )
        if isinstance(callback, ModelCheckpoint) and callback.dirpath:
            saving.local_path(callback.dirpath)


def check_model(collectives: Collectives) -> None:
    """In a worker, once `configure_model` has run."""
    from torch.distributed.fsdp import FullyShardedDataParallel

    member, module, sizes = collectives.member, collectives.trainer.lightning_module, sizes_of(collectives.trainer)
    if any(isinstance(layer, FullyShardedDataParallel) for layer in module.modules()):
        raise ConfigurationError("FullyShardedDataParallel is the older FSDP, which is not supported. Use fully_shard.")
    for name, buffer in module.named_buffers():
        if is_sharded(buffer):
            raise ConfigurationError(f"The buffer {name!r} is a DTensor. Only parameters can be, so keep it plain.")
    siblings = siblings_of(member.slot, member.workers)
    with_other_data = set(siblings[member.slot % sizes.tensor_parallel :: sizes.tensor_parallel])
    ranks_of: dict[Any, set[int]] = {None: {member.slot}}
    for name, parameter in module.named_parameters():
        if (mesh := getattr(parameter, "device_mesh", None)) not in ranks_of:
            ranks_of[mesh] = set(mesh.mesh.flatten().tolist())  # type: ignore[union-attr]
        if not ranks_of[mesh].issubset(siblings):
            raise ConfigurationError(
                f"{name!r} is sharded over ranks {sorted(ranks_of[mesh])}, beyond its own replica, so that no twin "
                "could heal it. Pass mesh=self.device_mesh['data_parallel'] to fully_shard, and build no mesh of the "
                "world."
            )
        if parameter.requires_grad and not ranks_of[mesh] >= with_other_data:
            raise ConfigurationError(
                f"{name!r} is not sharded over self.device_mesh['data_parallel'], so each of those workers would train "
                "a copy of its own. Apply fully_shard to a module that holds it, or pass data_parallel_size=1."
            )


def check_plain_weights(collectives: Collectives) -> None:
    """After the initial sync, which is among twins. Tensor parallelism takes it for granted that siblings start alike.

    Training may part them, so those from a checkpoint or an earlier call are each worker's own.
    """
    member, trainer = collectives.member, collectives.trainer
    module = trainer.lightning_module
    own = {plain_name(name): digest([p]) for name, p in module.named_parameters() if not is_sharded(p)}
    summary = hashlib.sha256(repr(sorted(own.items())).encode()).digest()
    if len(set(member.gather("the weights that are not sharded", lambda: summary).values())) == 1:
        return
    found = member.gather("the weights that differ", lambda: own).values()
    differing = {name for each in found for name, _ in each.items() ^ own.items()}
    loaded = map(plain_name, trainer._checkpoint_connector._loaded_checkpoint.get("state_dict", ()))
    if kept.NOTE not in vars(module) and (fresh := differing.difference(loaded)):
        raise InitMismatch(
            f"The weights that are not sharded differ between the workers of a replica: {some_of(fresh)}. Call "
            "seed_everything with the same seed on every machine before the model is built, and make a DTensor of "
            "whatever has to differ."
        )
    if member.leads:
        say(
            f"siblings have their own copies of {some_of(differing)}, which differ; one file, the caller's module and "
            "another tensor-parallel size get only the first worker's"
        )
