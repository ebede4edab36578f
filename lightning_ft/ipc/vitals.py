"""A page of memory that a replica shares with its supervisor.

It outlives a crash, so the supervisor knows exactly where the replica was, and neither side can block the other
through it. Each field has one writer.
"""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

_MOST_APPENDED_BYTES = 2**16


class Vitals(ctypes.Structure):
    """Where a replica is, and what its supervisor asks of it."""

    # Written by the replica.
    beat: int
    progress: int
    """Counts batches and rounds."""
    moves: int
    """Counts the times that it was seen to get on, between those."""
    timed: int
    """Whether `step_timeout` applies to what it is doing."""
    step_us: int
    """The time of a usual step, or 0 before it knows one."""
    first_new_view: int
    """The number of the first view in which it has yet to do a whole step, past its own first ones."""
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

    def working_on(self, *, evaluating: bool, batch: int, shard: int) -> None:
        self.evaluating, self.batch, self.shard = evaluating, batch, shard
        self.progress += 1

    @contextmanager
    def timing(self, timed: bool) -> Iterator[None]:
        before, self.timed = self.timed, timed
        try:
            yield
        finally:
            self.timed = before


# From Python 3.14 on, a class's body cannot read its own annotations.
Vitals._fields_ = tuple((name, ctypes.c_int64) for name in Vitals.__annotations__)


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
