"""What runs in a new replica process, around the job itself."""

import faulthandler
import os
import pickle
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NoReturn

import cloudpickle

from lightning_ft.errors import FaultToleranceError, QuorumTimeout, TurnedAway
from lightning_ft.events import EventLog
from lightning_ft.lifetime import die_with_parent
from lightning_ft.quorum import vitals
from lightning_ft.quorum.coordinators.url import Endpoint
from lightning_ft.quorum.link import Link
from lightning_ft.quorum.messages import Failed
from lightning_ft.quorum.views import Seat
from lightning_ft.settings import Settings

STACKS_SIGNAL = signal.SIGURG
"""Has a replica write its Python stacks behind its vitals. Until it is handled, it does nothing."""


@dataclass(frozen=True)
class Restart:
    """Where a generation begins after every replica was lost."""

    checkpoint: str | None
    """None: wherever the first generation began."""
    step: int
    generation: int = 0
    tiebreak: tuple[int, ...] = ()
    """Tells different files of one step and generation apart."""

    @property
    def rank(self) -> tuple[int, ...]:
        """The highest among the machines is the one that counts."""
        return self.step, self.generation, *self.tiebreak


@dataclass(frozen=True)
class Briefing:
    seat: Seat
    settings: Settings
    address: str
    key: bytes | None
    """Signs messages between replicas. Without one, they may hold plain data only."""
    events: EventLog
    notes: bytes | Endpoint | None
    """The founders' notes for a joiner, or where to get them. None for a founder: one of the first view."""
    restart: Restart | None


Job = Callable[[Briefing, Link], None]


class UnrelatedFailure(Exception):
    """Ends a replica for a reason that says nothing about the code or the batch that it was running."""


class LeaveRequest:
    """Remembers SIGTERM. Nothing else may happen in a signal handler."""

    received = False

    @classmethod
    def listen(cls) -> None:
        signal.signal(signal.SIGTERM, lambda *_: setattr(cls, "received", True))


def serve(load: Callable[[], Job], briefing: Briefing, connection_fd: int, vitals_fd: int) -> NoReturn:
    """Never returns: after a fork, the frames above belong to the user's program, which must not run twice."""
    try:
        die_with_parent()
        LeaveRequest.listen()
        # The terminal and schedulers signal the whole process group, and it is the supervisor that acts on these.
        for signum in {signal.SIGINT, briefing.settings.stop_signal} - {signal.SIGTERM}:
            if signum is not None:
                signal.signal(signum, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        # It needs no GIL, so it also shows a replica that hangs in C.
        faulthandler.register(STACKS_SIGNAL, vitals_fd)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        link = Link(socket.socket(fileno=connection_fd), vitals.attach(vitals_fd), briefing.settings.quorum_timeout)
        try:
            load()(briefing, link)
        except BaseException as error:
            flush_console()
            link.send(_describe(error))
    except BaseException:
        traceback.print_exc()
    finally:
        flush_console()
        os._exit(1)


def flush_console() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()


def _describe(error: BaseException) -> Failed:
    frames = traceback.extract_tb(error.__traceback__)
    text = str(error)
    worker_killed = isinstance(error, RuntimeError) and "DataLoader worker (pid" in text
    unrelated = worker_killed or isinstance(error, UnrelatedFailure | QuorumTimeout)
    pickled = None
    with suppress(Exception):
        pickled = cloudpickle.dumps(error)
    return Failed(
        summary=f"{type(error).__name__}: {text.partition(chr(10))[0][:200]}",
        traceback="".join(traceback.format_exception(error)),
        origin=None if unrelated else f"{type(error).__name__} at {frames[-1].filename}:{frames[-1].lineno}",
        pickled=pickled,
        fatal=isinstance(error, FaultToleranceError) and not unrelated,
        turned_away=isinstance(error, TurnedAway),
    )


def serve_spawned(arguments: dict[str, Any]) -> NoReturn:
    briefing = pickle.loads(arguments["briefing"])
    serve(lambda: pickle.loads(arguments.pop("job")), briefing, arguments["connection_fd"], arguments["vitals_fd"])
