"""An attribute's value as bytes, which can be compared and sent. Snapshots store records, so they are a format."""

import functools
import random
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_hexdigest

from lightning_ft.codec import Codec
from lightning_ft.codec.plain import begin_dumps
from lightning_ft.codec.readback import Readback
from lightning_ft.codec.shards import is_sharded
from lightning_ft.errors import ConfigurationError

Record = tuple[bytes, ...]
"""A kind, and then the pieces. A list has one for each item, so that one which grows is sent item by item."""
Reading = Record | Callable[[], Record]
"""A record, or for a value with tensors on a GPU, a function that waits for them and gives it."""

MOST_BYTES = 8 << 20
"""In a record. Every member keeps every slot's."""
GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
CONTAINERS = (list, dict, set, deque)
ABSENT: Record = (b"absent",)

_OWN_GPU: Record = (b"own GPU",)
"""The `torch.device`, whose index is another on each replica, and may be on its replacement."""
_MOST_ITEMS = 200_000
_DATA, _BLANK, _LIST, _GENERATOR, _OBJECT = b"data", b"blank", b"list", b"generator", b"object"
_PLAIN = Codec(None)


class Records(Mapping[str, Record]):
    """By name. Nothing waits for a GPU until one is read."""

    def __init__(self, readings: dict[str, Reading]) -> None:
        self.readings = readings

    def __getitem__(self, name: str) -> Record:
        return finish(self.readings[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self.readings)

    def __len__(self) -> int:
        return len(self.readings)


def finish(reading: Reading) -> Record:
    return reading() if callable(reading) else reading


def record_of(value: Any) -> Record:
    return finish(begin_record(value))


def begin_record(value: Any, earlier: Record = (), kept: int = 0) -> Reading:
    """`kept`: how many of a list's first items are as they were when `earlier` was made."""
    readback, pieces = Readback(), tuple[Any, ...]()
    with suppress(ConfigurationError, NotImplementedError):  # It is not plain data, or is the system's generator.
        if isinstance(value, GENERATORS):
            return _GENERATOR, _PLAIN.dumps(generator_state(value))
        if type(value) is torch.device and value == _own_gpu():
            return _OWN_GPU
        if isinstance(value, (*CONTAINERS, tuple)) and len(value) > _MOST_ITEMS:
            return stand_in_for(value)
        if type(value) is list and value:
            start = earlier[: kept + 1] if kept and earlier[0] == _LIST else (_LIST,)
            pieces = start + tuple([begin_dumps(item, readback) for item in value[len(start) - 1 :]])
        elif is_large(value):
            return stand_in_for(value)
        else:
            pieces = _begin_kind(value, readback), begin_dumps(value, readback)
        if readback.count:
            return functools.cache(functools.partial(_complete, pieces, readback, stand_in_for(value)))
        if sum(map(len, pieces)) <= MOST_BYTES:
            return pieces
    return stand_in_for(value)


def _own_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_initialized() else None


def _begin_kind(value: Any, readback: Readback) -> bytes | Callable[[], bytes]:
    if isinstance(value, Tensor) and value.is_cuda and value.layout == torch.strided:
        is_filled = readback.start(value.any())
        return lambda: _DATA if is_filled else _BLANK
    return _BLANK if _is_blank(value) else _DATA


def _complete(pieces: tuple[Any, ...], readback: Readback, stand_in: Record) -> Record:
    readback.wait()
    record = tuple(piece() if callable(piece) else piece for piece in pieces)
    return record if sum(map(len, record)) <= MOST_BYTES else stand_in


def stand_in_for(value: Any) -> Record:
    """For a value that cannot be sent: it only tells whether another process has one of the kind."""
    return _OBJECT, f"{type(value).__qualname__}{_detail_of(value)}".encode()


def _detail_of(value: Any) -> object:
    if isinstance(value, (*CONTAINERS, tuple)):
        return len(value)
    if isinstance(value, functools.partial):
        return f"{_detail_of(value.func)}{xxh3_64_hexdigest(b''.join(record_of((value.args, value.keywords))))}"
    if isinstance(value, FunctionType | MethodType) and getattr(value, "__name__", "") == "<lambda>":
        code = value.__code__
        return code.co_code.hex(), code.co_names, [each for each in code.co_consts if isinstance(each, int | float)]
    if isinstance(value, FunctionType | MethodType | BuiltinFunctionType | type):
        return getattr(value, "__qualname__", "")
    return tuple(value.shape) if is_large(value) else ""


def is_large(value: object) -> bool:
    """A sharded tensor counts as that, since only a twin could use its record."""
    return isinstance(value, Tensor | np.ndarray) and getattr(value, "layout", torch.strided) == torch.strided and (
        value.nbytes > MOST_BYTES or is_sharded(value)
    )  # fmt: skip


def is_stand_in(record: Record) -> bool:
    return record[0] == _OBJECT


def is_blank(record: Record) -> bool:
    """Whether it is what a reset leaves on every replica: gone, empty, or zero."""
    return record[0] == _BLANK or record == ABSENT


def rebuild(record: Record, current: Any = None) -> Any:
    """The value. If `current` can take it, it is changed in place and returned, since others may refer to it."""
    if record == _OWN_GPU:
        return _own_gpu() or torch.device("cpu")
    if record[0] == _GENERATOR:
        return with_state(current, *_PLAIN.loads(record[1]))
    value: Any = list(map(_PLAIN.loads, record[1:])) if record[0] == _LIST else _PLAIN.loads(record[1])
    if value.__class__ is not current.__class__:
        return value
    if isinstance(value, CONTAINERS):
        current.clear()
        (current.update if isinstance(value, dict | set) else current.extend)(value)
        return current
    if isinstance(value, Tensor | np.ndarray) and (value.shape, value.dtype) == (current.shape, current.dtype):
        if isinstance(value, np.ndarray) and current.flags.writeable:
            current[...] = value
            return current
        fits = isinstance(value, Tensor) and not value.is_sparse and value.is_cuda == current.is_cuda
        if fits and current.is_leaf and current.is_contiguous():
            with torch.inference_mode(current.is_inference()), torch.no_grad():
                return current.copy_(value)
    return value


def _is_blank(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_meta and not value.any()
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "iuf" and not value.any()
    return (isinstance(value, CONTAINERS) or type(value) in (int, float)) and not value


def generator_state(generator: Any) -> tuple[str, Any]:
    if isinstance(generator, torch.Generator):
        return f"torch {generator.device.type}", generator.get_state()
    if isinstance(generator, np.random.Generator):
        return "numpy", generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return "RandomState", generator.get_state(legacy=False)
    return "random", generator.getstate()


def with_state(current: Any, kind: str, state: Any) -> Any:
    """Takes what `generator_state` gave. Returns `current`, or a new generator if that is none of the kind."""
    if kind == "random":
        generator: Any = current if isinstance(current, random.Random) else random.Random()
        generator.setstate(state)
    elif kind.startswith("torch "):
        generator = current if isinstance(current, torch.Generator) else torch.Generator(kind.removeprefix("torch "))
        generator.set_state(state)
    else:
        bits = {each.__name__: each for each in np.random.BitGenerator.__subclasses__()}[state["bit_generator"]]
        if kind == "numpy":
            generator = current if isinstance(current, np.random.Generator) else np.random.Generator(bits())
            generator.bit_generator.state = state
        else:
            generator = current if isinstance(current, np.random.RandomState) else np.random.RandomState(bits())
            generator.set_state(state)
    return generator
