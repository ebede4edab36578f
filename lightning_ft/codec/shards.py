"""A `DTensor` as plain data: this worker's part of it, and a description. Nothing here talks to another process.

Snapshots store descriptions, so they are a format.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor

from lightning_ft.codec.containers import with_items

T = TypeVar("T")
Path = tuple[Any, ...]

MARK = "lightning_ft.shard"
"""The key of the `Description` in a *packed* tensor. That is a dict, which has the part itself under "local"."""

OWN = "own"
"""In a packed tensor: the part once more, where a checkpoint would otherwise keep only an earlier sibling's copy."""

_DEEPEST_NESTING = 12


class Description(TypedDict):
    shape: list[int]
    stride: list[int]
    mesh: list[str]
    """The names of its dimensions."""
    mesh_shape: list[int]
    placements: list[tuple[str, dict[str, Any]]]
    offsets: list[int] | None
    """Of the part within the whole. None where the whole is a sum of the parts."""
    sizes: list[int]
    is_first: bool
    """Whether no earlier worker of the replica has the same part."""


def is_sharded(value: object) -> bool:
    """Without importing `DTensor`, which takes a while."""
    return isinstance(value, Tensor) and hasattr(type(value), "to_local")


def is_packed(value: object) -> bool:
    return type(value) is dict and MARK in value


def local_of(tensor: T) -> T:
    """The very memory that this process has of it. Anything else is returned as it is."""
    if not is_sharded(tensor):
        return tensor
    local: Any = tensor._local_tensor  # type: ignore[attr-defined]
    return (local.wait() if hasattr(local, "wait") else local).detach()


def layout_of(tensor: Any) -> object:
    """Equal for tensors that are sharded alike."""
    return (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None


def with_local(like: Any, local: Tensor) -> Tensor:
    """A tensor that is sharded as `like` is."""
    return _distributed().DTensor(local, like._spec, requires_grad=False)


def map_tensors(value: Any, change: Callable[[Path, Any], Any], path: Path = ()) -> Any:
    """Changes the tensors in containers, and the packed ones. It copies only the containers in which one changes."""
    if isinstance(value, Tensor) or is_packed(value):
        return change(path, value)
    if not isinstance(value, dict | list | tuple) or len(path) > _DEEPEST_NESTING:
        return value
    items = value.items() if isinstance(value, dict) else enumerate(value)
    changes = {key: new for key, item in items if (new := map_tensors(item, change, (*path, key))) is not item}
    return with_items(value, changes)


def describe(tensor: Any, first_rank: int) -> Description:
    """`first_rank`: of this worker's replica."""
    mesh, placements = tensor.device_mesh, tensor.placements
    is_sum = any(placement.is_partial() for placement in placements)
    copies = [at for at, placement in zip(mesh.get_coordinate(), placements, strict=True) if placement.is_replicate()]
    return Description(
        shape=list(tensor.shape),
        stride=list(tensor.stride()),
        mesh=list(mesh.mesh_dim_names or ()),
        mesh_shape=list(mesh.shape),
        placements=list(map(_describe_placement, placements)),
        offsets=None if is_sum else list(_region(tensor.shape, mesh, placements)[0]),
        sizes=list(local_of(tensor).shape),
        is_first=not any(copies) and _lowest_rank(mesh) == first_rank,
    )


class Meshes:
    """Those that this worker has, to make sharded tensors on. A description from another layout finds one by name."""

    def __init__(self, meshes: Iterable[Any]) -> None:
        self._meshes: dict[object, Any] = {}
        for mesh in {id(mesh): mesh for mesh in meshes}.values():
            names = tuple(mesh.mesh_dim_names or ())
            self._meshes.setdefault((names, tuple(mesh.shape)), mesh)
            self._meshes.setdefault(names, mesh)

    def unpack(self, packed: dict[str, Any]) -> Tensor:
        """A twin's."""
        found: Description = packed[MARK]
        mesh = self._meshes.get((tuple(found["mesh"]), tuple(found["mesh_shape"])))
        if mesh is None:
            return packed["local"]
        placements = [_placement(*each) for each in found["placements"]]
        return _wrap(packed["local"], mesh, placements, found["shape"], found["stride"])

    def read(self, found: Description, read: Callable[[Iterable[int], Iterable[int]], Tensor]) -> Tensor:
        """See `read_like`. It is whole if there is no such mesh."""
        mesh = self._meshes.get(tuple(found["mesh"])) if found["mesh"] else None
        mesh = self._meshes.get((tuple(found["mesh"]), tuple(found["mesh_shape"])), mesh)
        if mesh is None:
            return read([0] * len(found["shape"]), found["shape"])
        placements = tuple(_placement(*each) for each in found["placements"])
        local = read(*_region(torch.Size(found["shape"]), mesh, placements))
        return _wrap(local, mesh, placements, found["shape"], found["stride"])


def read_like(like: Any, read: Callable[[Iterable[int], Iterable[int]], Tensor]) -> Tensor:
    """A tensor that is sharded as `like` is, if that is. `read` gives a region of the whole, by offsets and sizes."""
    if not is_sharded(like):
        return read([0] * like.dim(), like.shape)
    local = read(*_region(like.shape, like.device_mesh, like.placements))
    return _wrap(local, like.device_mesh, like.placements, like.shape, like.stride())


def shard_like(like: Any, value: Any) -> Any:
    """This worker's part of `value`, if that is whole and `like` is a sharded tensor of its shape."""
    if not (is_sharded(like) and isinstance(value, Tensor)) or is_sharded(value) or value.shape != like.shape:
        return value
    return read_like(like, lambda offsets, sizes: value[slices_of(offsets, sizes)].clone())


def slices_of(offsets: Iterable[int], sizes: Iterable[int]) -> tuple[slice, ...]:
    return tuple(slice(offset, offset + size) for offset, size in zip(offsets, sizes, strict=True))


def _distributed() -> Any:
    import torch.distributed.tensor

    return torch.distributed.tensor


def _wrap(local: Tensor, mesh: Any, placements: Any, shape: Iterable[int], stride: Iterable[int]) -> Tensor:
    from_local = _distributed().DTensor.from_local
    return from_local(local, mesh, placements, run_check=False, shape=torch.Size(shape), stride=tuple(stride))


@functools.cache
def _region(shape: torch.Size, mesh: Any, placements: tuple[Any, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Offsets and sizes, by the rule of `torch.distributed.checkpoint`."""
    sizes, offsets = _distributed()._utils.compute_local_shape_and_global_offset(shape, mesh, placements)
    return tuple(offsets), tuple(sizes)


@functools.cache
def _lowest_rank(mesh: Any) -> int:
    return int(mesh.mesh.min())


def _describe_placement(placement: Any) -> tuple[str, dict[str, Any]]:
    fields = ["norm_type"] if hasattr(placement, "norm_type") else ["dim", "split_factor", "reduce_op"]
    return type(placement).__name__, {name: getattr(placement, name) for name in fields if hasattr(placement, name)}


def _placement(kind: str, fields: dict[str, Any]) -> Any:
    types = _distributed().placement_types
    known = {name: getattr(types, name) for name in ("Shard", "_StridedShard", "Replicate", "Partial")}
    return (known.get(kind) or _distributed()._ops._math_ops._NormPartial)(**fields)
