"""The records that the coordinator holds."""

import json
from dataclasses import asdict, dataclass
from typing import NamedTuple


class Seat(NamedTuple):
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


@dataclass(frozen=True)
class Standing:
    """What a supervisor knows about one of its slots."""

    seat: Seat
    alive: bool
    replaceable: bool
    report: Report | None = None

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "Standing":
        fields = json.loads(text)
        report = fields["report"] and Report(**fields["report"])
        return cls(Seat(*fields["seat"]), fields["alive"], fields["replaceable"], report)


@dataclass(frozen=True)
class View:
    """The replicas that work together until one is lost or admitted."""

    number: int
    generation: int
    """How often the run has lost all its replicas."""
    seats: tuple[Seat, ...]
    """Ordered by slot; the index is the rank in the view's process group."""
    joiners: tuple[int, ...]
    """The slots that have to be healed first."""
    leader: int
    owners: tuple[int, ...]
    """For each shard, the slot that computes it."""

    @property
    def slots(self) -> list[int]:
        return [seat.slot for seat in self.seats]

    def rank_of(self, slot: int) -> int:
        return self.slots.index(slot)

    def shards_of(self, slot: int) -> list[int]:
        return [shard for shard, owner in enumerate(self.owners) if owner == slot]

    @property
    def store_prefix(self) -> str:
        return f"group/{self.number}"

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> "View":
        fields = json.loads(text)
        seats = tuple(Seat(*seat) for seat in fields["seats"])
        joiners, owners = tuple(fields["joiners"]), tuple(fields["owners"])
        return cls(fields["number"], fields["generation"], seats, joiners, fields["leader"], owners)
