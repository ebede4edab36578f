"""Keeps gloo's socket thread from spinning."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


@contextmanager
def threads_that_do_not_preempt() -> Iterator[None]:
    """Threads that are started in the block keep their share of the processor, but do not push in when they wake.

    Gloo's socket thread spins while a sender holds a connection's lock. If it has just pushed that very sender off
    its core, it spins for a whole time slice, which is longer than a small step.
    """
    with ExitStack() as stack:
        if sys.platform == "linux":
            with suppress(OSError):  # a sandbox may forbid it
                if os.sched_getscheduler(0) == os.SCHED_OTHER:  # 0 is this thread alone
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
