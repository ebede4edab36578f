"""`trainer.save_checkpoint` between calls: the caller's checkpoint, with the tensors that the workers have left."""

import sys
from pathlib import Path
from typing import Any, NoReturn

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from lightning_ft.codec import shards
from lightning_ft.codec.shards import MARK, is_packed, map_tensors
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.sharding import kept, marks, saving, state
from lightning_ft.snapshots.parts_reader import LAYOUT, PartsReader
from lightning_ft.transport.digests import digest

_CURE = "Save in the workers instead: with ModelCheckpoint, or with trainer.save_checkpoint in on_train_end."
_NEED_NO_VALUES = ("__get__", "__len__", "size", "dim", "numel", "element_size", "is_floating_point")
_CHANGE_NO_VALUES = ("detach", "cpu", "clone", "contiguous", "__deepcopy__")


class _StandIn(Tensor):
    """For a sharded tensor. A hook can look at its shape, move it or leave it out."""

    place: shards.Path
    """In the module's `state_dict`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _CHANGE_NO_VALUES:
            return args[0]
        if name == "__repr__":
            return "<a sharded tensor>"
        if name not in _NEED_NO_VALUES:
            _refuse(f"calls {name} on a sharded weight")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


def state_dict(module: LightningModule) -> dict[str, Any]:
    reader = saving.open_own(kept.existing(_note_of(module)["path"]))

    def stand_in(place: shards.Path, value: Any) -> Any:
        if not is_packed(value):
            return value
        shape = value[MARK]["shape"]
        nothing = reader.read(value["key"], [0] * len(shape), [0] * len(shape)) if "key" in value else value["local"]
        tensor = torch.empty(shape, dtype=nothing.dtype, device="meta").as_subclass(_StandIn)
        tensor.place = place
        return tensor

    return map_tensors(kept.exported_by(reader.checkpoint()), stand_in)


def save(module: LightningModule, checkpoint: Checkpoint, path: Path, as_one_file: saving.SaveFile | None) -> None:
    """It holds one worker's tensors at a time."""
    note = _note_of(module)
    reader = fits_reader = saving.open_own(kept.existing(note["path"]))
    first = reader.checkpoint()
    _check_hooks(module, checkpoint, first)
    if "optimizer_states" in checkpoint and note["fitted"] not in (None, note["path"]):
        earlier = saving.open_own(kept.existing(str(note["fitted"])))
        # Another layout means another trainer, which has no optimizers.
        fits_reader = earlier if earlier.checkpoint()[LAYOUT]["mesh"] == first[LAYOUT]["mesh"] else reader
    weights, firsts = checkpoint.get("state_dict", {}), kept.exported_by(first)
    untouched = {name for name, value in weights.items() if _is_equal(value, firsts.get(name))}
    callbacks = {callback.state_key for callback in callbacks_of(module.trainer)}

    def part_of(index: int) -> Checkpoint:
        dumped = reader.checkpoint(index)
        fits = dumped if fits_reader is reader else fits_reader.checkpoint(index)
        exported = kept.exported_by(dumped)

        def own(place: shards.Path, value: Any) -> Any:
            if isinstance(value, _StandIn):
                found: Any = exported
                for step in value.place:
                    found = found[step]
                return _filled(reader, found) | {"like": value.place[0]}
            # Siblings' plain buffers may differ.
            is_untouched = len(place) == 2 and place[0] == "state_dict" and place[1] in untouched
            return exported.get(place[1], value) if is_untouched else value

        part = map_tensors(checkpoint, own) | {LAYOUT: fits[LAYOUT]}
        part |= {key: _filled(fits_reader, fits[key]) for key in ("optimizer_states", "lr_schedulers") if key in part}
        if "callbacks" in part:
            for source, states in ((fits_reader, fits["callbacks"]), (reader, dumped["callbacks"])):
                part["callbacks"] = part["callbacks"] | _filled(
                    source, {k: states[k] for k in states.keys() & callbacks}
                )
        return part

    saving.save_alone(part_of, reader.workers, path, as_one_file)


def _filled(reader: PartsReader, references: Any) -> Any:
    def fill(_: object, value: Any) -> Any:
        if not is_packed(value) or "key" not in value:
            return value
        local = reader.read(value["key"], value[MARK]["offsets"], value[MARK]["sizes"])
        return {key: item for key, item in value.items() if key != "key"} | {"local": local}

    return map_tensors(references, fill)


def _check_hooks(module: LightningModule, checkpoint: Checkpoint, dumped: Checkpoint) -> None:
    """They have run on the module as it was before `setup`, and may have gone by what they saw of it."""
    present, plain = set(checkpoint.get("state_dict", ())), []

    def look(place: shards.Path, value: Any) -> Any:
        if isinstance(value, _StandIn):
            present.add(value.place[0])
        elif isinstance(value, Tensor) and value.is_meta:
            _refuse(f"puts a tensor without values at {'/'.join(map(str, place))}")
        elif place[0] == "state_dict":
            plain.append(value)
        return value

    map_tensors(checkpoint, look)
    own, trainable = state.weights_by_name(module), set(dumped["trainable"])
    for name, value in kept.exported_by(dumped).items():
        is_weight = name in dumped["state_dict"] or name in dumped["buffers"]
        looks_otherwise = is_weight and (name not in own or (name in trainable and not own[name].requires_grad))
        if looks_otherwise and name not in present and not any(_is_equal(value, each) for each in plain):
            _refuse(f"leaves out {name}, which the workers have made or unfrozen")


def _is_equal(one: object, other: object) -> bool:
    if not (isinstance(one, Tensor) and isinstance(other, Tensor)) or _StandIn in (type(one), type(other)):
        return False
    return (one.shape, one.dtype) == (other.shape, other.dtype) and digest([one]) == digest([other])


def _refuse(what: str) -> NoReturn:
    raise ConfigurationError(
        f"on_save_checkpoint {what}. Between calls it runs in a process that has no shard, on the module as it was "
        f"before setup and configure_model. {_CURE}"
    )


def _note_of(module: LightningModule) -> kept.Note:
    note: kept.Note | None = vars(module).get(kept.NOTE)
    if note is None:
        if isinstance(refusal := sys.exc_info()[1], ConfigurationError):
            raise refusal  # A callback that saves on exceptions would hide why it was refused.
        raise ConfigurationError(
            "There is nothing to save yet: a sharded model exists only in the workers, and no call has trained or "
            "loaded it. Call fit first."
        )
    changes = marks.Changes(module, note["path"])
    if changed := [*kept.edited_in(module), *changes.strays, *filter(changes.is_new, state.weights_by_name(module))]:
        raise ConfigurationError(
            f"{min(changed)} was changed after the last call, and save_checkpoint writes what the workers had. Save "
            "before the change, or use torch.save on the module's state_dict."
        )
    return note
