"""Tensors and numpy arrays as their bare bytes, and back."""

import ctypes
import math
import re
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from lightning_ft.codec.readback import Readback, upload

SetAside = Callable[[Tensor], int]

DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
ON_GPU = " on cuda"
_QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}
# Numbers, text and times: no objects, whose bytes are pointers, and no records, which may hold objects.
_NUMPY_DTYPE = re.compile(r"[<>|][biufcSUmM]\d{1,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?")


def is_plain_tensor(value: object) -> bool:
    """Whether the value is a tensor that its dtype, shape and bytes describe fully."""
    return (
        isinstance(value, Tensor)
        and type(value) in (Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not (value.is_quantized or value.is_meta or value.is_nested)
    )


def is_plain_numpy_dtype(dtype: np.dtype) -> bool:
    return _NUMPY_DTYPE.fullmatch(dtype.str) is not None


def bytes_of(tensor: Tensor) -> Tensor:
    """The tensor's values in row-major order as a flat uint8 tensor; a view where it is contiguous."""
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
    # as_strided, because view() rejects a one-element tensor whose stride is not 1.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)


def tensor_data(tensor: Tensor, readback: Readback) -> memoryview:
    return readback.start(bytes_of(tensor)).numpy().data


def array_data(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def tensor_type(tensor: Tensor) -> str:
    return f"{tensor.dtype}{ON_GPU if tensor.is_cuda else ''}"


def tensor_from(data: memoryview, type_name: str, *shape: int) -> Tensor:
    dtype = DTYPES[type_name.removesuffix(ON_GPU)]
    if dtype in _QUANTIZED:
        raise ValueError(f"{dtype} is not a plain dtype")
    if len(shape) > 64 or not all(type(size) is int and 0 <= size < 2**63 for size in shape):
        raise ValueError("a tensor's shape is not valid")
    if math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes do not fill the shape {shape}")
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if data:
        # Not through numpy(), which would leave the tensor unable to resize.
        ctypes.memmove(tensor.data_ptr(), np.frombuffer(data, np.uint8).ctypes.data, len(data))
    # A supervisor, which has no GPU of its own, must not take memory on one.
    return upload(tensor, "cuda") if type_name.endswith(ON_GPU) and torch.cuda.is_initialized() else tensor


def numpy_dtype_from(name: str) -> np.dtype:
    if not _NUMPY_DTYPE.fullmatch(name):
        raise ValueError(f"{name[:40]!r} is not a plain numpy dtype")
    return np.dtype(name)


def array_from(data: memoryview, dtype_name: str, *shape: int) -> np.ndarray:
    return np.frombuffer(data, numpy_dtype_from(dtype_name)).reshape(shape).copy()
