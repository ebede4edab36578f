"""What runs in a new replica process, around the job itself."""

import faulthandler
import gc
import os
import pickle
import signal
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import cloudpickle

from lightning_ft.errors import FaultToleranceError, QuorumTimeout, TurnedAway, UnrelatedFailure
from lightning_ft.events import flush_console
from lightning_ft.ipc import vitals
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.link import Link
from lightning_ft.ipc.messages import Failed
from lightning_ft.lifetime import die_with_parent

STACKS_SIGNAL = signal.SIGURG
"""Has a replica write its Python stacks behind its vitals. Until it is handled, it does nothing."""


Job = Callable[[ReplicaConfig, Link], None]


def serve(load: Callable[[], Job], config: ReplicaConfig, connection_fd: int, vitals_fd: int) -> NoReturn:
    """Never returns: after a fork, the frames above belong to the user's program, which must not run twice."""
    try:
        die_with_parent()
        gc.freeze()  # The caller's garbage may own threads that a fork lacks, and abort it when it is collected.
        # The terminal and schedulers signal the whole process group, and it is the supervisor that acts on these.
        for signum in {signal.SIGINT, config.settings.stop_signal} - {signal.SIGTERM}:
            if signum is not None:
                signal.signal(signum, signal.SIG_IGN)
        signal.set_wakeup_fd(-1)
        # It needs no GIL, so it also shows a replica that hangs in C.
        faulthandler.register(STACKS_SIGNAL, vitals_fd)
        link = Link(socket.socket(fileno=connection_fd), vitals.attach(vitals_fd), config.settings.quorum_timeout)
        signal.signal(signal.SIGTERM, lambda *_: setattr(link, "asked_to_leave", True))
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        try:
            load()(config, link)
        except BaseException as error:
            flush_console()
            link.send(describe_exception(error))
    except BaseException:
        traceback.print_exc()
    finally:
        flush_console()
        os._exit(1)


def describe_exception(error: BaseException) -> Failed:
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
    config = pickle.loads(arguments["config"])
    serve(lambda: pickle.loads(arguments.pop("job")), config, arguments["connection_fd"], arguments["vitals_fd"])
