"""A process's beginning, and its end with its parent's."""

import ctypes
import os
import signal
import sys
import threading

_PR_SET_PDEATHSIG = 1
_LIBC = ctypes.CDLL(None)

FIRST_FOLDER = os.getcwd()
"""The working directory as this package was imported, before the program's own code has left it."""


def die_with_parent(parent: int | None = None) -> None:
    """On Linux, has the kernel kill this process when its parent ends, even while it is stopped or holds the GIL.

    With the parent's pid, also if that has happened already.
    """
    if sys.platform == "linux":
        _LIBC.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if parent not in (None, os.getppid()):
        os._exit(1)


def take_forks_along() -> None:
    """Has this process's forks end with it. They hold its sockets, and a loader's workers ignore SIGTERM."""
    pid = os.getpid()
    is_ours = threading.local()

    def before() -> None:
        # The kernel goes by the thread that has forked, and others may end before their forks are to.
        is_ours.fork = os.getpid() == pid and threading.current_thread() is threading.main_thread()

    os.register_at_fork(before=before, after_in_child=lambda: die_with_parent(pid) if is_ours.fork else None)
