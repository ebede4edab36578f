"""A process that runs the program ahead of a loss, and waits for the slot that it is to fill. It loads no torch.

It waits at the call, or at the first of `hazards`. From there on, it is like any replica that runs the program.
"""

import os
import pickle
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from lightning_ft.events import flush_console

_MOST_BYTES_OF_NEWS = 4096
_REAP_TIMEOUT_S = 1.0
_FIRST_TO_GO = "1000"
_SIGNALS = {signal.SIGTERM: signal.SIG_DFL} | dict.fromkeys(
    (signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2), signal.SIG_IGN
)


class Role(NamedTuple):
    """All in which one replica's start differs from another's."""

    slot: int
    local_rank: int
    variables: dict[str, str]
    config: bytes
    connection_fd: int
    vitals_fd: int


class Warmth(NamedTuple):
    """How far a warm process has come."""

    pid: int
    obstacle: str | None
    """What has kept it from the call."""
    has_ended: bool = False


class WarmProcess:
    """The supervisor's handle on it."""

    def __init__(self, start: Callable[[int], subprocess.Popen[bytes]]) -> None:
        """`start` is given the descriptor for `Waiting`."""
        self._line, theirs = socket.socketpair()
        with theirs:
            self._line.setblocking(False)
            self._child = start(theirs.fileno())
        self._has_ended = False

    def news(self) -> Warmth | None:
        with suppress(OSError, EOFError):
            warmth: Warmth = pickle.loads(self._line.recv(_MOST_BYTES_OF_NEWS))
            self._has_ended = warmth.has_ended
            return warmth
        if self._child.poll() is None or self._has_ended:
            return None
        self._has_ended = True
        return Warmth(self._child.pid, f"status {self._child.returncode}", has_ended=True)

    def give(self, role: Role) -> subprocess.Popen[bytes] | None:
        """Makes it a replica, even if it is still on its way. None if it has ended."""
        # A file, because a large message would block the supervisor until the process listens.
        with suppress(OSError), tempfile.TemporaryFile() as file:
            pickle.dump(role, file)
            file.seek(0)
            if self._child.poll() is None and not self._has_ended:
                socket.send_fds(self._line, [b"."], [file.fileno(), role.connection_fd, role.vitals_fd])
                self._line.close()
                return self._child
        self.end()
        return None

    def end(self) -> None:
        self._line.close()
        self._child.kill()
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(_REAP_TIMEOUT_S)


class Waiting:
    """The process's own end. What it prints is held back until it is a replica."""

    def __init__(self, line_fd: int) -> None:
        self.role: Role | None = None
        self.on_role: list[Callable[[Role], object]] = []
        self._line = socket.socket(fileno=line_fd)
        self._line.set_inheritable(False)
        self._lock = threading.RLock()
        self._oom_score = _set_oom_score(_FIRST_TO_GO)
        self._outputs = [_HeldOutput(1), _HeldOutput(2)]

    def wait(self, obstacle: str | None = None) -> Role:
        """For as long as the supervisor lives, since its end is this process's too."""
        with self._lock:
            if self.role is None:
                with _without_the_programs_handlers():
                    self._tell(Warmth(os.getpid(), obstacle))
                    descriptors = socket.recv_fds(self._line, 1, 3)[1]
                if not descriptors:
                    os._exit(1)
                file_fd, connection_fd, vitals_fd = descriptors
                self._line.close()
                with open(file_fd, "rb") as file:
                    role: Role = pickle.load(file)
                self.role = role._replace(connection_fd=connection_fd, vitals_fd=vitals_fd)
                _set_oom_score(self._oom_score)
                flush_console()
                for output in self._outputs:
                    output.release()
                for action in self.on_role:
                    action(self.role)
            return self.role

    def end_unless_needed(self, error: BaseException) -> None:
        """The failure of one that has no slot is not the run's."""
        if self.role is None and not self._is_needed:
            self._tell(Warmth(os.getpid(), repr(error)[:200], has_ended=True))
            os._exit(1)

    @property
    def _is_needed(self) -> bool:
        poller = select.poll()
        poller.register(self._line, select.POLLIN)
        return bool(poller.poll(0))

    def _tell(self, warmth: Warmth) -> None:
        """Once in its life, so the message needs no frame."""
        if not self._is_needed:
            with suppress(OSError):
                self._line.send(pickle.dumps(warmth))


class _HeldOutput:
    """One of the console's descriptors, for which a file stands in."""

    def __init__(self, descriptor: int) -> None:
        self._console = os.dup(descriptor)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        os.dup2(self._file.fileno(), descriptor)

    def release(self) -> None:
        """The program may have copied the descriptor, or have pointed it elsewhere."""
        held = os.fstat(self._file.fileno())
        for descriptor in set(map(int, os.listdir("/dev/fd"))) - {self._file.fileno()}:
            with suppress(OSError):  # The listing's own is closed by now.
                if os.path.samestat(os.fstat(descriptor), held):
                    os.dup2(self._console, descriptor, inheritable=os.get_inheritable(descriptor))
        self._file.seek(0)
        with suppress(OSError), self._file, open(self._console, "wb") as console:
            shutil.copyfileobj(self._file, console)


def _set_oom_score(score: str) -> str:
    """Whom Linux kills when memory runs out. Returns what it was."""
    before = score
    with suppress(OSError), open(os.open("/proc/self/oom_score_adj", os.O_RDWR | os.O_APPEND), "r+b", 0) as file:
        before = os.pread(file.fileno(), 16, 0).decode()
        file.write(score.encode())
    return before


@contextmanager
def _without_the_programs_handlers() -> Iterator[None]:
    """Terminals and schedulers signal all of a job's processes, and this one has nothing to save."""
    is_main = threading.current_thread() is threading.main_thread()
    ours = {signum: action for signum, action in _SIGNALS.items() if is_main and signal.getsignal(signum) is not None}
    before = {signum: signal.signal(signum, action) for signum, action in ours.items()}
    yield
    for signum, handler in before.items():
        signal.signal(signum, handler)
