"""Messages as pickles, opened only if they bear the run's signature.

    mark | HMAC-SHA256 of the next three | the pickle's size | checksum of the bulk | pickle | bulk

The bulk is the values of tensors and arrays. They can run no code, and gradients cross the same sockets unsigned, so
they get a checksum against accidents, which is several times faster than the signature.
"""

import hmac
import io
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import cloudpickle
import numpy as np
import xxhash
from torch import Tensor

from lightning_ft.codec import raw
from lightning_ft.codec.readback import Readback
from lightning_ft.errors import FaultToleranceError

MARK = b"FTS1"
_SIGNED_FROM = len(MARK) + 32
_HEADER = struct.Struct("<QQ")
_PICKLE_FROM = _SIGNED_FROM + _HEADER.size


def dumps(value: object, set_aside: raw.SetAside | None, key: bytes) -> bytes:
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, set_aside)
    pickler.dump(value)
    pickler.readback.wait()
    checksum = xxhash.xxh3_64()
    for data in pickler.bulk:
        checksum.update(data)
    pickled = buffer.getbuffer()
    header = _HEADER.pack(len(pickled), checksum.intdigest())
    signature = hmac.new(key, header, "sha256")
    signature.update(pickled)
    return b"".join((MARK, signature.digest(), header, pickled, *pickler.bulk))


def loads(message: bytes, tensors: Sequence[Tensor], key: bytes) -> Any:
    if len(message) < _PICKLE_FROM or not message.startswith(MARK):
        _refuse()
    view = memoryview(message)
    size, checksum = _HEADER.unpack_from(view, _SIGNED_FROM)
    end = _PICKLE_FROM + size
    if not hmac.compare_digest(view[len(MARK) : _SIGNED_FROM], hmac.digest(key, view[_SIGNED_FROM:end], "sha256")):
        _refuse()
    if xxhash.xxh3_64_intdigest(view[end:]) != checksum:
        raise FaultToleranceError("The tensors in a message between replicas were damaged on their way.")
    return _Unpickler(view[_PICKLE_FROM:end], view[end:], tensors).load()


def _refuse() -> NoReturn:
    raise FaultToleranceError(
        "A message between replicas was not signed by this run, and was not opened. LIGHTNING_FT_TOKEN differs "
        "between the machines, something else is writing to the run's ports, or the transport corrupts data."
    )


def _outside(*where: object) -> NoReturn:
    """In a pickle, stands for `_Unpickler.fetch`."""
    raise pickle.UnpicklingError("This pickle is part of a message, and only its codec can open it.")


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO, set_aside: raw.SetAside | None) -> None:
        super().__init__(file)
        self.bulk: list[memoryview] = []
        self.readback = Readback()
        self._bulk_size = 0
        self._set_aside = set_aside

    def reducer_override(self, obj: Any) -> Any:
        # Ten times faster than torch's own reducer, which also ships the whole storage behind a view.
        if type(obj) is Tensor and raw.is_plain_tensor(obj):
            if self._set_aside is not None:
                return _outside, ("aside", self._set_aside(obj))
            return self._in_bulk("tensor", raw.tensor_type(obj), raw.tensor_data(obj, self.readback), obj.shape)
        if type(obj) is np.ndarray and raw.is_plain_numpy_dtype(obj.dtype):
            return self._in_bulk("array", obj.dtype.str, raw.array_data(obj), obj.shape)
        return NotImplemented if obj is _outside else super().reducer_override(obj)

    def _in_bulk(self, kind: str, dtype: str, data: memoryview, shape: Sequence[int]) -> tuple[Callable, tuple]:
        start = self._bulk_size
        self.bulk.append(data)
        self._bulk_size += len(data)
        return _outside, (kind, start, self._bulk_size, dtype, *shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, pickled: memoryview, bulk: memoryview, tensors: Sequence[Tensor]) -> None:
        super().__init__(io.BytesIO(pickled))

        # Not a method: the memo would hold the unpickler, and with it the message, until the next garbage collection.
        def fetch(kind: str, start: int, end: int = 0, dtype: str = "", *shape: int) -> object:
            if kind == "aside":
                return tensors[start]
            return (raw.tensor_from if kind == "tensor" else raw.array_from)(bulk[start:end], dtype, *shape)

        self.fetch = fetch

    def find_class(self, module: str, name: str) -> Any:
        return self.fetch if module == __name__ and name == _outside.__name__ else super().find_class(module, name)
