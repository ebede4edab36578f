"""Puts a replica's end into words, and a run's end into the exception that the caller of `fit` sees."""

import pickle
import re
import signal
from contextlib import suppress

from lightning_ft import errors
from lightning_ft.errors import EXIT_RESUMABLE, FaultToleranceError, QuorumTimeout, ReplicaFailed
from lightning_ft.events import say
from lightning_ft.ipc.messages import Failed
from lightning_ft.membership.records import Ending
from lightning_ft.membership.replicas import name_of

_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)
_LONGEST_TRACEBACK = 16_000
_FROM_DEVICE = re.compile(r"(CUDA|cuDNN)( \w+)? error|CUDA call failed lazily|cudaGetDeviceCount")
_FAULT_OF_DEVICE = re.compile(
    r"ECC error|NVLink error|CUDA-capable device|invalid device ordinal|No CUDA GPUs are available|no NVIDIA driver"
    r"|CUDA driver initialization failed|CUDA unknown error|CUDA error: (unknown error|system not yet initialized)"
)
"""What no kernel of the program's can cause, unlike an illegal address or a failed assertion."""


class _ResumableQuorumTimeout(QuorumTimeout, SystemExit):
    code = EXIT_RESUMABLE


class _ResumableReplicaFailed(ReplicaFailed, SystemExit):
    code = EXIT_RESUMABLE


def describe_exit(status: int) -> tuple[str, bool]:
    """The cause in words, and whether it is a crash rather than somebody's doing."""
    if status >= 0:
        return f"exited with status {status}", True
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"killed by {name}", -status not in _SENT_FROM_OUTSIDE


def is_fault_of_device(error: BaseException) -> bool:
    return bool(_FAULT_OF_DEVICE.search(str(error)))


def is_from_device(error: BaseException) -> bool:
    """Only a kernel's own assertion is sure to be the program's doing."""
    is_cudas = type(error).__name__ == "AcceleratorError" or bool(_FROM_DEVICE.search(str(error)))
    return (is_cudas or is_fault_of_device(error)) and "device-side assert triggered" not in str(error)


def summarise(traceback: str) -> str:
    """Short enough for a record. The event log has all of it."""
    if len(traceback) <= _LONGEST_TRACEBACK:
        return traceback
    return f"{traceback[: _LONGEST_TRACEBACK // 4]}\n[...]\n{traceback[-3 * _LONGEST_TRACEBACK // 4 :]}"


def original_error(slot: int, failed: Failed, workers: int = 1) -> BaseException:
    """The exception of one of this supervisor's own replicas: of its own type, where that can be restored."""
    remote = ReplicaFailed(f"{name_of(slot, workers).capitalize()} raised:\n\n{failed.traceback}")
    with suppress(Exception):
        error = pickle.loads(failed.pickled or b"")
        error.__cause__ = None if isinstance(error, FaultToleranceError) else remote
        return error
    return remote


def exception_for(ending: Ending, step: int, *, can_resume: bool) -> BaseException:
    """For a run that has stopped or failed. Python shows nothing of a `SystemExit`, so its reason is printed here."""
    if ending.outcome == "stopped":
        unsaved = "the run has no Snapshot callback, so nothing was saved"
        advice = "run the same command to resume" if can_resume else unsaved
        say(f"step {step}: stopped on {ending.message}; {advice}")
        return SystemExit(EXIT_RESUMABLE if can_resume else 128 + signal.SIGTERM)
    kind = getattr(errors, ending.error, None)
    error = kind(ending.message) if isinstance(kind, type) and issubclass(kind, FaultToleranceError) else None
    error = error or ReplicaFailed(ending.message)
    if not (ending.resumable and can_resume):
        return error
    say(f"{type(error).__name__}: {error} Run the same command to resume.")
    return (_ResumableQuorumTimeout if isinstance(error, QuorumTimeout) else _ResumableReplicaFailed)(*error.args)
