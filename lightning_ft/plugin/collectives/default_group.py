"""Gives a replica a default process group, and makes every group that the program builds a virtual one."""

import struct
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d

from lightning_ft.codec import Codec
from lightning_ft.errors import FaultToleranceError
from lightning_ft.plugin.patches import Patch
from lightning_ft.transport.operations import Router
from lightning_ft.transport.virtual_group import Dispatcher, Linked, VirtualGroup

_BACKEND = "lightning_ft"
_OBJECT_MARK = b"FTO1"
_OBJECT_HEADER = struct.Struct("<4sQ")


def install_default_group(
    rank: int,
    size: int,
    backend: str,
    codec: Codec,
    route: Router,
    on_rank_read: Callable[[], None],
    linked: Linked | None = None,
) -> None:
    """Talks to nobody, so a replacement does it while the others train.

    Args:
        backend: What `get_backend()` says, by which libraries choose their devices and their collectives.
        route: Is handed each collective of more than one rank, on the thread that calls it.
        on_rank_read: Is called whenever Python code asks a group for this process's rank.
        linked: Without it, every operation is staged on the host.
    """
    dispatcher = Dispatcher(rank, route, lambda: None, linked or Linked())
    _build_only_virtual_groups(dispatcher)
    _send_objects_through(codec)
    excepthook = sys.excepthook
    # The timeout is never used, but torch warns when it looks up the default for a backend that it lacks.
    dist.init_process_group(
        backend, rank=rank, world_size=size, store=dist.HashStore(), timeout=dist.default_pg_timeout
    )
    sys.excepthook = excepthook  # Torch's would put the rank before each line of a replica's own report.
    dispatcher.on_rank_read = on_rank_read  # Only now, since torch has read the rank itself.


def _build_only_virtual_groups(dispatcher: Dispatcher) -> None:
    def create(options: Any, backend_options: object) -> VirtualGroup:
        return VirtualGroup(dispatcher, options.global_ranks_in_group or range(options.group_size))

    dist.Backend.register_backend(_BACKEND, create, extended_api=True, devices=["cpu", "cuda"])
    stock: Any = distributed_c10d._new_process_group_helper

    def new_group(size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any) -> Any:
        if backend == "fake":  # for tracing, and without connections as it is
            return stock(size, rank, ranks, backend, *args, **kwargs)
        configuration = str(distributed_c10d.BackendConfig(dist.Backend(backend)))
        group, store = stock(size, rank, ranks, _BACKEND, *args, **kwargs | {"device_id": None})
        if isinstance(group, VirtualGroup):
            group.backend_name = str(backend)
            distributed_c10d._world.pg_map[group] = (backend, store)
            distributed_c10d._world.pg_backend_config[group] = configuration
        return group, store

    Patch.NEW_GROUP.replace(new_group)
    Patch.STORE_BARRIER.replace(lambda *_, **__: None)


def _send_objects_through(codec: Codec) -> None:
    def to_tensor(value: object, device: Any, group: object = None) -> tuple[Tensor, Tensor]:
        message = codec.dumps(value, name="the object of a collective")
        data = bytearray(_OBJECT_HEADER.pack(_OBJECT_MARK, len(message)) + message)
        # A copy, because torch resizes it.
        tensor = torch.frombuffer(data, dtype=torch.uint8).to(device, copy=True)
        return tensor, torch.tensor([len(data)], device=device)

    def to_object(tensor: Tensor, size: object, group: object = None) -> Any:
        # `size` came in an earlier collective, perhaps from a rank that has been stood in for since.
        data = tensor.cpu().numpy().tobytes()
        if len(data) < _OBJECT_HEADER.size or not data.startswith(_OBJECT_MARK):
            raise FaultToleranceError(
                "An object collective of torch.distributed received no object. Its source was lost, or has called a "
                "collective of tensors instead."
            )
        length = _OBJECT_HEADER.unpack_from(data)[1]
        return codec.loads(data[_OBJECT_HEADER.size : _OBJECT_HEADER.size + length])

    Patch.OBJECTS.replace(to_tensor, name="_object_to_tensor")
    Patch.OBJECTS.replace(to_object, name="_tensor_to_object")
