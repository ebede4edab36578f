"""Supplies what a CUDA build has in `torch._C`, so that `torch.cuda` runs its own code, lazy start and all."""

import ctypes
import os
from types import SimpleNamespace

import torch

from tests.gpu.simulated.library import MEMORY_BYTES, gpu, native, variable

COUNT = variable("gpu_count").value
_PROPERTIES = SimpleNamespace(
    name="Simulated GPU", major=8, minor=0, total_memory=MEMORY_BYTES, multi_processor_count=1
)
_CUDA = 1  # c10::DeviceType


class Stream(torch.Stream):
    cuda_stream = 0

    def __new__(cls, device=None, priority=0, **identity):
        return super().__new__(cls, **identity) if identity else super().__new__(cls, _device(device))


class Event(torch.Event):
    def __new__(cls, enable_timing=False, **_):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)


def _device(device):
    return torch.device("cuda", torch.cuda._get_device_index(device, optional=True))


def _start_driver():
    owner = variable("driver_owner")
    owner.value = owner.value or os.getpid()
    return COUNT


def _is_in_bad_fork():
    return variable("driver_owner").value not in (0, os.getpid())


def _exchange_device(index):
    if index < 0:
        return -1
    torch.cuda._lazy_init()
    if index >= COUNT:
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    before = native.current_device()
    native.set_current_device(index)
    return before


def _memory_stats(index):
    figures = {"all": {"current": gpu(index).live_bytes, "peak": gpu(index).peak_bytes}}
    return {"allocated_bytes": figures, "reserved_bytes": figures}


def _reset_peak(index):
    gpu(index).peak_bytes = gpu(index).live_bytes


def _through_a_tensor(stock, change):
    """A CPU build cannot construct a storage on a GPU, but it can take a tensor's."""

    def method(storage, *arguments):
        if "cuda" not in (storage.device.type, *(getattr(each, "type", None) for each in arguments)):
            return stock(storage, *arguments)
        tensor = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        return change(tensor, *arguments).untyped_storage()

    return method


def _resize(storage, size, stock=torch.UntypedStorage.resize_):
    """FSDP2 frees and refills the memory of its gathered weights so."""
    if storage.device.type != "cuda":
        return stock(storage, size)
    if size != storage.nbytes():
        other = torch.empty(size, dtype=torch.uint8, device=storage.device)
        kept = min(size, storage.nbytes())
        other[:kept] = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)[:kept]
        native.swap_memory(ctypes.c_void_p(storage._cdata), ctypes.c_void_p(other.untyped_storage()._cdata))
    return storage


def install():
    generators = tuple(torch.Generator() for _ in range(COUNT))
    variable("generators", ctypes.c_void_p * COUNT)[:] = [generator._cdata for generator in generators]
    vars(torch._C).update(
        _cuda_init=_start_driver,
        _cuda_getDeviceCount=_start_driver,
        _cuda_isInBadFork=_is_in_bad_fork,
        _cuda_getDevice=lambda: native.current_device(),
        _cuda_setDevice=_exchange_device,
        _cuda_synchronize=lambda: Stream().synchronize(),
        _cuda_getCurrentStream=lambda index: (0, index, _CUDA),
        _cuda_getDefaultStream=lambda index: (0, index, _CUDA),
        _cuda_getCurrentRawStream=lambda index: 0,
        _cuda_setStream=lambda stream_id, device_index, device_type: _exchange_device(device_index),
        _cuda_memoryStats=_memory_stats,
        _cuda_resetPeakMemoryStats=_reset_peak,
        _cuda_emptyCache=lambda: None,
        _cuda_sleep=lambda cycles: None,
        _nccl_version=lambda: 0,
        _nccl_version_suffix=lambda: b"simulated",
    )
    vars(torch.cuda).update(
        _cudart=SimpleNamespace(),
        _is_in_bad_fork=_is_in_bad_fork,
        _device_count_nvml=lambda: COUNT,
        _exchange_device=_exchange_device,
        _maybe_exchange_device=_exchange_device,
        _get_device_properties=lambda index: _PROPERTIES,
        is_current_stream_capturing=lambda: False,
        default_generators=generators,
        Stream=Stream,
        Event=Event,
    )
    torch.storage._to = _through_a_tensor(torch.storage._to, lambda tensor, device, _: tensor.to(device))
    torch.UntypedStorage.resize_ = _resize
    torch.UntypedStorage.clone = _through_a_tensor(torch.UntypedStorage.clone, torch.clone)
