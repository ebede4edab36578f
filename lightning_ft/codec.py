"""Turns objects into bytes for other replicas, and back.

Gloo trusts whoever reaches its ports, so every pickle is signed with a key that only the run's own processes hold.
"""

import hmac
import io
import pickle
from typing import Any

import cloudpickle
import torch
from torch import Tensor

from lightning_ft.errors import FaultToleranceError

_SIGNATURE_BYTES = 32


def is_plain_tensor(value: object) -> bool:
    """Whether the value is a tensor that its dtype, shape and bytes describe fully."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's values in row-major order as a flat uint8 tensor; a view where it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # as_strided, because view() rejects a one-element tensor whose stride is not 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def _tensor_from(dtype: torch.dtype, shape: tuple[int, ...], data: bytes) -> Tensor:
    if not data:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(bytearray(data), dtype=dtype).reshape(shape).clone()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        # Ten times faster than torch's own reducer, which also ships the whole storage behind a view.
        if type(obj) is Tensor and is_plain_tensor(obj):
            return _tensor_from, (obj.dtype, tuple(obj.shape), bytes_of(obj).numpy().tobytes())
        return super().reducer_override(obj)


class Codec:
    def __init__(self, key: bytes) -> None:
        self._key = key

    def dumps(self, value: object) -> bytes:
        buffer = io.BytesIO()
        _Pickler(buffer).dump(value)
        return self._signature(buffer.getbuffer()) + buffer.getbuffer()

    def loads(self, message: bytes) -> Any:
        body = memoryview(message)[_SIGNATURE_BYTES:]
        if not hmac.compare_digest(message[:_SIGNATURE_BYTES], self._signature(body)):
            raise FaultToleranceError(
                "A message between replicas was not signed by this run, and was not opened. Something else is "
                "writing to the run's ports, or the transport corrupts data."
            )
        return pickle.loads(body)

    def _signature(self, body: memoryview) -> bytes:
        return hmac.digest(self._key, body, "sha256")
