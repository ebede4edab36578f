"""Both ends of `start_method="script"`: the caller's, and that of a replica that has come to a call of the trainer."""

import os
import pickle
import tempfile
from collections.abc import Callable
from contextlib import suppress
from subprocess import Popen
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from typing_extensions import override

from lightning_ft.errors import ConfigurationError
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.launch import handback, opening
from lightning_ft.plugin.launch.job import Briefing, Job
from lightning_ft.supervisor.starting import history, script
from lightning_ft.supervisor.starting.files import OpenFiles
from lightning_ft.supervisor.starting.history import HISTORY, Call, Outcome
from lightning_ft.supervisor.starting.program import Program
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.supervisor.starting.starter import Child, Closers, Starter, start_interpreter
from lightning_ft.supervisor.starting.warm import Role, WarmProcess, Warmth


class _Brief(NamedTuple):
    call: Call
    outcomes: dict[Call, Outcome]
    broadcasts: dict[Call, bytes]
    briefing: Briefing
    opening: int
    """Where the archive has the caller's weights and paths."""


class _Reruns(Starter):
    """Each runs the program again. The next replacement does so ahead of time."""

    def __init__(self, program: Program, job: Job, brief: _Brief) -> None:
        self._program, self._job, self._brief = program, job, brief
        self._warm: WarmProcess | None = None

    @override
    def _warm_up(self) -> None:
        if self._warm is None:
            with suppress(OSError):  # The machine is short of something, and the run can do without.
                self._warm = WarmProcess(lambda line_fd: self._run({"line_fd": line_fd}, [line_fd], self._variables(0)))

    @override
    def warmth(self) -> Warmth | None:
        return self._warm.news() if self._warm else None

    @override
    def close(self) -> None:
        if self._warm is not None:
            self._warm.end()
        HISTORY.cut(self._brief.opening)

    @override
    def _start(self, config: ReplicaConfig, connection_fd: int, vitals_fd: int, closers: Closers) -> Child:
        slot, variables = config.id.slot, self._variables(config.id.slot)
        role = Role(
            slot, self._job.briefing.local_rank(slot), variables, pickle.dumps(config), connection_fd, vitals_fd
        )
        warm, self._warm = self._warm, None
        return (warm and warm.give(role)) or self._run({"role": role}, [connection_fd, vitals_fd], variables)

    def _variables(self, slot: int) -> dict[str, str]:
        return self._job.briefing.variables(self._job.trainer, slot)

    def _run(self, own: dict[str, object], descriptors: list[int], variables: dict[str, str]) -> Popen[bytes]:
        program, archive_fd = self._program, HISTORY.archive.fileno()
        arguments = own | {"target": program.target, "is_module": program.is_module, "words": program.arguments}
        arguments |= {"parent": os.getpid(), "seed": HISTORY.seed, "brief": pickle.dumps(self._brief)}
        arguments |= {"archive_fd": archive_fd}
        descriptors = [*descriptors, archive_fd]
        return start_interpreter(script.__name__, arguments, descriptors, cwd=program.folder, variables=variables)


def starter_for(call: Call, job: Job) -> Starter:
    if HISTORY.program is None:
        raise ConfigurationError(
            "start_method='script' runs the program again, and a notebook, a shell, a test runner or a worker of "
            "multiprocessing has none to run. Put it in a file, or pass start_method='fork' or 'spawn'."
        )
    try:
        offset = HISTORY.append(opening.pack(job))
    except OSError as error:
        raise ConfigurationError(
            f"The weights cannot be written to {tempfile.gettempdir()}, from where replicas take them: "
            f"{error.strerror}. Point TMPDIR at a folder with room."
        ) from None
    return _Reruns(HISTORY.program, job, _Brief(call, HISTORY.outcomes, HISTORY.broadcasts, job.briefing, offset))


def pass_or_serve(
    rerun: Rerun, call: Call, trainer: Trainer, function: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """An earlier call ends as it did in the caller. From the present one there is no return."""
    brief: _Brief = pickle.loads(rerun.brief)
    if call == brief.call:
        job = Job(trainer, function, arguments, brief.briefing)
        try:
            as_rank_zero, files = opening.take(job, history.read(rerun.archive_fd, brief.opening)), OpenFiles()
            if rerun.role(None).slot == 0:
                as_rank_zero()
        except Exception as error:
            rerun.fail(error)
        rerun.serve(job, files)
    if (outcome := brief.outcomes.get(call)) is None:
        rerun.fail(script.never_came(f"called {call}, which the caller has not,"))
    if outcome.offset is None and outcome.error is None:
        rerun.fail(
            ConfigurationError(
                f"A replica runs the program again, and the result of {call} was not kept for it. Give that trainer "
                f"start_method='script' too, and see that {tempfile.gettempdir()} (TMPDIR) has room."
            )
        )
    result = None
    if outcome.offset is not None:
        result = handback.unpack(trainer, arguments, history.read(rerun.archive_fd, outcome.offset), quietly=True)
    if outcome.error is not None:
        raise pickle.loads(outcome.error)
    return result


def broadcast_value(rerun: Rerun, call: Call, own: Any) -> Any:
    brief: _Brief = pickle.loads(rerun.brief)
    return pickle.loads(brief.broadcasts[call]) if call in brief.broadcasts else own
