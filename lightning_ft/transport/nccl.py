"""NCCL, set up so that a lost peer ends a collective and not this process.

The calls follow torch 2.13's headers. What `abort`, `wait` and the watchdog do was read in its source, never run.
"""

import math
import os
from datetime import timedelta
from typing import Any

import torch.distributed
from torch.distributed import Store

from lightning_ft.deadlines import NEVER_S

_SETTINGS = {
    # Torch then starts neither its watchdog nor the watchdog's monitor. Either would end the process.
    "TORCH_NCCL_BLOCKING_WAIT": "1",
    # In case a release starts them all the same. Torchrun sets the first to 1.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
    "TORCH_NCCL_PROPAGATE_ERROR": "0",
    "TORCH_NCCL_DESYNC_DEBUG": "0",
    # An overflow under mixed precision is an ordinary step.
    "TORCH_NCCL_NAN_CHECK": "0",
}


def configure(timeout: float) -> None:
    """Call it in a replica, before its first backend. It overrides the user's values, which would defeat recovery."""
    os.environ.update(_SETTINGS)
    # While torch waits for a communicator to connect, it holds a lock that an abort needs, as we do. This ends it.
    os.environ["TORCH_NCCL_NONBLOCKING_TIMEOUT"] = str(math.ceil(min(timeout, NEVER_S)))


def make_backend(store: Store, rank: int, size: int, *, timeout: float) -> Any:
    nccl: Any = vars(torch.distributed)["ProcessGroupNCCL"]  # absent from builds without CUDA
    options = nccl.Options()
    options.config.blocking = 0  # only such a communicator can be aborted while one of its calls is in progress
    options._timeout = timedelta(seconds=min(timeout, NEVER_S))
    return nccl(store, rank, size, options)
