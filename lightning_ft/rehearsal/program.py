"""Starts the user's program, and ends it with all that it has started."""

import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.lifetime import die_with_parent
from lightning_ft.rehearsal.stage import VARIABLE, Stage

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_GONE_WITHIN_S = 10.0


@contextmanager
def running(command: Sequence[str], stage: Stage) -> Iterator["subprocess.Popen[bytes]"]:
    process = _start(command, environment_for(stage))
    try:
        yield process
    finally:
        with uninterrupted():
            _end(process)


def environment_for(stage: Stage) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]))
    # W&B's switch also covers a program that calls `wandb.init` itself.
    return {**os.environ, VARIABLE: str(stage.folder), "PYTHONPATH": path, "WANDB_MODE": "disabled"}


@contextmanager
def uninterrupted() -> Iterator[None]:
    """A second Ctrl-C must not cut the cleaning up short."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, INTERRUPTS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start(command: Sequence[str], environment: dict[str, str]) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C runs none of its handlers. Input could not be the same in each run."""
    try:
        return subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=die_with_parent
        )
    except OSError as error:
        raise ConfigurationError(
            f"Cannot run {command[0]}: {error.strerror}. Give the whole command, as in `-- python train.py`."
        ) from None


def _end(process: "subprocess.Popen[bytes]") -> None:
    """All at once and by SIGKILL, so that nothing is replaced, and no `finally` or exit handler saves anything."""
    family = _family_of(process)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    deadline = time.monotonic() + _GONE_WITHIN_S
    while family := {member for member in family | _family_of(process) if _is_alive(member)}:
        if time.monotonic() > deadline:
            say(f"processes {sorted(each.pid for each in family)} were killed but have not ended; check for hung I/O")
            break
        for member in family:
            with suppress(psutil.Error):
                member.kill()
        time.sleep(0.01)
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GONE_WITHIN_S)


def _family_of(process: "subprocess.Popen[bytes]") -> set[psutil.Process]:
    """Its session has the orphans, and its descendants those that have made sessions of their own, as torchrun's do."""
    family = set()
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == process.pid:
                family |= {member := psutil.Process(pid), *member.children(recursive=True)}
    return family


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
