"""A page of memory that a replica shares with its supervisor.

It outlives a crash, so the supervisor knows exactly where the replica was, and neither side can block the other
through it. Each field has one writer.
"""

import ctypes
import mmap
import os
import tempfile

_MOST_APPENDED_BYTES = 2**16


class Vitals(ctypes.Structure):
    """Where a replica is, and what its supervisor asks of it."""

    # Written by the replica.
    beat: int
    progress: int
    """Counts batches and rounds."""
    waiting: int
    """Whether it waits for its peers or its supervisor, rather than running the user's code."""
    holds_state: int
    step: int
    has_committed: int
    needs_everyone: int
    """Whether it would wait for a lost replica's replacement."""
    evaluating: int
    batch: int
    shard: int
    is_past_training: int
    asked_to_leave: int
    """Whether SIGTERM has come."""
    # Written by the supervisor.
    supervisor_beat: int
    joiners_waiting: int
    heirs_coming: int
    stop: int

    _fields_ = tuple((name, ctypes.c_int64) for name in __annotations__)

    def working_on(self, *, evaluating: bool, batch: int, shard: int) -> None:
        self.evaluating, self.batch, self.shard = evaluating, batch, shard
        self.progress += 1


def allocate() -> int:
    """A descriptor of zeroed memory for `attach`, positioned for `appended`. The caller closes it."""
    if hasattr(os, "memfd_create"):
        descriptor = os.memfd_create("lightning-ft-vitals")
    else:
        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
    os.ftruncate(descriptor, ctypes.sizeof(Vitals))
    os.lseek(descriptor, 0, os.SEEK_END)
    return descriptor


def attach(descriptor: int) -> Vitals:
    return Vitals.from_buffer(mmap.mmap(descriptor, ctypes.sizeof(Vitals)))


def appended(descriptor: int) -> str:
    """What the replica has written to the descriptor."""
    return os.pread(descriptor, _MOST_APPENDED_BYTES, ctypes.sizeof(Vitals)).decode(errors="replace")
