"""What a supervisor gives a replica when it starts it."""

from dataclasses import dataclass

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.events import EventLog
from lightning_ft.membership.views import ReplicaId
from lightning_ft.settings import Settings


@dataclass(frozen=True)
class Restart:
    """Where a generation begins after every replica was lost."""

    checkpoint: str | None
    """None: wherever the first generation began."""
    step: int
    snapshot_generation: int = 0
    tiebreak: tuple[int, ...] = ()
    """Tells different files of one step and generation apart."""

    @property
    def recency(self) -> tuple[int, ...]:
        """The highest among the machines is the one that counts."""
        return self.step, self.snapshot_generation, *self.tiebreak


@dataclass(frozen=True)
class ReplicaConfig:
    """Who a replica is, and how it gets the run's state."""

    replica_id: ReplicaId
    settings: Settings
    address: str
    key: bytes | None
    """Signs messages between replicas. Without one, they may hold plain data only."""
    events: EventLog
    setup: bytes | Endpoint | None
    """The set-up record for a joiner, or where to get them. None for a founder: one of the first view."""
    restart: Restart | None
