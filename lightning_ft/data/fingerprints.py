"""Tells whether two replicas hold the same batch, without sending it."""

import io
import pickle
from types import FunctionType
from typing import Any

import xxhash
from torch import Tensor

from lightning_ft.transport.digests import digest


class _ByValue(pickle.Pickler):
    def persistent_id(self, item: Any) -> str | None:
        if isinstance(item, Tensor):
            return digest([item])
        return item.__qualname__ if isinstance(item, type | FunctionType) else None


def fingerprint(batch: Any) -> str | None:
    """Equal for equal batches. None if the batch holds something that cannot be compared."""
    buffer = io.BytesIO()
    pickler = _ByValue(buffer, protocol=4)
    pickler.fast = True  # Or else the bytes would depend on which equal objects are the same object.
    try:
        pickler.dump(batch)
    except Exception:
        return None
    return xxhash.xxh3_128_hexdigest(buffer.getbuffer())
