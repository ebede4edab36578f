"""Views, and what is known of the replicas from which the next one is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from lightning_ft.coordinator.url import Endpoint

Patience = Literal["none", "siblings", "replacements", "all"]
"""Whom a view between two steps waits for: nobody; for a while, the slots that broken replicas lack, or all missing
ones; or all of them, or the run stops.
"""


class ReplicaId(NamedTuple):
    """A replica's identity, never reused: the slot, and how many replicas held that slot before it."""

    slot: int
    incarnation: int


@dataclass(frozen=True)
class Report:
    """A replica's request for a new view. It takes part in no round until it gets one."""

    after_view: int
    """The last view that it was given, or -1."""
    healed: bool
    """Whether it holds the run's state. Founders do from the start, joiners once their copy is verified."""
    rounds: int
    """How many rounds it has completed."""
    admitting: bool
    """Whether it stands between two steps, where state can be handed to a joiner."""
    patience: Patience = "none"


@dataclass(frozen=True)
class SlotStatus:
    """What a supervisor knows about one of its slots."""

    id: ReplicaId
    alive: bool
    replaceable: bool
    report: Report | None = None
    last_loss: str = ""
    """What became of the slot's last replica."""
    keeps_failing: bool = False
    """Whether several in a row were lost before they got a view."""
    seems_faulty: bool = False
    """Whether the last was lost to an error that may be its device's, and not to a signal or the program."""

    @property
    def is_given_up(self) -> bool:
        return not (self.alive or self.replaceable)


@dataclass(frozen=True)
class View:
    """The replicas that work together until one is lost or admitted."""

    number: int
    generation: int
    """How often the run has lost all its replicas."""
    members: tuple[ReplicaId, ...]
    """Ordered by slot; the index is the rank in the view's process group."""
    joiners: tuple[int, ...]
    """The slots that have to be healed first."""
    leader: int
    owners: tuple[int, ...]
    """For each shard, the slot that computes it."""
    store: Endpoint = ("", 0)
    """Where its process group meets: at the leader's supervisor, so that no coordinator carries that traffic."""
    lineage: str = ""
    """Each numbers its views from 0, and a store may outlive one."""
    lost_at_step: int = -1
    """Where the generation before this one ended."""

    @property
    def slots(self) -> list[int]:
        return [replica.slot for replica in self.members]

    def rank_of(self, slot: int) -> int:
        return self.slots.index(slot)

    def shards_of(self, slot: int) -> list[int]:
        return [shard for shard, owner in enumerate(self.owners) if owner == slot]

    @property
    def store_prefix(self) -> str:
        return f"group/{self.lineage}/{self.number}"


Statuses = Sequence[SlotStatus]
"""One for each slot, in order."""
