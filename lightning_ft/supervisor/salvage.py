"""Gets the state of a run that ends early, for the caller's `on_exception` hooks, or because no snapshot has it."""

from collections import deque
from collections.abc import Iterable

from lightning_ft.ipc.messages import Result, SendResult
from lightning_ft.settings import Settings
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.system import System

_LEAST_PATIENCE_S = 60.0
"""A replica hears the request only at the end of its batch."""


def salvage(
    system: System, settings: Settings, sources: Iterable[ReplicaProcess], tick_s: float
) -> deque[bytes] | None:
    patience_s = min(settings.stall_timeout, max(settings.pace, _LEAST_PATIENCE_S))
    for source in sources:
        source.send(SendResult(at_once=True))
        parts, heard_at, has_ended = deque[bytes](), system.now(), False
        while not has_ended and system.now() - heard_at <= patience_s:
            system.sleep(tick_s, [source])
            source.vitals.supervisor_beat += 1
            has_ended = source.exit_status() is not None
            for message in source.receive():
                heard_at = system.now()
                if isinstance(message, Result) and message.at_once:  # An earlier request's answer may be under way.
                    if message.part is None:
                        return parts
                    parts.append(message.part)
    return None
