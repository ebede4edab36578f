"""Keeps two promises of earlier releases, though importing this package loads neither Lightning nor torch.

`import lightning_ft` is enough for `strategy="fault_tolerant"`, in whichever order the imports come. And stored files
find our classes where they were: a checkpoint names them if its hyperparameters hold a callback, logger or metric.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any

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
    """A finder for `sys.meta_path`, and the loader of the old names."""

    _is_searching = False  # Python holds the lock of the module that is looked for.

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == "lightning" and not self._is_searching:
            return self._lightning_and_then_the_plugin()
        package, _, module = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "lightning_ft" and module in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        moved = load(MOVED[module.__name__.partition(".")[2]])
        vars(module).update({name: value for name, value in vars(moved).items() if not name.startswith("__")})

    def _lightning_and_then_the_plugin(self) -> ModuleSpec | None:
        self._is_searching = True
        try:
            spec: Any = find_spec("lightning")
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == "lightning":  # The loader may serve other modules too.
                    load("plugin")

            spec.loader.exec_module = exec_module
        return spec


def load(module: str) -> ModuleType:
    if module.startswith("plugin"):
        import_module("lightning")  # First, as in the hook, or two threads could each hold the other's lock.
    return import_module(f"lightning_ft.{module}")


def install() -> None:
    sys.meta_path[:] = [_ImportHook(), *(finder for finder in sys.meta_path if type(finder).__module__ != __name__)]
    if {"lightning", "pytorch_lightning"} & sys.modules.keys():
        load("plugin.namespaces").explain_strategy_names("fault_tolerant", "guarded_ddp")
