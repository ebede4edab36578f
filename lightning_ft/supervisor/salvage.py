"""Gets the state of a run that ends early, for the caller's `on_exception` hooks."""

from collections import deque
from collections.abc import Sequence

from lightning_ft.ipc.messages import Result, SendResult
from lightning_ft.settings import Settings
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.system import System

_LEAST_PATIENCE_S = 60.0
"""A replica hears the request only at the end of its batch."""


class Salvage:
    """Takes it from a live replica at the end, or from the last one when that raises, since the end may follow."""

    def __init__(self, system: System, settings: Settings) -> None:
        self.source: ReplicaProcess | None = None
        self._system = system
        self._patience_s = min(settings.stall_timeout, max(settings.heartbeat_timeout, _LEAST_PATIENCE_S))
        self._state: deque[bytes] | None = None
        self._parts: deque[bytes] = deque()
        self._step = 0
        self._heard_at = 0.0

    def take_from(self, process: ReplicaProcess, step: int) -> None:
        """It is killed afterwards."""
        self.close()
        self.source, self._parts, self._step, self._heard_at = process, deque(), step, self._system.now()
        process.send(SendResult(at_once=True))

    def listen(self, step: int) -> None:
        if (source := self.source) is None:
            self._state = self._state if step <= self._step else None
            return
        has_ended = source.exit_status() is not None
        for message in source.receive():
            self._heard_at = self._system.now()
            if isinstance(message, Result) and message.at_once:  # An earlier request's answer may be under way.
                if message.part is None:
                    self._state, has_ended = self._parts, True
                else:
                    self._parts.append(message.part)
        if has_ended or self._system.now() - self._heard_at > self._patience_s:
            self.close()

    def finish(self, holders: Sequence[ReplicaProcess | None], step: int, tick_s: float) -> deque[bytes] | None:
        for holder in [None, *holders]:
            if holder is not None and self._state is None:
                self.take_from(holder, step)
            while self.source is not None:
                self._system.sleep(tick_s, [self.source])
                self.listen(step)
        return self._state

    def close(self) -> None:
        if self.source is not None:
            self.source.kill()
        self.source = None
