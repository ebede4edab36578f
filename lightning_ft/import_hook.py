"""All that we add to Python's imports, since importing this package loads neither Lightning nor torch.

`import lightning_ft` is enough for `strategy="fault_tolerant"`, in whichever order the imports come. The plugin has a
twin for `pytorch_lightning`. And stored files find our classes where they were: a checkpoint names them if its
hyperparameters hold a callback, logger or metric.
"""

import builtins
import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

OLD_NAME = "pytorch_lightning"
PLUGIN, TWIN = "lightning_ft.plugin", "lightning_ft.plugin_twin"
_IN_THE_TWIN = {
    f"{PLUGIN}.callbacks": f"{PLUGIN}.callbacks",
    f"{PLUGIN}.namespaces": f"{PLUGIN}.namespaces",
    PLUGIN: TWIN,
    "lightning.pytorch": OLD_NAME,
    "lightning.fabric": "lightning_fabric",
    "lightning": OLD_NAME,
}
"""What its imports mean. The first that fits counts."""

MOVED = {
    "strategy": "plugin.strategy",
    "guarded_ddp": "plugin.guarded_ddp",
    "callbacks": "plugin.callbacks",
    "callbacks.fault_injector": "plugin.callbacks.fault_injector",
    "callbacks.snapshot": "plugin.callbacks.snapshot",
    "collectives": "transport",
    "collectives.pre_barrier": "transport.pre_barrier",
    "snapshots.s3": "snapshots.remote",
    "loop": "plugin",
    "loop.metric_states": "plugin.metrics.torchmetrics_states",
    "loop.duties": "plugin.failover",
    "loop.duties.csv_log": "plugin.failover.csv_log",
    "loop.duties.intercept": "plugin.patches",
}


class _ImportHook(MetaPathFinder, Loader):
    """Finds the twin's modules and the old names, and loads the latter."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if f"{name}.".startswith(f"{TWIN}."):
            path_ = Path(__file__).parent.joinpath("plugin", *name.split(".")[2:])
            file = path_ / "__init__.py" if path_.is_dir() else path_.with_suffix(".py")
            return spec_from_file_location(name, file, loader=_TwinLoader(name, str(file))) if file.exists() else None
        package, _, module = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "lightning_ft" and module in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        moved = load(MOVED[module.__name__.partition(".")[2]])
        vars(module).update({name: value for name, value in vars(moved).items() if not name.startswith("__")})


class _TwinLoader(SourceFileLoader):
    """Runs a module of the plugin with imports of its own."""

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = vars(builtins) | {"__import__": _import_in_twin}
        super().exec_module(module)


def _import_in_twin(name: str, *args: Any, **kwargs: Any) -> ModuleType:
    start = next((start for start in _IN_THE_TWIN if f"{name}.".startswith(f"{start}.")), None)
    return builtins.__import__(_IN_THE_TWIN[start] + name.removeprefix(start) if start else name, *args, **kwargs)


class _Follower(MetaPathFinder):
    """Has an action follow the import of one module."""

    def __init__(self, name: str, action: Callable[[ModuleType], object]) -> None:
        self._name, self._action = name, action
        self._is_searching = False  # Python holds the lock of the module that is looked for.

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name:  # The loader may serve other modules too.
                    self._action(module)

            spec.loader.exec_module = exec_module
        return spec


def after(name: str, action: Callable[[ModuleType], object]) -> None:
    """Calls `action` with that module: now if it is loaded, or else as soon as the program imports it."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Follower(name, action))


def load(module: str) -> ModuleType:
    if module.startswith("plugin"):
        import_module("lightning")  # First, as in the hook, or two threads could each hold the other's lock.
    return import_module(f"lightning_ft.{module}")


def install() -> None:
    sys.meta_path[:] = [_ImportHook(), *(finder for finder in sys.meta_path if type(finder).__module__ != __name__)]
    for name in ("lightning", OLD_NAME):
        after(name, lambda _: load("plugin"))
