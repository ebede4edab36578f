"""How long a folder in `ft_state` lasts: while some program has a file of its own in it, its *holder*."""

import os
import shutil
import socket
from contextlib import suppress
from multiprocessing.util import Finalize
from pathlib import Path
from typing import Any

import psutil

_PREFIX = "held-by-"


class Held(str):
    """A folder's path, which holds it for as long as anything in this process refers to it."""

    def __deepcopy__(self, memo: object) -> "Held":
        return self

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return str, (str(self),)


def hold(folder: Path) -> str:
    """In a worker, for its supervisor. No machine ends the call before all have their results, and so their holds."""
    holder = folder / f"{_own_prefix()}{os.getppid()}"
    with suppress(OSError):
        holder.touch()
    return str(holder)


def adopt(holder: str, *, until_exit: bool) -> Held:
    """Unlike `atexit`, a `Finalize` also runs in a child of multiprocessing, and never in a fork of its owner."""
    held = Held(Path(holder).parent)
    Finalize(None if until_exit else held, _let_go, (Path(holder),), exitpriority=0)
    return held


def prune(parent: Path) -> None:
    """Lets go for this machine's programs that were killed."""
    prefix = _own_prefix()
    with suppress(OSError):
        for holder in list(parent.glob(f"*/{_PREFIX}*")):
            if (pid := holder.name.removeprefix(prefix)).isdecimal() and not psutil.pid_exists(int(pid)):
                _let_go(holder)


def _own_prefix() -> str:
    """Containers may share a host's name, and not see each other's processes."""
    namespace = 0
    with suppress(OSError):
        namespace = os.stat("/proc/self/ns/pid").st_ino
    return f"{_PREFIX}{socket.gethostname()}-{namespace}-"


def _let_go(holder: Path) -> None:
    with suppress(OSError):
        holder.unlink(missing_ok=True)
        if not any(holder.parent.glob(f"{_PREFIX}*")):
            shutil.rmtree(holder.parent)
            holder.parent.parent.rmdir()
