"""Forked processes that tests talk to, kill and freeze."""

import gc
import multiprocessing
import os
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

import psutil
from torch.distributed import TCPStore

PATIENCE_S = 30.0
"""Only a hang takes this long."""

FOREVER_S = 2400.0
"""A group timeout that never comes to a test's rescue."""


class Child:
    """Runs `function(pipe, *arguments)` in a fork, and sends back what it returns."""

    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                gc.freeze()  # Collecting what earlier tests left would close descriptors that `resources` has counted.
                os.setpgid(0, 0)
                theirs.send((function(theirs, *arguments), None))
            except BaseException:
                theirs.send((None, traceback.format_exc()))
            finally:
                os._exit(0)
        with suppress(OSError):
            os.setpgid(self.pid, self.pid)
        theirs.close()
        self._ended = False

    def send(self, message: object = None) -> None:
        self._pipe.send(message)

    def receive(self) -> Any:
        assert self._pipe.poll(PATIENCE_S), f"process {self.pid} hangs"
        try:
            message, failure = self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise AssertionError(f"process {self.pid} died: {self.await_death()}") from None
        assert failure is None, failure
        return message

    def is_silent_for(self, seconds: float) -> bool:
        return not self._pipe.poll(seconds)

    def freeze(self) -> None:
        os.kill(self.pid, signal.SIGSTOP)
        self.await_freeze()

    def await_freeze(self) -> None:
        os.waitid(os.P_PID, self.pid, os.WSTOPPED)

    def thaw(self) -> None:
        os.kill(self.pid, signal.SIGCONT)

    def await_death(self) -> int:
        """Returns the signal or exit status. The pid stays reserved until `end`."""
        result = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert result is not None
        return result.si_status

    def end(self) -> None:
        """Kills the process and whatever it has forked."""
        if not self._ended:
            self._ended = True
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._pipe.close()


class StoreServer(Child):
    """A `TCPStore` on loopback, in a process of its own so that it can be frozen."""

    def __init__(self) -> None:
        super().__init__(self._serve)
        self.port: int = self.receive()

    def connect(self) -> TCPStore:
        return TCPStore("127.0.0.1", self.port)

    @staticmethod
    def _serve(pipe: Connection) -> None:
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
        tell(pipe, store.port)
        pipe.recv()


class WatchedStore:
    """A store client that calls `hook(method name)` after each request."""

    def __init__(self, store: TCPStore, hook: Callable[[str], object]) -> None:
        self._store = store
        self._hook = hook

    def __getattr__(self, name: str) -> Callable[..., object]:
        def request(*arguments: object) -> object:
            result = getattr(self._store, name)(*arguments)
            self._hook(name)
            return result

        return request


def tell(pipe: Connection, message: object = None) -> None:
    """From inside a child, the other end of `Child.receive`."""
    pipe.send((message, None))


def signal_self(number: int) -> None:
    signal.raise_signal(number)  # unlike `os.kill`, it takes effect before this thread goes on


def signal_past_the_main_thread(number: int) -> None:
    """From another thread: takes the signal once the main one is asleep, which therefore is not woken by it."""
    main = psutil.Process()
    await_condition(lambda: main.status() == psutil.STATUS_SLEEPING)
    signal.raise_signal(number)


def await_condition(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S / 2
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.001)


def resources() -> tuple[int, int]:
    """This process's threads and descriptors."""
    return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))


def await_resources(expected: tuple[int, int]) -> None:
    with suppress(AssertionError):
        await_condition(lambda: resources() == expected)
    assert resources() == expected, f"threads and descriptors went from {expected} to {resources()}"
