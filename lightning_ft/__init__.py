"""Fault-tolerant data-parallel training for PyTorch Lightning."""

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
from lightning_ft.plugin.callbacks.fault_injector import Fault, FaultInjector
from lightning_ft.plugin.callbacks.snapshot import Snapshot, latest_snapshot
from lightning_ft.plugin.guarded_ddp import GuardedDDPStrategy
from lightning_ft.plugin.namespaces import explain_strategy_names
from lightning_ft.plugin.strategy import FaultTolerantStrategy
from lightning_ft.transport.pre_barrier import pre_barrier

explain_strategy_names(FaultTolerantStrategy.strategy_name, GuardedDDPStrategy.strategy_name)

__all__ = [
    "CollectiveMismatch",
    "ConfigurationError",
    "Fault",
    "FaultInjector",
    "FaultToleranceError",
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
