"""A replica's end of the line to its supervisor."""

import os
import queue
import select
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import FrameType

from lightning_ft.errors import QuorumTimeout
from lightning_ft.ipc.messages import Abandon, Deframer, Interrupt, SendResult, Signalled, frame
from lightning_ft.ipc.motion import Motion
from lightning_ft.ipc.vitals import Vitals

Handler = Callable[[int, FrameType | None], object]

_BEAT_INTERVAL_S = 0.1
_BEATS_BEFORE_LOOKING = 5
"""Without progress. So quick steps are never looked at."""
_CHUNK_BYTES = 1 << 20


class Link:
    """Sends and receives messages. Its thread beats, and breaks the process group when the view is over."""

    def __init__(self, connection: socket.socket, vitals: Vitals, patience_s: float) -> None:
        self.vitals = vitals
        self.interrupted_view = -1
        self.handlers: dict[int, Handler] = {}
        """The program's own, by signal."""
        self.signals: set[int] = set()
        """Those whose handlers are still to run."""
        self.ends: set[int] = set()
        """Those that end the run."""
        self.waited_s = 0.0
        self.on_interrupt: Callable[[], None] = lambda: None
        self.around_handlers: Callable[[], AbstractContextManager[None]] = nullcontext
        """The program's signal handlers, which may come in the middle of a round."""
        self.after_failure: Callable[[], None] = lambda: None
        self._connection = connection
        self._connection.settimeout(patience_s)
        self._patience_s = patience_s
        self._inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
        self._motion = Motion()
        self._progress = self._idle_beats = 0
        threading.Thread(target=self._listen, name="lightning-ft-link", daemon=True).start()

    def send(self, message: object) -> None:
        data = memoryview(frame(message))
        with self.waiting():
            try:
                for start in range(0, len(data), _CHUNK_BYTES):
                    self._connection.sendall(data[start : start + _CHUNK_BYTES])
            except TimeoutError:
                raise self._abandoned() from None

    def receive(self) -> object:
        """The next message. The supervisor enforces the run's deadlines, so this waits as long as it is alive."""
        beat, silent_s = self.vitals.supervisor_beat, 0.0
        with self.waiting():
            while silent_s < self._patience_s:
                try:
                    return self._inbox.get(timeout=_BEAT_INTERVAL_S)
                except queue.Empty:
                    # Counting looks, not the clock, leaves out time in which this process was frozen too.
                    silent_s = silent_s + _BEAT_INTERVAL_S if self.vitals.supervisor_beat == beat else 0.0
                    beat = self.vitals.supervisor_beat
        raise self._abandoned()

    @contextmanager
    def waiting(self) -> Iterator[None]:
        self.vitals.waiting += 1
        began = time.monotonic()
        try:
            yield
        finally:
            self.waited_s += time.monotonic() - began
            self.vitals.progress += 1
            self.vitals.waiting -= 1

    def _abandoned(self) -> QuorumTimeout:
        return QuorumTimeout(
            f"The supervisor (process {os.getppid()}) did not answer for {self._patience_s:g} s. "
            "Check whether it was suspended, or raise quorum_timeout."
        )

    def _beat(self) -> None:
        vitals = self.vitals
        vitals.beat += 1
        is_idle = vitals.timed and not vitals.waiting and vitals.progress == self._progress
        self._progress, self._idle_beats = vitals.progress, self._idle_beats + 1 if is_idle else 0
        if self._idle_beats >= _BEATS_BEFORE_LOOKING:
            vitals.moves += self._motion.has_moved()

    def _listen(self) -> None:
        deframer, poller = Deframer(), select.poll()
        poller.register(self._connection, select.POLLIN)
        while True:
            self._beat()
            if not poller.poll(_BEAT_INTERVAL_S * 1000):
                continue
            try:
                data = self._connection.recv(_CHUNK_BYTES)
            except ConnectionError:
                data = b""
            if not data:
                os._exit(1)  # The supervisor is gone, and with it anyone to train for.
            for message in deframer.feed(data):
                if isinstance(message, Signalled):
                    self.signals.add(message.signum)
                if isinstance(message, Interrupt | Abandon) or message == SendResult(at_once=True):
                    self.interrupted_view = message.view if isinstance(message, Interrupt) else sys.maxsize
                    self.on_interrupt()
                self._inbox.put(message)
