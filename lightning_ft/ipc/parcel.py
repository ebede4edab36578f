"""Objects on their way between a replica and its supervisor, without a second copy of their tensors and arrays.

A parcel has named sections, each a pickle that may fail alone. Objects that several sections share stay shared. It
travels only between one program's own processes, which is why pickle is safe here.
"""

import copyreg
import ctypes
import io
import os
import pickle
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized
from torch.storage import TypedStorage

from lightning_ft.attributes.walk import SCALARS

_PART_BYTES = 1 << 20
_MOST_PICKLED_BYTES = 128 << 20
"""Python's own objects take many times that in memory, and seconds."""
_WITHOUT_IDENTITY = (str, bytes, tuple, frozenset, type, FunctionType, ModuleType, np.dtype, torch.dtype)


class TooLarge(Exception):
    """A section is over a limit."""


class Unreadable(NamedTuple):
    """Stands for a section that could not be opened."""

    error: Exception


class Packer:
    """Holds on to the sections' memory, which is read only by `parts`."""

    def __init__(
        self,
        reference: Callable[[Any], object],
        reduce: Callable[[Any], Any] | None = None,
        on_progress: Callable[[], None] = lambda: None,
    ) -> None:
        """`reference` names an object that the receiver has too, or gives None. `reduce` is as pickle's override."""
        self._reference = reference
        self._reduce = reduce
        self._on_progress = on_progress
        self._sections: list[tuple[str, list[Any], int]] = []
        self._storages: dict[int, tuple[int, int]] = {}
        self._packed: dict[int, tuple[tuple[int, int], object]] = {}
        self.bytes = 0

    def add(self, name: str, value: object, *, most_bytes: float | None = None) -> None:
        """`most_bytes` is for the whole parcel, and None lifts all limits. If it raises, the parcel is as before."""
        number, body = len(self._sections), _Body(self._on_progress, is_limited=most_bytes is not None)
        blobs: list[Tensor] = []
        storages: dict[int, tuple[int, int]] = {}
        arrays: list[pickle.PickleBuffer] = []

        def persistent_id(item: Any) -> object:
            if type(item) in SCALARS:
                return None
            if type(item) in (TypedStorage, torch.UntypedStorage):
                storage = item._untyped_storage if type(item) is TypedStorage else item
                if not (place := self._storages.get(storage._cdata) or storages.get(storage._cdata)):
                    place = storages[storage._cdata] = number, len(blobs)
                    blobs.append(torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage))
                return "storage", place, getattr(item, "dtype", None)
            if (known := self._reference(item)) is not None:
                return "known", pickle.dumps(known)
            if id(item) in self._packed:
                return "packed", self._packed[id(item)][0]
            return ("script's", item.__qualname__) if is_the_scripts(item) else None

        pickler = _Pickler(body, persistent_id, self._reduce, arrays.append)
        pickler.dump(value)
        pieces: list[Any] = [*blobs, *(np.frombuffer(array.raw(), np.uint8) for array in arrays), body.getbuffer()]
        size = sum(map(len, pieces))
        if most_bytes is not None and self.bytes + size > most_bytes:
            raise TooLarge(f"it has {size / 1e9:.1f} GB, which is more than memory has room for")
        self.bytes += size
        self._sections.append((name, pieces, len(blobs)))
        self._storages |= storages
        memo = pickler.memo.copy().items()
        self._packed |= {key: ((number, at), item) for key, (at, item) in memo if not _lacks_identity(item)}

    def parts(self) -> Iterator[bytes]:
        for name, pieces, storages in self._sections:
            yield pickle.dumps((name, list(map(len, pieces)), storages))
            for piece in pieces:
                for start in range(0, len(piece), _PART_BYTES):
                    part = piece[start : start + _PART_BYTES]
                    yield (part.cpu().numpy() if isinstance(part, Tensor) else part).tobytes()


