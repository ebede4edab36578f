"""The only package that imports Lightning. Importing it registers the strategies' names."""

from importlib import import_module
from types import ModuleType

from lightning_ft import import_hook
from lightning_ft.plugin.callbacks.fault_injector import Fault, FaultInjector
from lightning_ft.plugin.callbacks.snapshot import Snapshot, latest_snapshot
from lightning_ft.plugin.guarded_ddp import GuardedDDPStrategy
from lightning_ft.plugin.model_parallel import FaultTolerantModelParallelStrategy
from lightning_ft.plugin.namespaces import NEW_NAME, register
from lightning_ft.plugin.rehearsal.guards import install_if_rehearsed
from lightning_ft.plugin.strategy import FaultTolerantStrategy
from lightning_ft.rehearsal.stage import Stage

__all__ = [
    "Fault",
    "FaultInjector",
    "FaultTolerantModelParallelStrategy",
    "FaultTolerantStrategy",
    "GuardedDDPStrategy",
    "Snapshot",
    "latest_snapshot",
]

_BY_NAME: dict[str, type] = {
    FaultTolerantStrategy.strategy_name: FaultTolerantStrategy,
    "ddp_fault_tolerant": FaultTolerantStrategy,  # Some libraries look for "ddp" in the name.
    FaultTolerantModelParallelStrategy.strategy_name: FaultTolerantModelParallelStrategy,
    GuardedDDPStrategy.strategy_name: GuardedDDPStrategy,
}


def _serve_the_old_name(_: ModuleType) -> None:
    register(import_hook.OLD_NAME, _BY_NAME, [Snapshot, FaultInjector])
    if Stage.of_this_process():
        import_module(import_hook.TWIN)


install_if_rehearsed()
if __name__ == import_hook.PLUGIN:
    register(NEW_NAME, _BY_NAME)
    import_hook.after(import_hook.OLD_NAME, _serve_the_old_name)
