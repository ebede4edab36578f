"""What opening a pickle would do, found by opening it with a symbol in the place of everything that it names."""

import _compat_pickle
import array
import gc
import io
import pickle
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lightning_ft.attributes.walk import SCALARS

_LONG = 256
_CONTAINERS = frozenset({dict, list, tuple})
_DEEPEST_TABLE = 3
_CALLS_ITS_FIRST_ARGUMENT = "torch._tensor:_rebuild_from_type_v2"
_CALL_THEIR_SECOND_ARGUMENT = "numpy.random._pickle:"


class Need(NamedTuple):
    """One thing that a pickle does with a class or a function."""

    use: str
    """To `hold` it as a value, `call` it, make a `blank` instance, `fill` an instance with items, or `alter` it."""
    name: str
    """As in `module:Outer.Inner`."""


def needs_of_pickle(data: bytes) -> set[Need]:
    """Imports nothing, and calls nothing that the pickle names."""
    return _DryRun(data).needs()


def outline_of(path: str) -> Any:
    """What `torch.save` has written to the file, with symbols for its tensors and objects."""
    return _DryRun(torch._C.PyTorchFileReader(path).get_record("data.pkl")).load()


def needs_of_value(value: object, *, without: tuple[type, ...] = (), most_objects: float = float("inf")) -> set[Need]:
    """Those of the pickle that `torch.save` would write. It raises what that would."""
    buffer = io.BytesIO()
    _WithoutBulk(buffer, without, most_objects).dump(value)
    return needs_of_pickle(buffer.getvalue())


class _WithoutBulk(pickle.Pickler):
    def __init__(self, file: io.BytesIO, without: tuple[type, ...], most_objects: float) -> None:
        super().__init__(file, protocol=torch.serialization.DEFAULT_PROTOCOL)
        self._without, self._room = (*without, torch.TypedStorage, torch.UntypedStorage), most_objects

    def persistent_id(self, item: Any) -> int | None:
        self._room -= 1
        if self._room < 0:
            raise pickle.PicklingError("it is too large")
        kind = type(item)
        if kind in (Tensor, torch.nn.Parameter):
            is_bulk = not vars(item)
        elif kind is np.ndarray:
            is_bulk = item.size > _LONG and not item.dtype.hasobject
        elif kind in (str, bytes, bytearray):
            is_bulk = len(item) > _LONG
        elif kind in _CONTAINERS and self._room == float("inf"):
            is_bulk = len(item) > _LONG and _is_table(item)
        elif kind is list:
            is_bulk = len(item) > _LONG and SCALARS.issuperset(map(type, item))
        else:
            is_bulk = issubclass(kind, self._without)
        return 0 if is_bulk else None

    def reducer_override(self, item: Any) -> Any:
        """A corner of an array needs the same classes. All of a mapped file would be read into memory, and copied."""
        if isinstance(item, np.ndarray) and item.size > _LONG and not item.dtype.hasobject:
            item = item[(slice(1),) * item.ndim]
        elif type(item) is array.array:
            item = item[:1]
        else:
            return NotImplemented
        return item.__reduce_ex__(torch.serialization.DEFAULT_PROTOCOL)


def _is_table(container: object) -> bool:
    """Whether it is plain data throughout, as a vocabulary or a history is. A dry run of that would take seconds."""
    rows = [container]
    for _ in range(_DEEPEST_TABLE):
        cells = gc.get_referents(*rows)
        kinds = set(map(type, cells)) - SCALARS
        if not kinds or not kinds <= _CONTAINERS:
            return not kinds
        rows = list({id(cell): cell for cell in cells if type(cell) in _CONTAINERS}.values())
    return False


class _DryRun(pickle._Unpickler):
    """Python's own version, since the one in C would allocate as much memory as a damaged index asks for."""

    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._found: set[Need] = set()
        self._unused: set[str] = set()
        self._kept: list[object] = []

    def needs(self) -> set[Need]:
        self.keep([self.load()])
        seen: dict[int, object] = {}  # It holds each, or else a later one could have the same id.
        while self._kept:
            item = self._kept.pop()
            if isinstance(item, _Symbol) and not item.is_instance:
                self.note("hold", item.name)
            elif isinstance(item, list | tuple | set | frozenset | dict) and id(item) not in seen:
                seen[id(item)] = item
                self.keep([*item, *item.values()] if isinstance(item, dict) else item)
        # Looking a name up imports its module.
        return self._found | {Need("hold", name) for name in self._unused}

    def find_class(self, module: str, name: str) -> "_Symbol":
        if self.proto < 3:  # type: ignore[attr-defined]
            renamed = _compat_pickle.IMPORT_MAPPING.get(module, module), name
            module, name = _compat_pickle.NAME_MAPPING.get((module, name), renamed)
        return self.symbol(f"{module}:{name}")

    def persistent_load(self, pid: Any) -> "_Symbol":
        self.keep([pid])
        return _Symbol(self, "torch:Storage", is_instance=True)

    def symbol(self, name: str, *made_of: "_Symbol") -> "_Symbol":
        self._unused -= {each.name for each in made_of}
        self._unused.add(name)
        return _Symbol(self, name)

    def note(self, use: str, name: str) -> None:
        self._found.add(Need(use, name))
        self._unused.discard(name)

    def keep(self, values: Iterable[object]) -> None:
        self._kept.extend(value for value in values if type(value) not in SCALARS)


class _Symbol:
    """A class or a function, or an instance of what it names. It notes what the unpickler does with it."""

    def __init__(self, run: _DryRun, name: str, *, is_instance: bool = False) -> None:
        self.name, self.is_instance = name, is_instance
        self._run = run
        self._is_open = is_instance
        """An instance gets its items, and then its state. More would find methods that the state has planted."""
        vars(self).update(__new__=lambda _, *args, **kwargs: self._make("blank", [args, kwargs]))

    def __call__(self, *args: Any) -> "_Symbol":
        run = self._run
        # These reach anything at all, so what counts is what they are asked for.
        match self._title, args:
            case "builtins:getattr", (_Symbol() as owner, str(attribute)):
                return run.symbol(f"{owner._title}.{attribute}", self, owner)
            case "_operator:getitem", (_Symbol() as generic, parameters) if generic._title.startswith("typing:"):
                run.keep([generic, parameters])
                return run.symbol("typing:Any", self)
            case "builtins:type", (None,):
                return run.symbol("builtins:NoneType", self)
        if self.name == _CALLS_ITS_FIRST_ARGUMENT:
            args[0](*args[2])
        if self.name.startswith(_CALL_THEIR_SECOND_ARGUMENT) and args[1:]:
            args[1](args[0])
        return self._make("call", args)

    def __setstate__(self, state: object) -> None:
        if not self._is_open:
            self._run.note("alter", self._title)
        self._is_open = False
        self._run.keep([state])

    def extend(self, items: Iterable[object]) -> None:
        self._run.note("fill" if self._is_open else "alter", self.name)
        self._run.keep(items)

    def append(self, *items: object) -> None:
        self.extend(items)

    add = __setitem__ = append

    @property
    def _title(self) -> str:
        return f"{self.name}()" if self.is_instance else self.name

    def _make(self, use: str, arguments: Iterable[object]) -> "_Symbol":
        self._run.note(use, self._title)
        self._run.keep(arguments)
        return _Symbol(self._run, self._title, is_instance=True)
