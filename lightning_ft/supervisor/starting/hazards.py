"""What a warm process must not do before it is a replica. It waits there, and so ends up as a cold one would.

It may not learn a rank, which it lacks; take memory on a device; start a process, which would inherit neither its rank
nor its console; change a file that the live replicas may be using; take a lock, since it may wait for days or be killed
at any line; or open a connection, which would not last that long.
"""

import fcntl
import functools
import operator
import os
import re
import socket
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
    # Nobody else knows the names that it makes, so they are no locks.
    "tempfile",
)
_STARTS_A_PROCESS = {"subprocess.Popen", "os.system", "os.fork", "os.forkpty", "os.posix_spawn", "os.exec"}
_IMPORTED_TO_START_ONE = {"multiprocessing.popen_spawn_posix", "multiprocessing.popen_forkserver"}
_CHANGED_PATHS = {"os.remove": 1, "os.rmdir": 1, "os.truncate": 1, "shutil.rmtree": 1, "os.rename": 2}
"""By audit event, how many of its first arguments."""
_MADE_PATH = {"os.mkdir": 0, "os.link": 1, "os.symlink": 1, "os.rename": 1}
"""By audit event, which of its arguments."""
_NAMED_LIKE_A_LOCK = re.compile(r"(?<![bc])lock[^/]*$", re.IGNORECASE)
_LOCK_COMMANDS = {command for name, command in vars(fcntl).items() if "SETLK" in name}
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
        import_hook.after("torch.serialization", self._watch_saving)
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
            self._waiting.on_role.append(lambda _: stand_in.stop_watching())

    def _watch_saving(self, module: Any) -> None:
        """`torch.save` opens its path in native code, which raises no audit event."""
        stock = module._open_zipfile_writer

        def open_writer(target: Any) -> Any:
            if self._waiting.role is None and isinstance(target, str | os.PathLike):
                self._open(target, os.O_WRONLY | os.O_CREAT)
            return stock(target)

        if self._waiting.role is None:
            module._open_zipfile_writer = open_writer
            self._waiting.on_role.append(lambda _: setattr(module, "_open_zipfile_writer", stock))

    def _watch_variables(self) -> None:
        stock: Any = type(os.environ)
        for name in _RANKS:
            os.environ.pop(name, None)

        def watched(method: Callable[..., Any]) -> Callable[..., Any]:
            def wrapper(environ: object, key: Any, *value: Any) -> Any:
                if (os.fsdecode(key) if isinstance(key, bytes) else key) in _RANKS:
                    self._meet_unless_harmless(READS_ITS_RANK)
                return method(environ, key, *value)

            return wrapper

        def iterate(environ: object) -> Iterator[str]:
            self._meet_unless_harmless("reads all of its variables")
            return iter(stock.__iter__(environ))

        def restore(role: Role) -> None:
            os.environ.update({name: role.variables[name] for name in _RANKS})
            os.environ.__class__ = os.environb.__class__ = stock
            import_hook.after(_TORCHMETRICS_RANK, lambda m: vars(m.rank_zero_only).update(rank=role.local_rank))

        methods = {name: watched(getattr(stock, name)) for name in ("__getitem__", "__setitem__", "__delitem__")}
        watching: Any = type(stock.__name__, (stock,), methods | {"__iter__": iterate})
        os.environ.__class__ = os.environb.__class__ = watching
        self._waiting.on_role.append(restore)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event in _MADE_PATH:
            self._make(arguments[_MADE_PATH[event]])
        if event == "open" and not isinstance(arguments[0], int):
            self._open(arguments[0], arguments[2])
        elif event in _CHANGED_PATHS:
            paths = [path for path in arguments[: _CHANGED_PATHS[event]] if not isinstance(path, int)]
            for path in paths:
                self._note_if_new(path)
                self._change(path)
        elif event in _STARTS_A_PROCESS or (event == "import" and arguments[0] in _IMPORTED_TO_START_ONE):
            self._meet_unless_harmless("starts a process")
        elif event in ("fcntl.flock", "fcntl.lockf") or (event == "fcntl.fcntl" and arguments[1] in _LOCK_COMMANDS):
            meet(self._waiting, "takes a lock")
        elif event == "sqlite3.connect" and arguments[0] != ":memory:":  # Its locks are taken in native code.
            meet(self._waiting, "opens a database")
        elif event == "socket.connect" and _is_tcp(arguments[0]):
            meet(self._waiting, "opens a connection")

    def _open(self, path: Any, flags: int) -> None:
        if flags & os.O_CREAT:
            self._make(path, is_exclusive=bool(flags & os.O_EXCL))
        if flags & os.O_ACCMODE != os.O_RDONLY and not flags & (os.O_APPEND | os.O_EXCL) and os.path.isfile(path):
            self._change(path)

    def _make(self, path: Any, *, is_exclusive: bool = False) -> None:
        if (is_exclusive or _NAMED_LIKE_A_LOCK.search(_absolute(path))) and not _is_bytecode(path):
            self._meet_unless_harmless("takes a lock")
        self._note_if_new(path)

    def _note_if_new(self, path: Any) -> None:
        if not os.path.lexists(path):
            self._own_paths.add(_absolute(path))

    def _change(self, path: Any) -> None:
        if _absolute(path) not in self._own_paths and not _is_bytecode(path):
            meet(self._waiting, f"changes {os.fsdecode(path)}")


class _RankZeroOnly:
    """Stands in for that function, whose attribute `rank` could not be watched. Modules keep it for good."""

    def __init__(self, stock: Callable[..., Any]) -> None:
        functools.update_wrapper(self, stock)
        self._stock = stock

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stock(*args, **kwargs)

    def __reduce__(self) -> str:
        """By name, as the function is pickled and copied."""
        return self._stock.__qualname__


class _WatchedRankZeroOnly(_RankZeroOnly):
    def __init__(self, stock: Callable[..., Any], on_use: Callable[[], None]) -> None:
        super().__init__(stock)
        self._on_use = on_use

    def stop_watching(self) -> None:
        self.__class__ = _RankZeroOnly  # type: ignore[assignment]
        del self._on_use

    @property
    def rank(self) -> Any:
        self._on_use()
        return vars(self).get("rank", 1)  # Between calls, it is 0 in no replica.

    @rank.setter
    def rank(self, rank: Any) -> None:
        self._on_use()
        vars(self)["rank"] = rank


def _is_tcp(connection: socket.socket) -> bool:
    return connection.family in (socket.AF_INET, socket.AF_INET6) and connection.type == socket.SOCK_STREAM


def _is_bytecode(path: Any) -> bool:
    """With a `pycache_prefix`, only the name shows it."""
    return re.search(r"__pycache__|\.pyc(\.\d+)?$", _absolute(path)) is not None


def _absolute(path: Any) -> str:
    return os.path.abspath(os.fsdecode(path))
