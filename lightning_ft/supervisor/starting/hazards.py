"""What a warm process must not do before it is a replica. It waits there, and so ends up as a cold one would.

It may not learn a rank, which it lacks; take memory on a device; start a process, which would inherit neither its rank
nor its console; or change a file that the live replicas may be using.
"""

import functools
import operator
import os
import sys
import sysconfig
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from lightning_ft import import_hook
from lightning_ft.supervisor.starting.warm import Role, Waiting

RANK_ZERO = "lightning_utilities.core.rank_zero"
READS_ITS_RANK = "reads its rank"

_RANKS = frozenset({"RANK", "GLOBAL_RANK", "LOCAL_RANK", "NODE_RANK"})
_PLUMBING = ("os", "collections.abc", "_collections_abc", "subprocess", __name__)
_FABRICS = ("lightning.fabric", "lightning_fabric")
_TORCHMETRICS_RANK = "torchmetrics.utilities.prints"
_HARMLESS = (
    # They look through all variables for their own.
    *("lightning_ft.variables", "tqdm.utils", "fsspec.config", "networkx.utils.backends"),
    *(f"{fabric}.plugins.environments.lsf" for fabric in _FABRICS),
    # They want the rank for a message, to know that it is not 0, or for `rank_zero_only`, which is set anew.
    *(f"{fabric}.loggers.logger" for fabric in _FABRICS),
    RANK_ZERO,
    *(f"{fabric}.utilities.{module}" for fabric in _FABRICS for module in ("seed", "rank_zero")),
    _TORCHMETRICS_RANK,
    # They ask a command about the machine.
    *("platform", "ctypes.util", "uuid"),
)
_STARTS_A_PROCESS = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec"}
_IMPORTED_TO_START_ONE = {"multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver"}
_CHANGED_PATHS = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
"""By audit event, how many of its first arguments."""
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"), os.path.dirname(import_hook.__file__), "<")


def meet(waiting: Waiting, hazard: str) -> Role:
    """Waits, and tells the supervisor at which line of the program."""
    if waiting.role is None:
        frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
        if place := next((frame for frame in frames if not frame[0].startswith(_LIBRARIES)), None):
            hazard += f" in line {place[1]} of {os.path.basename(place[0])}"
    return waiting.wait(hazard)


class Hazards:
    """Watches for them, until the process has a role."""

    def __init__(self, waiting: Waiting) -> None:
        self._waiting = waiting
        self._own_paths: set[str] = set()
        self._watch_variables()
        import_hook.after(RANK_ZERO, self._watch_logging_rank)
        hook: Any = functools.partial(self._audit)
        sys.addaudithook(hook)
        # No such hook can be removed, and one in Python would slow each `id()` of the training down.
        waiting.on_role.append(lambda _: hook.__setstate__((operator.is_, (), None, None)))
        # Torch runs these before it makes a context on any device.
        import_hook.after("torch", lambda torch: torch.cuda._lazy_call(lambda: meet(waiting, "starts CUDA")))

    def _meet_unless_harmless(self, hazard: str) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        modules = (f.f_globals.get("__name__") for f in frames if f.f_code.co_name != "_get_rank")
        if next((module for module in modules if module not in _PLUMBING), None) not in _HARMLESS:
            meet(self._waiting, hazard)

    def _watch_logging_rank(self, module: Any) -> None:
        if self._waiting.role is None:
            on_use = functools.partial(self._meet_unless_harmless, READS_ITS_RANK)
            module.rank_zero_only = stand_in = _WatchedRankZeroOnly(module.rank_zero_only, on_use)
            self._waiting.on_role.append(lambda _: setattr(stand_in, "__class__", _RankZeroOnly))

    def _watch_variables(self) -> None:
        stock: Any = type(os.environ)
        for name in _RANKS:
            os.environ.pop(name, None)

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(environ: object, key: str, *value: str) -> Any:
                if key in _RANKS:
                    self._meet_unless_harmless(READS_ITS_RANK)
                return method(environ, key, *value)

            return wrapper

        def iterate(environ: object) -> Iterator[str]:
            self._meet_unless_harmless("reads all of its variables")
            return iter(stock.__iter__(environ))

        def restore(role: Role) -> None:
            os.environ.update({name: role.variables[name] for name in _RANKS})
            os.environ.__class__ = stock
            import_hook.after(_TORCHMETRICS_RANK, lambda m: vars(m.rank_zero_only).update(rank=role.local_rank))

        methods = {name: watched(getattr(stock, name)) for name in ("__getitem__", "__setitem__", "__delitem__")}
        os.environ.__class__ = type(stock.__name__, (stock,), methods | {"__iter__": iterate})
        self._waiting.on_role.append(restore)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open":
            path, _, flags = arguments
            if flags & os.O_ACCMODE != os.O_RDONLY and not isinstance(path, int):
                self._note_if_new(path)
                if not flags & (os.O_APPEND | os.O_EXCL) and os.path.isfile(path):
                    self._change(path)
        elif event == "os.mkdir":
            self._note_if_new(arguments[0])
        elif event in _CHANGED_PATHS:
            paths = [path for path in arguments[: _CHANGED_PATHS[event]] if not isinstance(path, int)]
            for path in paths:
                self._note_if_new(path)
                self._change(path)
        elif event in _STARTS_A_PROCESS or (event == "import" and arguments[0] in _IMPORTED_TO_START_ONE):
            self._meet_unless_harmless("starts a process")

    def _note_if_new(self, path: Any) -> None:
        if not os.path.lexists(path):
            self._own_paths.add(_absolute(path))

    def _change(self, path: Any) -> None:
        if _absolute(path) not in self._own_paths and "__pycache__" not in _absolute(path):
            meet(self._waiting, f"changes {os.fsdecode(path)}")


class _RankZeroOnly:
    """Stands in for that function, whose attribute `rank` could not be watched."""

    def __init__(self, stock: Callable[..., Any], on_use: Callable[[], None]) -> None:
        functools.update_wrapper(self, stock)
        self._stock, self._on_use = stock, on_use

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock(*args, **kwargs)


class _WatchedRankZeroOnly(_RankZeroOnly):
    @property
    def rank(self) -> Any:
        self._on_use()
        return vars(self).get("rank", 1)  # Between calls, it is 0 in no replica.

    @rank.setter
    def rank(self, rank: Any) -> None:
        self._on_use()
        vars(self)["rank"] = rank


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))
