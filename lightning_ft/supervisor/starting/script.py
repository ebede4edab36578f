"""A replica that runs the program again from its first line, until it comes to the call that it is there for.

It loads no torch, since a program may have to import something else first.
"""

import functools
import importlib
import os
import pickle
import random
import runpy
import signal
import sys
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn, cast

from lightning_ft import import_hook
from lightning_ft.errors import ConfigurationError
from lightning_ft.lifetime import die_with_parent, take_forks_along
from lightning_ft.supervisor.starting.hazards import RANK_ZERO, READS_ITS_RANK, Hazards, meet
from lightning_ft.supervisor.starting.warm import Role, Waiting


@dataclass(frozen=True)
class Rerun:
    """What such a replica knows from its start."""

    current: ClassVar["Rerun | None"] = None
    """None in any other process."""

    seed: int
    brief: bytes
    archive_fd: int
    given: Role | None
    waiting: Waiting | None
    """A warm process has this instead."""

    def role(self, hazard: str | None = READS_ITS_RANK) -> Role:
        """A warm process waits for it. `hazard`: what the program does that needs it, or None at the call."""
        if self.waiting is None:
            return cast(Role, self.given)
        return meet(self.waiting, hazard) if hazard else self.waiting.wait()

    def serve(self, job: Any, files: Any = None) -> NoReturn:
        from lightning_ft.supervisor.starting.entry import serve

        role = self.role(None)
        serve(lambda: job, pickle.loads(role.config), role.connection_fd, role.vitals_fd, files)

    def fail(self, error: BaseException) -> NoReturn:
        """Past the program's handlers, which may save or upload."""

        def job(*_: object) -> None:
            raise error

        if self.waiting is not None:
            self.waiting.end_unless_needed(error)
        self.serve(job)


def main(arguments: dict[str, Any]) -> NoReturn:
    die_with_parent(arguments["parent"])
    take_forks_along()
    waiting = Waiting(arguments["line_fd"]) if "line_fd" in arguments else None
    # Or the program's own children would inherit the mask. Until the call, a signal costs nothing but this process.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    seed, brief, archive_fd = arguments["seed"], arguments["brief"], arguments["archive_fd"]
    Rerun.current = rerun = Rerun(seed, brief, archive_fd, arguments.get("role"), waiting)
    os.set_inheritable(archive_fd, False)
    # What a program draws before it sets a seed, such as a split, has to be the same in a replacement.
    random.seed(seed)
    import_hook.after("torch", lambda torch: torch.default_generator.manual_seed(seed))
    import_hook.after("numpy.random", lambda generator: generator.seed(seed & 0xFFFFFFFF))
    if waiting is None:
        _take(rerun.role())
    else:
        waiting.on_role.append(_take)
        Hazards(waiting)
        # The first optimizer would import it, in a second or two. This early, since the program may meet a hazard.
        import_hook.after(import_hook.PLUGIN, lambda _: importlib.import_module("torch._dynamo"))
    target, words = arguments["target"], arguments["words"]
    sys.argv[:] = [target, *words]
    run = functools.partial(runpy.run_module, alter_sys=True) if arguments["is_module"] else runpy.run_path
    try:
        run(target, run_name="__main__")
    except SystemExit as end:
        rerun.fail(never_came(f"ended with status {end.code}"))
    except BaseException as error:
        rerun.fail(error)
    rerun.fail(never_came("ended"))


def _take(role: Role) -> None:
    for descriptor in (role.connection_fd, role.vitals_fd):
        os.set_inheritable(descriptor, False)
    # Between calls, rank zero's work is the caller's.
    rank = role.slot or int(role.variables["WORLD_SIZE"])
    import_hook.after(RANK_ZERO, lambda module: vars(module.rank_zero_only).update(rank=rank))


def never_came(instead: str) -> ConfigurationError:
    return ConfigurationError(
        f"A replica runs the program again, and there it {instead} before it came to the caller's present call of the "
        "trainer. The way to that call must not depend on the rank, on chance, or on files that the program changes. "
        "See above for what it printed, or pass start_method='fork'."
    )