def unpack(parts: Iterator[bytes], resolve: Callable[[Any], object]) -> Iterator[tuple[str, Any]]:
    """Each section's name and value, with tensors on the CPU. `resolve` is the inverse of the packer's `reference`."""
    blobs: list[list[Tensor]] = []
    memos: list[dict[int, Any]] = []

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, reference: Any) -> Any:
            kind, place, *dtype = reference
            if kind == "storage":
                storage = blobs[place[0]][place[1]].untyped_storage()
                return TypedStorage(wrap_storage=storage, dtype=dtype[0], _internal=True) if dtype[0] else storage
            if kind == "packed":
                return memos[place[0]][place[1]]
            return resolve(pickle.loads(place)) if kind == "known" else getattr(sys.modules["__main__"], place)

    for header in parts:
        name, sizes, storages = pickle.loads(header)
        blobs.append([torch.empty(size, dtype=torch.uint8, device="cpu") for size in sizes[:storages]])
        buffers: list[Any] = [np.empty(size, np.uint8) for size in sizes[storages:]]
        for piece in blobs[-1] + buffers:
            for start in range(0, len(piece), _PART_BYTES):
                part = np.frombuffer(next(parts), np.uint8)
                # Not through numpy(), which would leave a tensor unable to resize.
                address = piece.data_ptr() if isinstance(piece, Tensor) else piece.ctypes.data
                ctypes.memmove(address + start, part.ctypes.data, min(len(part), len(piece) - start))
        unpickler = Unpickler(io.BytesIO(buffers[-1]), buffers=buffers[:-1])
        try:
            value, memo = unpickler.load(), unpickler.memo.copy()
        except Exception as error:
            value, memo = Unreadable(error), {}
        memos.append(memo)
        yield name, value
    del blobs[:], memos[:]  # The class above lives until a garbage collection.


def is_the_scripts(item: Any) -> bool:
    """Whether it is a class or a function that the script has under its own name. Cloudpickle would send a copy."""
    if not issubclass(type(item), type | FunctionType) or item.__module__ != "__main__":
        return False
    return vars(sys.modules["__main__"]).get(item.__qualname__) is item


def _lacks_identity(item: object) -> bool:
    return issubclass(type(item), _WITHOUT_IDENTITY)


class _Body(io.BytesIO):
    def __init__(self, on_progress: Callable[[], None], *, is_limited: bool) -> None:
        super().__init__()
        self._on_progress, self._is_limited = on_progress, is_limited

    def write(self, data: Any, /) -> int:
        self._on_progress()
        if self._is_limited and self.tell() + len(data) > _MOST_PICKLED_BYTES:
            raise TooLarge(f"it has over {_MOST_PICKLED_BYTES >> 20} MB besides tensors and arrays")
        return super().write(data)


class _Pickler(cloudpickle.Pickler):
    persistent_id: Any = None  # Hides the base's descriptor.

    def __init__(self, file: Any, persistent_id: Any, reduce: Callable[[Any], Any] | None, on_array: Any) -> None:
        self.persistent_id = persistent_id  # No method in between: it is called for each number.
        self._reduce = reduce
        super().__init__(file, protocol=5, buffer_callback=on_array)

    def reducer_override(self, item: Any) -> Any:
        if self._reduce is not None and (reduced := self._reduce(item)) is not NotImplemented:
            return reduced
        if type(item) is Tensor and not item.is_leaf:
            return item.detach().__reduce_ex__(5)
        if isinstance(item, np.ndarray) and (mapped := _as_mapped(item)):
            return _map_again, mapped
        if isinstance(item, io.TextIOWrapper) and item not in (sys.stdout, sys.stderr):
            raise pickle.PicklingError("it holds a file")  # Cloudpickle would put its text in its place.
        if isinstance(item, torch.nn.Module) and is_parametrized(item):
            return copyreg.__newobj__, (type(item),), vars(item)  # type: ignore[attr-defined]
        reduced = super().reducer_override(item)
        if isinstance(item, FunctionType) and reduced is not NotImplemented and _has_a_modules_globals(item):
            # Cloudpickle would give it a copy of them.
            make, (code, _, *arguments), (attributes, slots), *rest = reduced
            return make, (code, _Globals(item.__module__), *arguments), (attributes, slots | {"__globals__": {}}), *rest
        return reduced


class _Globals:
    """Arrives as a module's own."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __reduce__(self) -> tuple[Any, ...]:
        return _globals_of, (self._module,)


def _globals_of(module: str) -> dict[str, Any]:
    return vars(import_module(module))


def _has_a_modules_globals(function: FunctionType) -> bool:
    return getattr(sys.modules.get(function.__module__), "__dict__", None) is function.__globals__


def _as_mapped(array: np.ndarray) -> tuple[Any, ...] | None:
    """Where it lies in a file, if it is a view of a memory map."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    if not (isinstance(root, np.memmap) and root.mode != "c" and root.filename and os.path.exists(root.filename)):
        return None
    offset, mode = root.offset + array.ctypes.data - root.ctypes.data, "r" if root.mode == "r" else "r+"
    return root.filename, mode, isinstance(array, np.memmap), array.shape, array.dtype, offset, array.strides


def _map_again(file: str, mode: Any, is_memmap: bool, shape: Any, dtype: Any, offset: int, strides: Any) -> np.ndarray:
    whole = np.memmap(file, mode=mode)
    array = np.ndarray.__new__(np.memmap if is_memmap else np.ndarray, shape, dtype, whole, offset, strides)
    if is_memmap:
        vars(array).update(vars(whole))
    return array
