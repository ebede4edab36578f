"""Starts replica processes, by forking or as fresh interpreters, and holds the supervisor's end of each."""

import ctypes
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import cloudpickle
import psutil

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import flush_console
from lightning_ft.ipc import vitals
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.messages import Deframer, frame
from lightning_ft.supervisor.entry import STACKS_SIGNAL, Job, serve

_OMP_PAUSE_HARD = 2
_STACKS_TIMEOUT_S = 1.0
_RUNNING = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_IDLE)

# The path comes first, because this package may be importable only through it.
_BOOTSTRAP = (
    "import pickle, sys; arguments = pickle.load(sys.stdin.buffer); sys.path[:] = arguments['path'];"
    "sys.argv[:] = arguments['argv']; from lightning_ft.supervisor.entry import serve_spawned; serve_spawned(arguments)"
)


class ReplicaProcess:
    """The supervisor's handle on a replica: its messages, its vitals and its end."""

    def __init__(self, pid: int, connection: socket.socket, memory: int, child: object = None) -> None:
        self.pid = pid
        self.vitals = vitals.attach(memory)
        self._memory: int | None = os.dup(memory)
        self._asked_to_leave = False
        self._connection = connection
        self._connection.setblocking(False)
        self._child = child  # A dropped Popen object would reap the process behind our back.
        self._deframer = Deframer()
        self._outbox = bytearray()
        self._open = True
        self._status: int | None = None
        self._last_beat = 0
        self._pidfd: int | None = None
        # Without a pidfd, the end of the process is noticed at the next tick.
        with suppress(AttributeError, OSError):
            self._pidfd = os.pidfd_open(pid)

    def register(self, poller: select.poll) -> None:
        if self._open:
            poller.register(self._connection, select.POLLIN | (select.POLLOUT if self._outbox else 0))
        if self._pidfd is not None:
            poller.register(self._pidfd, select.POLLIN)

    def send(self, message: object) -> None:
        self._outbox += frame(message)
        self._flush()

    def receive(self) -> list[object]:
        self._flush()
        messages = []
        while self._open:
            try:
                data = self._connection.recv(1 << 20)
            except BlockingIOError:
                break
            except ConnectionError:
                data = b""
            self._open = bool(data)
            messages += self._deframer.feed(data)
        return messages

    def is_responsive(self) -> bool:
        beat, self._last_beat = self._last_beat, self.vitals.beat
        if beat != self._last_beat:
            return True
        try:
            return psutil.Process(self.pid).status() in _RUNNING
        except psutil.Error:
            return False

    def exit_status(self) -> int | None:
        """None while it runs; minus the signal's number if one ended it."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # The user's program ignores SIGCHLD, or reaps children itself.
                self._status = -signal.SIGKILL
            if self._status is not None and isinstance(self._child, subprocess.Popen):
                self._child.returncode = self._status
        return self._status

    def stacks(self) -> str:
        """Where its threads are, in Python."""
        self._signal(STACKS_SIGNAL)
        text, deadline = "", time.monotonic() + _STACKS_TIMEOUT_S
        while self._memory is not None and time.monotonic() < deadline:
            time.sleep(0.02)
            before, text = text, vitals.appended(self._memory)
            if text and text == before:
                break
        return text

    def ask_to_leave(self) -> None:
        if not self._asked_to_leave:
            self._asked_to_leave = True
            self._signal(signal.SIGTERM)

    def kill(self) -> None:
        self._signal(signal.SIGKILL)
        self.close()

    def close(self) -> None:
        self._open = False
        self._connection.close()
        for descriptor in (self._pidfd, self._memory):
            if descriptor is not None:
                os.close(descriptor)
        self._pidfd = self._memory = None

    def _signal(self, signum: int) -> None:
        if self.exit_status() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def _flush(self) -> None:
        if self._outbox and self._open:
            try:
                del self._outbox[: self._connection.send(self._outbox)]
            except BlockingIOError:
                pass
            except ConnectionError:
                self._outbox.clear()


class Starter:
    """Starts replicas that all run the same job."""

    def __init__(self, job: Job, *, fork: bool) -> None:
        self._job = job
        self._pickled_job = None if fork else _pickle(job)

    def start(self, config: ReplicaConfig, closers: Sequence[Callable[[], None]]) -> ReplicaProcess:
        """`closers` close what a forked replica must not inherit."""
        ours, theirs = socket.socketpair()
        memory = vitals.allocate()
        try:
            vitals.attach(memory).holds_state = config.setup is None
            with _signals_held():
                if self._pickled_job is not None:
                    child = _spawn(self._pickled_job, config, theirs.fileno(), memory)
                    return ReplicaProcess(child.pid, ours, memory, child)
                if pid := _fork():
                    return ReplicaProcess(pid, ours, memory)
                # Each replica notices its supervisor's death as the end of its connection, so none may hold another's.
                ours.close()
                for close in closers:
                    close()
                serve(lambda: self._job, config, theirs.detach(), memory)
        finally:
            theirs.close()
            os.close(memory)


@contextmanager
def _signals_held() -> Iterator[None]:
    """The child inherits the mask, so no signal reaches it before it has its own handlers."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _fork() -> int:
    flush_console()
    # A child of a process that has used OpenMP hangs in its first parallel region, unless the pool was ended first.
    with suppress(AttributeError, OSError):
        ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_HARD)
    with warnings.catch_warnings():
        # The only threads of ours are the stores' servers, and the child touches none of their state.
        warnings.filterwarnings("ignore", "This process .* is multi-threaded", DeprecationWarning)
        return os.fork()


def _spawn(job: bytes, config: ReplicaConfig, connection_fd: int, vitals_fd: int) -> subprocess.Popen[bytes]:
    arguments = {"path": sys.path, "argv": sys.argv, "job": job, "config": pickle.dumps(config)}
    # A file, because writing to a pipe would block the supervisor until the interpreter has started.
    with tempfile.TemporaryFile() as file:
        pickle.dump({**arguments, "connection_fd": connection_fd, "vitals_fd": vitals_fd}, file)
        file.seek(0)
        return subprocess.Popen([sys.executable, "-c", _BOOTSTRAP], stdin=file, pass_fds=(connection_fd, vitals_fd))


def _pickle(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise ConfigurationError(
            f"The trainer, model and data cannot be sent to fresh interpreters: {error}. Create that object in a "
            "`setup` hook, or use start_method='fork'."
        ) from error
