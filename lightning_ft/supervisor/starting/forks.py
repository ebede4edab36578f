"""Starts replicas as forks of the caller, and tells what a fork cannot carry."""

import ctypes
import gc
import os
import sys
import threading
import warnings
from contextlib import suppress
from typing import Any

import torch
from typing_extensions import override

from lightning_ft.events import flush_console, say
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.snapshots.remote import is_ours
from lightning_ft.supervisor.starting.entry import Job, serve
from lightning_ft.supervisor.starting.files import OpenFiles
from lightning_ft.supervisor.starting.starter import Child, Closers, Starter

_OMP_PAUSE_HARD = 2
_CUDA_ERROR_NOT_INITIALIZED = 3
_MOST_NAMED = 4
_FSSPECS = ("fsspecIO", "asyncio_")
_THREADS_THAT_NO_STEP_AWAITS = (
    *("lightning_ft", "tqdm", "rich", "tensorboard", "wandb", "mlflow", "comet_ml", "neptune", "sentry_sdk"),
    *(
        "IPython",
        "ipykernel",
        "zmq",
        "debugpy",
        "pydevd",
        "_pydevd_bundle",
        "torch._inductor",
        "multiprocessing.queues",
    ),
)


class Forks(Starter):
    """They have all that the caller has, except its threads."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._files = OpenFiles()
        for kind in self._files.compressed:
            say(f"a {kind} is open, and what forked replicas write to it is lost; open and close it in hooks")
        if lacking := [*_threads(), *_asynchronous_file_systems()]:
            self.caveat = (
                f"forked replicas lack the caller's threads, so they cannot use {' or '.join(lacking[:_MOST_NAMED])}. "
                "If training needs that, pass start_method='script', or make it in a setup hook"
            )
            say(self.caveat)

    @override
    def close(self) -> None:
        self._files.skip_to_ends()

    @override
    def _start(self, config: ReplicaConfig, connection_fd: int, vitals_fd: int, closers: Closers) -> Child:
        self._files.flush()
        if pid := _fork():
            return pid

        def load() -> Job:
            for close in closers:
                close()
            self._files.take_own_offsets(besides=vitals_fd)
            return self._job

        serve(load, config, connection_fd, vitals_fd, self._files)


def cuda_has_started() -> bool:
    """If so, no fork can use it. `torch.cuda.is_available()` or a backward pass starts the driver unknown to torch."""
    if torch.cuda.is_initialized():
        return True
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _fork() -> int:
    flush_console()
    # A child of a process that has used OpenMP hangs in its first parallel region, unless the pool was ended first.
    with suppress(AttributeError, OSError):
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
    with warnings.catch_warnings():
        # The child touches no state of our own threads, and the program's have been named.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return os.fork()


def _threads() -> list[str]:
    names = []
    for thread in threading.enumerate():
        target = vars(thread).get("_target")
        module = getattr(getattr(target, "func", target) or type(thread), "__module__", None) or ""
        # Of threading's own classes are timers, and threads that Python has not started. Fsspec starts its own anew.
        if thread is threading.current_thread() or module == "threading" or thread.name.startswith(_FSSPECS):
            continue
        if module.startswith(("concurrent.futures", "multiprocessing.pool")):
            names.append("a pool of threads or processes that is in use")
        elif not f"{module}.".startswith(tuple(f"{known}." for known in _THREADS_THAT_NO_STEP_AWAITS)):
            names.append(f"the thread {thread.name!r}")
    return list(dict.fromkeys(names))


def _asynchronous_file_systems() -> list[str]:
    """Each is tied to a thread of the process that has made it. Snapshots make theirs anew in each process."""
    asyn: Any = sys.modules.get("fsspec.asyn")
    if asyn is None or asyn.loop[0] is None:
        return []
    systems = (each for each in gc.get_objects() if asyn.AsyncFileSystem in type(each).__mro__)
    kinds = {type(system).__name__ for system in systems if not is_ours(system)}
    return [f"an asynchronous file system ({kind})" for kind in sorted(kinds)]
