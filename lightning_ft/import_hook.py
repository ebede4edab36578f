"""Keeps two promises of earlier releases, though importing this package loads neither Lightning nor torch.

`import lightning_ft` is enough for `strategy="fault_tolerant"`, in whichever order the imports come. And stored files
find our classes where they were: a checkpoint names them if its hyperparameters hold a callback, logger or metric.
"""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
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

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name == "lightning":
            return self._lightning_and_then_the_plugin(path)
        package, _, module = name.partition(".")
        is_moved = package == "lightning_ft" and module in _MOVED
        return ModuleSpec(name, self, is_package=True) if is_moved else None

    def exec_module(self, module: ModuleType) -> None:
        moved = import_module(f"lightning_ft.{_MOVED[module.__name__.partition('.')[2]]}")
        vars(module).update({name: value for name, value in vars(moved).items() if not name.startswith("__")})

    def _lightning_and_then_the_plugin(self, path: Sequence[str] | None) -> ModuleSpec | None:
        others = (finder.find_spec("lightning", path) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                import_module("lightning_ft.plugin")

            loader.exec_module = exec_module
        return spec


def install() -> None:
    if not any(isinstance(finder, _ImportHook) for finder in sys.meta_path):
        sys.meta_path.insert(0, _ImportHook())
    if {"lightning", "pytorch_lightning"} & sys.modules.keys():
        import_module("lightning_ft.plugin.namespaces").explain_strategy_names("fault_tolerant", "guarded_ddp")
