"""The Python side of `device.cpp`: what tests read and set. A fork inherits all of it, and shares none."""

import collections
import ctypes
import re
import sys
import traceback
from contextlib import contextmanager

MEMORY_BYTES = 4 << 30
_OnSync = ctypes.CFUNCTYPE(None)
_PLUMBING = re.compile("/torch/|codec/readback.py")
native = None


class Gpu(ctypes.Structure):
    _fields_ = (
        ("syncs", ctypes.c_int64),  # how often the host has waited for it
        ("live_bytes", ctypes.c_int64),
        ("peak_bytes", ctypes.c_int64),
        ("limit_bytes", ctypes.c_int64),
        ("is_broken", ctypes.c_int64),  # every use of it raises, as after an error of its memory
        ("is_hung", ctypes.c_int64),  # a kernel never ends: launches return, and whoever waits for it stays
        ("downloaded_bytes", ctypes.c_int64),  # copied to the host, other than by NCCL
    )


def load(path, count):
    global native
    if "torch" in sys.modules:
        raise RuntimeError("The simulated GPUs have to be loaded before torch.")
    native = ctypes.CDLL(path)
    variable("gpu_count").value = count
    for index in range(count):
        gpu(index).limit_bytes = MEMORY_BYTES


def variable(name, kind=ctypes.c_int):
    return kind.in_dll(native, name)


def gpu(device):
    """By its index or its `torch.device`."""
    return variable("gpus", Gpu * variable("gpu_count").value)[getattr(device, "index", device)]


@contextmanager
def syncs_by_line():
    """Counts the host syncs by the innermost line that has asked for one, to say where a surplus comes from."""
    lines = collections.Counter()

    @_OnSync
    def note():
        stack = reversed(traceback.extract_stack()[:-1])
        frame = next((each for each in stack if not _PLUMBING.search(each.filename)), None)
        lines[f"{frame.filename}:{frame.lineno}" if frame else "the backward pass"] += 1

    hook = variable("on_sync", ctypes.c_void_p)
    hook.value = ctypes.cast(note, ctypes.c_void_p).value
    try:
        yield lines
    finally:
        hook.value = None
