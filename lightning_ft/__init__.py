"""Fault-tolerant data-parallel training for PyTorch Lightning."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lightning_ft import import_hook
from lightning_ft.errors import (
    CollectiveMismatch,
    ConfigurationError,
    FaultToleranceError,
    InitMismatch,
    PreBarrierTimeout,
    QuorumTimeout,
    ReplicaFailed,
    ReplicasDiverged,
    SnapshotError,
)

if TYPE_CHECKING:
    from lightning_ft.plugin.callbacks.fault_injector import Fault, FaultInjector
    from lightning_ft.plugin.callbacks.snapshot import Snapshot, latest_snapshot
    from lightning_ft.plugin.guarded_ddp import GuardedDDPStrategy
    from lightning_ft.plugin.model_parallel import FaultTolerantModelParallelStrategy
    from lightning_ft.plugin.strategy import FaultTolerantStrategy
    from lightning_ft.transport.pre_barrier import pre_barrier

__all__ = [
    "CollectiveMismatch",
    "ConfigurationError",
    "Fault",
    "FaultInjector",
    "FaultToleranceError",
    "FaultTolerantModelParallelStrategy",
    "FaultTolerantStrategy",
    "GuardedDDPStrategy",
    "InitMismatch",
    "PreBarrierTimeout",
    "QuorumTimeout",
    "ReplicaFailed",
    "ReplicasDiverged",
    "Snapshot",
    "SnapshotError",
    "latest_snapshot",
    "pre_barrier",
]


def __getattr__(name: str) -> Any:
    """These are imported when they are first used, so that the command line loads no torch."""
    if name in import_hook.MOVED:
        return import_module(f"{__name__}.{name}")
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_hook.load("transport.pre_barrier" if name == "pre_barrier" else "plugin"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


import_hook.install()
