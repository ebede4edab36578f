"""A checkpoint with sharded tensors: packed for a twin or a disk, and laid out again for this worker."""

import copy
import functools
import io
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn
from torch.optim import Optimizer

from lightning_ft.codec import is_plain_tensor, shards
from lightning_ft.codec.shards import MARK, OWN, Meshes, is_packed, is_sharded, local_of, map_tensors, shard_like
from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.sharding.copies import Copies
from lightning_ft.plugin.sharding.names import plain_name, weights_by_name
from lightning_ft.plugin.sharding.sizes import Sizes, sizes_of
from lightning_ft.snapshots.manifest import Damaged
from lightning_ft.snapshots.parts_reader import LAYOUT, PartsReader

_AMBIGUOUS = "could belong to several weights that are sharded differently here"
_MOST_OWN_BYTES = 1 << 20
"""Tensor-parallel siblings train their copies of a weight apart if they apply it to their own features, as with a norm
of each head. Such weights are small, and a copy of the large ones from each would multiply a checkpoint's size."""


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
        packed = {MARK: shards.describe(tensor, slot - slot % sizes.workers), "local": local_of(tensor), "like": like}
        is_a_copy = slot % sizes.tensor_parallel and tensor.device_mesh.mesh_dim_names == ("data_parallel",)
        is_small = tensor.numel() * tensor.element_size() <= _MOST_OWN_BYTES
        return packed | {OWN: packed["local"]} if is_a_copy and is_small else packed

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
        if not is_packed(value):
            return value
        if "key" not in value:
            if copies.saved_on != sizes:
                _refuse(trainer, path, place, copies.saved_on, "is a sum whose terms the workers hold")
            return meshes.unpack(value)
        region, like = functools.partial(copies.read, value["key"]), weights.get(value["like"])
        shape = reader.shape_of(value["key"])
        if value["like"] is None and copies.saved_on != sizes:
            likes = _weights_like(weights, place, shape, has_same_axes=_has_the_same_axes(copies.saved_on, sizes))
            if len(set(map(shards.layout_of, likes))) > 1:
                refuse = functools.partial(_refuse, trainer, path, place, copies.saved_on, _AMBIGUOUS)
                if place[:2] == (SECTION, "large_attributes"):
                    # The attribute itself tells, once hooks and callbacks have made it.
                    return lambda own: shards.read_like(own, region) if getattr(own, "shape", 0) == shape else refuse()
                return refuse()
            like = next(iter(likes), None)
        if like is not None and like.shape == shape:
            return shards.read_like(like, region)
        return meshes.read(value[MARK], region) if value[MARK] else reader.read_whole(value["key"])

    try:
        reader = PartsReader(path, unpickle)
        copies = Copies(trainer, reader)
        return map_tensors(copies.checkpoint, read_one)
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
        fitted = shard_like(parameters.get(path[1]), value) if path[0] == "state" else value
        return fitted.clone() if _may_be_mapped(fitted) else fitted

    return map_tensors(saved, fit)


def _may_be_mapped(value: Any) -> bool:
    """From a file, which an optimizer must not hold on to."""
    return is_plain_tensor(value) and value.is_cpu and not value.untyped_storage().resizable()


def _weights_like(
    weights: Mapping[str, Tensor], place: shards.Path, shape: torch.Size, *, has_same_axes: bool
) -> list[Tensor]:
    """Those to which a tensor may belong, such as an average. It has to be sharded as they are now."""
    if name := next((name for name in _names_in(place) if name in weights and weights[name].shape == shape), None):
        return [weights[name]]
    parameters = () if has_same_axes else weights.values()
    return [each for each in parameters if isinstance(each, nn.Parameter) and each.shape == shape]


def _names_in(place: shards.Path) -> Iterator[str]:
    """The innermost key first, and each also without its prefixes, such as the "module." of an `AveragedModel`."""
    for key in reversed(re.findall(r"[\w.]+", " ".join(map(str, place)))):
        words = plain_name(key).split(".")
        yield from (".".join(words[start:]) for start in range(len(words)))


def _has_the_same_axes(then: Sizes, now: Sizes) -> bool:
    """If so, a tensor's description still says how to shard it."""
    return then.tensor_parallel == now.tensor_parallel and (then.data_parallel > 1) == (now.data_parallel > 1)


def _refuse(trainer: Trainer, path: str, place: shards.Path, then: Sizes, reason: str) -> None:
    """Unless it is of a callback that this program does not have."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if place[0] != "callbacks" or place[1] in {callback.state_key for callback in callbacks}:
        raise SnapshotError(
            f"{path} cannot be loaded on this layout: its sharded tensor {'/'.join(map(str, place))} {reason}. Use "
            f"data_parallel_size={then.data_parallel} and tensor_parallel_size={then.tensor_parallel}, or go on "
            "without the callback that holds it. A tensor that is saved under the name of its weight, and is no sum, "
            "fits any layout."
        )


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
