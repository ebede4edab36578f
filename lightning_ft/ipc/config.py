"""What a supervisor gives a replica when it starts it."""

from msgspec import Struct

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.events import EventLog
from lightning_ft.membership.records import Start
from lightning_ft.membership.views import ReplicaId
from lightning_ft.settings import Settings
from lightning_ft.snapshots import Entry, SnapshotFolder


class Restart(Struct, frozen=True):
    """Where a generation begins after every replica was lost."""

    checkpoint: str | None
    """None: wherever the first generation began."""
    step: int
    snapshot_generation: int = 0
    tiebreak: tuple[int, ...] = ()
    """Tells different files of one step and generation apart."""

    @classmethod
    def at(cls, entry: Entry) -> "Restart":
        return cls(str(entry.path), entry.step, entry.generation, (entry.label.revision, int(entry.checksum[:15], 16)))

    @classmethod
    def find(cls, folder: SnapshotFolder | None, start: Start) -> "Restart":
        # Only this call's snapshots: an earlier fit of the same trainer had other optimizers.
        entry = folder.latest(start.snapshot_run, start.snapshot_generation) if folder and start.snapshot_run else None
        if folder and entry:
            # After the search. A job that has resumed from this one's snapshot writes under the same run's name.
            folder.check_lease()
        return cls.at(entry) if entry else cls(None, start.step)

    @property
    def recency(self) -> tuple[int, ...]:
        """The highest among the machines is the one that counts."""
        return self.step, self.snapshot_generation, *self.tiebreak


class ReplicaConfig(Struct, frozen=True):
    """Who a replica is, and how it gets the run's state."""

    id: ReplicaId
    settings: Settings
    address: str
    key: bytes | None
    """Signs messages between replicas. Without one, they may hold plain data only."""
    events: EventLog
    setup: bytes | Endpoint | None
    """The set-up record for a joiner, or where to get them. None for a founder: one of the first view."""
    restart: Restart | None
