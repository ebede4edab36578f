"""What the ways to start a replica have in common."""

import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

from lightning_ft.ipc import vitals
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.signals import PASSED_ON
from lightning_ft.supervisor.starting.warm import Warmth

Closers = Sequence[Callable[[], None]]
Child = int | subprocess.Popen[bytes]

# The path comes first, because this package may be importable only through it.
_BOOTSTRAP = (
    "import pickle, sys; arguments = pickle.load(sys.stdin.buffer); sys.path[:] = arguments['path'];"
    "from {module} import main; main(arguments)"
)


class Starter(ABC):
    """Starts replicas that all run the same job."""

    caveat = ""
    """What they lack of the caller's process, and the cure. It is added to a stall or an error."""

    def start(self, config: ReplicaConfig, closers: Closers) -> ReplicaProcess:
        """`closers` close what a forked replica must not inherit."""
        ours, theirs = socket.socketpair()
        memory = vitals.allocate()
        try:
            vitals.attach(memory).holds_state = config.setup is None
            with _signals_held():
                # Each replica notices its supervisor's death as the end of its connection, so none may hold another's.
                child = self._start(config, theirs.fileno(), memory, [ours.close, *closers])
                return ReplicaProcess(child, ours, memory, self.caveat)
        finally:
            theirs.close()
            os.close(memory)

    def keep_warm(self) -> None:
        """Sees to it that the next replica starts quickly."""
        with _signals_held():
            self._warm_up()

    def warmth(self) -> Warmth | None:
        """What has become of that since the last call."""
        return None

    def _warm_up(self) -> None:  # noqa: B027
        """Most need nothing for that."""

    @abstractmethod
    def close(self) -> None:
        """The call is over."""

    @abstractmethod
    def _start(self, config: ReplicaConfig, connection_fd: int, vitals_fd: int, closers: Closers) -> Child: ...


def start_interpreter(
    module: str,
    arguments: Mapping[str, object],
    descriptors: Collection[int],
    *,
    cwd: str | None = None,
    variables: Mapping[str, str] | None = None,
) -> subprocess.Popen[bytes]:
    """It inherits the `descriptors`, and calls the module's `main` with the `arguments`."""
    # A file, because writing to a pipe would block the supervisor until the interpreter has started.
    with tempfile.TemporaryFile() as file:
        pickle.dump({"path": list(map(os.path.abspath, sys.path)), **arguments}, file)
        file.seek(0)
        command = [sys.executable, "-c", _BOOTSTRAP.format(module=module)]
        environment = {**os.environ, **(variables or {})}
        return subprocess.Popen(command, stdin=file, pass_fds=descriptors, cwd=cwd, env=environment)


@contextmanager
def _signals_held() -> Iterator[None]:
    """The child inherits the mask, so no signal reaches it before it has its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, *PASSED_ON})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
