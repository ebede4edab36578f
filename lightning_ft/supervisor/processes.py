"""The supervisor's end of a replica's process."""

import os
import select
import signal
import socket
import subprocess
import time
from contextlib import suppress

import psutil

from lightning_ft.ipc import vitals
from lightning_ft.ipc.messages import Deframer, frame

STACKS_SIGNAL = signal.SIGURG
"""Has a replica write its Python stacks behind its vitals. Until it is handled, it does nothing."""

_STACKS_TIMEOUT_S = 1.0
_RUNNING = (psutil.STATUS_RUNNING, psutil.STATUS_SLEEPING, psutil.STATUS_IDLE)


class ReplicaProcess:
    """The supervisor's handle on a replica: its messages, its vitals and its end."""

    def __init__(
        self, child: int | subprocess.Popen[bytes], connection: socket.socket, memory: int, caveat: str
    ) -> None:
        self.pid = child if isinstance(child, int) else child.pid
        self.caveat = caveat
        """What it lacks of the caller's process, which may be why it stalls."""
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
            self._pidfd = os.pidfd_open(self.pid)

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
        return beat != self._last_beat or self._state() in _RUNNING

    def is_blocked(self) -> bool:
        """Whether it is in a wait that no signal ends, as for a driver or a network file system."""
        return self._state() == psutil.STATUS_DISK_SLEEP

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

    def _state(self) -> str | None:
        try:
            return psutil.Process(self.pid).status()
        except psutil.Error:
            return None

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
