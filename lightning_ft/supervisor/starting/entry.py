"""What runs in a new replica process, around the job itself."""

import faulthandler
import gc
import os
import socket
import traceback
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import cloudpickle

from lightning_ft.errors import FaultToleranceError, QuorumTimeout, TurnedAway, UnrelatedFailure
from lightning_ft.events import flush_console
from lightning_ft.ipc import vitals
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.link import Link
from lightning_ft.ipc.messages import Failed
from lightning_ft.lifetime import die_with_parent, take_forks_along
from lightning_ft.supervisor.causes import is_fault_of_device, is_from_device
from lightning_ft.supervisor.processes import STACKS_SIGNAL
from lightning_ft.supervisor.signals import handle_in_replica
from lightning_ft.supervisor.starting.files import OpenFiles

Job = Callable[[ReplicaConfig, Link, OpenFiles], None]


def serve(
    load: Callable[[], Job], config: ReplicaConfig, connection_fd: int, vitals_fd: int, files: OpenFiles | None = None
) -> NoReturn:
    """Never returns: the frames above may belong to the user's program, whose rest is the caller's to run."""
    try:
        die_with_parent()
        take_forks_along()
        files = files or OpenFiles()
        gc.freeze()  # The caller's garbage may own threads that a fork lacks, and abort it when it is collected.
        # It needs no GIL, so it also shows a replica that hangs in C.
        faulthandler.register(STACKS_SIGNAL, vitals_fd)
        link = Link(socket.socket(fileno=connection_fd), vitals.attach(vitals_fd), config.settings.quorum_timeout)
        handle_in_replica(link, config.settings.stop_signal)
        try:
            load()(config, link, files)
        except BaseException as error:
            files.flush_all()
            link.send(describe_exception(error))
            traceback.clear_frames(error.__traceback__)  # They keep the activations that memory may be short for.
            link.after_failure()
    except BaseException:
        traceback.print_exc()
    finally:
        flush_console()
        os._exit(1)


def describe_exception(error: BaseException) -> Failed:
    frames = traceback.extract_tb(error.__traceback__)
    text = str(error)
    worker_killed = isinstance(error, RuntimeError) and "DataLoader worker (pid" in text
    unrelated = worker_killed or isinstance(error, UnrelatedFailure | QuorumTimeout) or is_fault_of_device(error)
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
        is_from_device=is_from_device(error),
    )
