"""What a fork of the user's program cannot carry."""

import ctypes
import os

import torch

_CUDA_ERROR_NOT_INITIALIZED = 3


def cuda_has_started() -> bool:
    """If so, no fork can use it. `torch.cuda.is_available()` or a backward pass starts the driver unknown to torch."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)
