"""A checkpoint with sharded tensors: packed for a twin or a disk, and laid out again for this worker."""

import copy
import functools
import io
from collections.abc import Callable, Collection, Mapping
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ft.codec import shards
from lightning_ft.codec.shards import MARK, Meshes, is_packed, is_sharded, local_of, map_tensors, shard_like
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.sharding.sizes import sizes_of
from lightning_ft.snapshots.manifest import Damaged
from lightning_ft.snapshots.parts_reader import LAYOUT, PartsReader

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
"""What `torch.compile` and activation checkpointing put into names. Lightning's sharded checkpoints leave them out."""


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def weights_by_name(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {plain_name(name): weight for name, weight in named}


def pack(trainer: Trainer, checkpoint: Checkpoint) -> Checkpoint:
    """It still aliases the live tensors. Each one of the model or an optimizer names the weight that it is `like`."""
    sizes, slot = sizes_of(trainer), trainer.global_rank
    names = {id(p): plain_name(name) for name, p in trainer.lightning_module.named_parameters()}
    optimizers = [dict(enumerate(names.get(id(p), "") for p in _parameters(each))) for each in trainer.optimizers]

    def pack_one(path: shards.Path, tensor: Any) -> Any:
        if not is_sharded(tensor):
            return tensor
        like = path[1] if path[0] == "state_dict" else None
        if path[:3:2] == ("optimizer_states", "state") and path[1] < len(optimizers):
            like = optimizers[path[1]].get(path[3])
        return {MARK: shards.describe(tensor, slot - slot % sizes.workers), "local": local_of(tensor), "like": like}

    checkpoint = checkpoint | {LAYOUT: {"mesh": list(sizes), "optimizers": optimizers}}
    if "state_dict" in checkpoint:
        checkpoint["state_dict"] = _renamed(checkpoint["state_dict"], plain_name)
    return map_tensors(checkpoint, pack_one)


def unpack(trainer: Trainer, checkpoint: Checkpoint) -> Checkpoint:
    """A twin's."""
    meshes = _meshes_of(trainer)
    return map_tensors(checkpoint, lambda _, value: meshes.unpack(value) if is_packed(value) else value)


def read(trainer: Trainer, path: str, unpickle: Callable[[io.BytesIO], Any], parts: Collection[str] = ()) -> Checkpoint:
    """Only this worker's part of each tensor, from whichever layout. A model that is not sharded gets all of it.

    `parts`: the only keys of the checkpoint whose tensors are needed.
    """
    sizes, weights, meshes = sizes_of(trainer), weights_by_name(trainer.lightning_module), _meshes_of(trainer)

    def read_one(place: shards.Path, value: Any) -> Any:
        if parts and place[0] not in parts:
            return value
        if not is_packed(value) or "key" not in value:
            return meshes.unpack(value) if is_packed(value) else value
        region, like = functools.partial(reader.read, value["key"]), weights.get(value["like"])
        if like is not None and like.shape == reader.shape_of(value["key"]):
            return shards.read_like(like, region)
        return meshes.read(value[MARK], region) if value[MARK] else reader.read_whole(value["key"])

    try:
        reader = PartsReader(path, unpickle)
        index = trainer.global_rank % sizes.workers if reader.workers == sizes.workers else 0
        checkpoint = reader.checkpoint(index)
        if index and checkpoint[LAYOUT]["mesh"] != list(sizes):
            checkpoint = reader.checkpoint(0)
        return map_tensors(checkpoint, read_one)
    except Damaged as damage:
        raise SnapshotError(
            f"The checkpoint {path} is unfinished or damaged: {damage}. Pass ckpt_path=latest_snapshot(folder), which "
            "finds the newest whole snapshot."
        ) from None


def fit_weights(module: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    """Under the module's own names, and with this worker's part of each that is whole."""
    own = module.state_dict()
    names = {plain_name(name): name for name in own}
    fitted = _renamed(state, lambda name: names.get(plain_name(name), name))
    fitted.update({name: shard_like(own.get(name), value) for name, value in fitted.items()})
    return fitted


def fit_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    keys = (key for group in saved.get("param_groups", ()) for key in group["params"])
    parameters = dict(zip(keys, _parameters(optimizer), strict=False))

    def fit(path: shards.Path, value: Any) -> Any:
        return shard_like(parameters.get(path[1]), value) if path[0] == "state" else value

    return map_tensors(saved, fit)


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _renamed(state: Any, rename: Callable[[str], str]) -> Any:
    """A copy keeps the versions of the layers, which torch has in an attribute."""
    renamed = copy.copy(state)
    renamed.clear()
    renamed.update((rename(name), value) for name, value in state.items())
    return renamed


def _meshes_of(trainer: Trainer) -> Meshes:
    module: Any = trainer.lightning_module
    used, mesh = [p.device_mesh for p in module.parameters() if is_sharded(p)], module.device_mesh
    return Meshes(used if mesh is None else [*used, mesh, *(mesh[name] for name in mesh.mesh_dim_names)])
