"""What a replica that has run the script again takes from the caller, as a call opens.

Under ddp the caller is rank 0: its weights go to all, it writes to its own folders whatever their names, and it may
have callbacks and loggers that no other rank has.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from torch import Tensor, nn

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.ipc import parcel
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.launch.handback import Handback, roots
from lightning_ft.plugin.launch.job import Job
from lightning_ft.supervisor.starting.files import paths_being_written

_MOST_BYTES_OF_A_PART = 64 << 20
_CURE = "Make it on every rank, and ask for is_global_zero where it is used"


def pack(job: Job) -> Iterator[bytes]:
    trainer, owners = job.trainer, roots(job.trainer, {})
    names = {id(owner): name for name, owner in owners.items()}
    parts = {name: owner for name, owner in owners.items() if name.startswith(("callback", "logger"))}
    paths = {
        name: {key: value for key, value in vars(part).items() if isinstance(value, str | os.PathLike)}
        for name, part in parts.items()
    }
    packer = parcel.Packer(lambda item: names.get(id(item)))
    places = job.arguments.get("ckpt_path"), trainer.default_root_dir, paths_being_written()
    packer.add("", (_tensors_of(trainer.lightning_module), paths, *places))
    for name, part in parts.items():
        with suppress(Exception):  # As a rule, the replica has made its own.
            state = part.__reduce_ex__(2)[2]
            packer.add(name, (type(part), dict(state or {})), most_bytes=packer.bytes + _MOST_BYTES_OF_A_PART)
    return packer.parts()


def take(job: Job, parts: Iterator[bytes]) -> Callable[[], None]:
    """Returns what is left to do in slot 0, since a warm process does not know its slot yet."""
    trainer, owners = job.trainer, roots(job.trainer, {})
    sections = dict(parcel.unpack(parts, owners.__getitem__))
    tensors, paths, job.arguments["ckpt_path"], root, files = sections[""]
    vars(trainer).update(_default_root_dir=root)
    _take_weights(trainer.lightning_module, tensors)
    own_paths = []
    for name in paths:
        kind, state = section if type(section := sections.get(name)) is tuple else (None, None)
        if is_lacking := name not in owners:
            if kind is None:
                raise ConfigurationError(
                    f"A replica runs the program again, and there the trainer has no {name}, which cannot be sent "
                    f"either. {_CURE}."
                )
            owners[name] = object.__new__(kind)
        if is_lacking or isinstance(owners[name], Checkpoint | Snapshot | Logger):
            vars(owners[name]).update(state or paths[name])
        else:
            own_paths.append(name)  # Another rank's may be its own.
    callbacks_of(trainer)[:] = [owners[name] for name in paths if name.startswith("callback")]
    trainer.loggers = [owners[name] for name in paths if name.startswith("logger")]
    job.handback = Handback(trainer, job.arguments)

    def as_rank_zero() -> None:
        if closed := sorted(files - paths_being_written()):
            say(f"only the caller has {', '.join(closed)} open, so hooks write nothing there. {_CURE}")
        for name in own_paths:
            for key, path in paths[name].items():
                if type(own := vars(owners[name]).get(key)) is not type(path) or own != path:
                    vars(owners[name])[key], job.handback = path, None  # It would take this for the call's work.

    return as_rank_zero


def _take_weights(module: nn.Module, tensors: dict[str, Any]) -> None:
    own = _tensors_of(module)
    for name in own.keys() | tensors.keys():
        shapes = [tuple(each[name].shape) if name in each else "absent" for each in (own, tensors)]
        if shapes[0] != shapes[1]:
            raise ConfigurationError(
                f"A replica runs the program again, and has built another model: {name!r} is {shapes[0]} there, and "
                f"{shapes[1]} in the caller. Let it depend on neither the rank nor chance."
            )
        own[name].copy_(tensors[name])


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.data for name, tensor in named if not (nn.parameter.is_lazy(tensor) or tensor.is_meta)}
