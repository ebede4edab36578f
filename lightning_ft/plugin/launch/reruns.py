"""Both ends of `start_method="script"`: the caller's, and that of a replica that has come to a call of the trainer."""

import copy
import os
import pickle
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor, nn
from typing_extensions import override

from lightning_ft.errors import ConfigurationError
from lightning_ft.events import say
from lightning_ft.ipc import parcel
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.launch import handback
from lightning_ft.plugin.launch.job import Briefing, Job
from lightning_ft.supervisor.starting import history, script
from lightning_ft.supervisor.starting.files import paths_being_written
from lightning_ft.supervisor.starting.history import HISTORY, Call, Outcome
from lightning_ft.supervisor.starting.program import Program
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.supervisor.starting.starter import Child, Closers, Starter, start_interpreter


class _Brief(NamedTuple):
    call: Call
    outcomes: dict[Call, Outcome]
    broadcasts: dict[Call, bytes]
    briefing: Briefing
    opening: int
    """Where the archive has the caller's weights and paths."""


class _Reruns(Starter):
    """Each runs the program again."""

    def __init__(self, program: Program, job: Job, brief: _Brief) -> None:
        self._program, self._job, self._brief = program, job, brief

    @override
    def close(self) -> None:
        HISTORY.cut(self._brief.opening)

    @override
    def _start(self, config: ReplicaConfig, connection_fd: int, vitals_fd: int, closers: Closers) -> Child:
        program, briefing, slot = self._program, self._job.briefing, config.id.slot
        arguments = {"target": program.target, "is_module": program.is_module, "words": program.arguments}
        arguments |= {
            "parent": os.getpid(),
            "slot": slot,
            "local_rank": briefing.local_rank(slot),
            "seed": HISTORY.seed,
        }
        arguments |= {"config": pickle.dumps(config), "brief": pickle.dumps(self._brief)}
        descriptors = {"connection_fd": connection_fd, "vitals_fd": vitals_fd, "archive_fd": HISTORY.archive.fileno()}
        variables = briefing.variables(self._job.trainer, slot)
        return start_interpreter(script.__name__, arguments, descriptors, cwd=program.folder, variables=variables)


def starter_for(call: Call, job: Job) -> Starter:
    if HISTORY.program is None:
        raise ConfigurationError(
            "start_method='script' runs the program again, and a notebook, a shell, a test runner or a worker of "
            "multiprocessing has none to run. Put it in a file, or pass start_method='fork' or 'spawn'."
        )
    try:
        opening = HISTORY.append(_pack_opening(job))
    except OSError as error:
        raise ConfigurationError(
            f"The weights cannot be written to {tempfile.gettempdir()}, from where replicas take them: "
            f"{error.strerror}. Point TMPDIR at a folder with room."
        ) from None
    return _Reruns(HISTORY.program, job, _Brief(call, HISTORY.outcomes, HISTORY.broadcasts, job.briefing, opening))


def pass_or_serve(
    rerun: Rerun, call: Call, trainer: Trainer, function: Callable[..., Any], arguments: dict[str, Any]
) -> Any:
    """An earlier call ends as it did in the caller. From the present one there is no return."""
    brief: _Brief = pickle.loads(rerun.brief)
    if call == brief.call:
        job = Job(trainer, function, arguments, brief.briefing)
        try:
            _take_opening(job, history.read(rerun.archive_fd, brief.opening), rerun.slot)
        except Exception as error:
            rerun.fail(error)
        rerun.serve(job)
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


def _tensors_of(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(), *module.named_buffers())
    return {name: tensor.data for name, tensor in named if not (nn.parameter.is_lazy(tensor) or tensor.is_meta)}


def _pack_opening(job: Job) -> Iterator[bytes]:
    """Under ddp the caller is rank 0: its weights go to all, and it writes to its own folders, whatever their names."""
    trainer, owners = job.trainer, handback.roots(job.trainer, {})
    names = {id(owner): name for name, owner in owners.items()}
    packer = parcel.Packer(lambda item: names.get(id(item)))
    packer.add("", (_tensors_of(trainer.lightning_module), job.arguments.get("ckpt_path"), trainer.default_root_dir))
    packer.add("", ([name for name in owners if name.startswith(("callback", "logger"))], paths_being_written()))
    for name, owner in owners.items():
        if name.startswith(("callback", "logger")):
            is_shared = isinstance(owner, Checkpoint | Snapshot) or name.startswith("logger")
            paths = {key: value for key, value in vars(owner).items() if isinstance(value, str | os.PathLike)}
            packer.add(name, (is_shared, paths))
            with suppress(Exception):  # It has the paths, and the replica has made the rest itself.
                packer.add(name, (True, vars(copy.copy(owner)) if is_shared else {}))
    return packer.parts()


def _compare_outputs(parts: list[str], files: set[str], owners: dict[str, Any], *, says: bool) -> None:
    """What a program gives only to rank zero is in the caller, which does not train."""
    cure = "Make it on every rank, and ask for is_global_zero where it is used"
    if lacking := [name for name in parts if name not in owners]:
        raise ConfigurationError(
            f"A replica runs the program again, and there the trainer has no {lacking[0]}. {cure}."
        )
    if says and (closed := sorted(files - paths_being_written())):
        say(f"only the caller has {', '.join(closed)} open, so hooks write nothing there. {cure}")


def _take_opening(job: Job, parts: Iterator[bytes], slot: int) -> None:
    trainer, owners = job.trainer, handback.roots(job.trainer, {})
    sections = parcel.unpack(parts, owners.__getitem__)
    tensors, ckpt_path, root = next(sections)[1]
    vars(trainer).update(_default_root_dir=root)
    outputs, files = next(sections)[1]
    _compare_outputs(outputs, files, owners, says=slot == 0)
    job.arguments["ckpt_path"], own = ckpt_path, _tensors_of(trainer.lightning_module)
    for name in own.keys() | tensors.keys():
        shapes = [tuple(each[name].shape) if name in each else "absent" for each in (own, tensors)]
        if shapes[0] != shapes[1]:
            raise ConfigurationError(
                f"A replica runs the program again, and has built another model: {name!r} is {shapes[0]} there, and "
                f"{shapes[1]} in the caller. Let it depend on neither the rank nor chance."
            )
        own[name].copy_(tensors[name])
    for name, value in sections:
        if name in owners and not isinstance(value, parcel.Unreadable) and (value[0] or slot == 0):
            vars(owners[name]).update(value[1])
