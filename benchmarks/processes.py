"""Starts, inspects and ends the benchmark's own processes."""

import multiprocessing
import os
import re
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil

LIFETIME_S = 1200
"""Jobs train until they are killed. An alarm ends them even if the benchmark itself was killed first."""
_EXIT_PATIENCE_S = 30.0


def fork(work: Callable[[], object], console: Path | None = None) -> BaseProcess:
    """Forking spares each run the seconds of importing torch. The caller must have started no thread."""

    def child() -> None:
        signal.alarm(LIFETIME_S)
        if console is not None:
            descriptor = os.open(console, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(descriptor, 1)
            os.dup2(descriptor, 2)
        work()

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    return process


def end(roots: Iterable[BaseProcess]) -> None:
    """Kills them and their descendants. Each is stopped first, so that it cannot replace a child."""
    roots = list(roots)
    pending, stopped = [psutil.Process(root.pid) for root in roots if root.is_alive()], []
    while pending:
        with suppress(psutil.NoSuchProcess):
            (process := pending.pop()).suspend()
            stopped.append(process)
            pending += process.children()
    for process in stopped:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    for root in roots:
        root.join(_EXIT_PATIENCE_S)
    deadline = time.monotonic() + _EXIT_PATIENCE_S
    while any(is_alive(process.pid) for process in stopped) and time.monotonic() < deadline:
        time.sleep(0.01)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def peak_bytes(pid: int) -> int:
    """The most resident memory that the process has had."""
    (kilobytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(kilobytes) * 1024
