"""The only package that imports Lightning. Importing it registers the strategies' names."""

from lightning_ft.plugin.callbacks.fault_injector import Fault, FaultInjector
from lightning_ft.plugin.callbacks.snapshot import Snapshot, latest_snapshot
from lightning_ft.plugin.guarded_ddp import GuardedDDPStrategy
from lightning_ft.plugin.rehearsal.guards import install_if_rehearsed
from lightning_ft.plugin.strategy import FaultTolerantStrategy

__all__ = ["Fault", "FaultInjector", "FaultTolerantStrategy", "GuardedDDPStrategy", "Snapshot", "latest_snapshot"]

install_if_rehearsed()
