"""What gloo reads while a group is built: its flags, in which the user's values win, and its threads' scheduling."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

RANK_AS_SEQUENCE_NUMBER = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"
LAZY_INIT = "TORCH_GLOO_LAZY_INIT"

# Gloo reads the first flag twice for one group and fails if the answers differ, so groups take turns.
# A fork waits its turn too: the child would inherit the flag, and a lock that nobody releases.
_turn = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_turn.release)


def connects_lazily(default: bool) -> bool:
    """Whether to connect to a peer only on first use. The spellings of "yes" are torch's."""
    value = os.environ.get(LAZY_INIT)
    return default if value is None else value.lower() in ("1", "y", "yes", "t", "true")


@contextmanager
def rank_as_sequence_number(enable: bool) -> Iterator[None]:
    """Shows gloo the flag, unless the user has set it. Other groups, and forks, wait until the block ends."""
    with _turn:
        ours = enable and RANK_AS_SEQUENCE_NUMBER not in os.environ
        if ours:
            # Gloo asks the C library, so `os.environ`, which other threads may be copying, need not change.
            os.putenv(RANK_AS_SEQUENCE_NUMBER, "1")
        try:
            yield
        finally:
            if ours and RANK_AS_SEQUENCE_NUMBER not in os.environ:
                os.unsetenv(RANK_AS_SEQUENCE_NUMBER)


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
