"""A replica that runs the program again from its first line, until it comes to the call that it is there for.

It loads no torch, since a program may have to import something else first.
"""

import functools
import os
import pickle
import random
import runpy
import signal
import sys
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from lightning_ft import import_hook
from lightning_ft.errors import ConfigurationError
from lightning_ft.lifetime import die_with_parent, take_forks_along


@dataclass(frozen=True)
class Rerun:
    """What such a replica knows from its start."""

    current: ClassVar["Rerun | None"] = None
    """None in any other process."""

    slot: int
    local_rank: int
    seed: int
    config: bytes
    brief: bytes
    connection_fd: int
    vitals_fd: int
    archive_fd: int

    def serve(self, job: Any) -> NoReturn:
        from lightning_ft.supervisor.starting.entry import serve

        serve(lambda: job, pickle.loads(self.config), self.connection_fd, self.vitals_fd)

    def fail(self, error: BaseException) -> NoReturn:
        """Past the program's handlers, which may save or upload."""

        def job(*_: object) -> None:
            raise error

        self.serve(job)


def main(arguments: dict[str, Any]) -> NoReturn:
    die_with_parent(arguments["parent"])
    take_forks_along()
    # Or the program's own children would inherit the mask. Until the call, a signal costs nothing but this process.
    signal.pthread_sigmask(signal.SIG_SETMASK, [])
    Rerun.current = rerun = Rerun(**{name: arguments[name] for name in Rerun.__match_args__})
    for descriptor in (rerun.connection_fd, rerun.vitals_fd, rerun.archive_fd):
        os.set_inheritable(descriptor, False)
    # What a program draws before it sets a seed, such as a split, has to be the same in a replacement.
    random.seed(rerun.seed)
    import_hook.after("torch", lambda torch: torch.default_generator.manual_seed(rerun.seed))
    import_hook.after("numpy.random", lambda generator: generator.seed(rerun.seed & 0xFFFFFFFF))
    # Between calls, rank zero's work is the caller's.
    rank = rerun.slot or int(os.environ["WORLD_SIZE"])
    import_hook.after(
        "lightning_utilities.core.rank_zero", lambda module: vars(module.rank_zero_only).update(rank=rank)
    )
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


def never_came(instead: str) -> ConfigurationError:
    return ConfigurationError(
        f"A replica runs the program again, and there it {instead} before it came to the caller's present call of the "
        "trainer. The way to that call must not depend on the rank, on chance, or on files that the program changes. "
        "See above for what it printed, or pass start_method='fork'."
    )
