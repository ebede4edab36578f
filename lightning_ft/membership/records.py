"""What a run keeps in its coordinator: a `State` with its latest `Change`s, each `Machine`, and a `ControllerRecord`.

"Machine" means one supervisor and its replicas. Under torchrun or SLURM, a computer has one for each task.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.membership.views import ReplicaId, SlotStatus, View

Outcome = Literal["completed", "stopped", "failed"]
LOST_DEVICE = "the loss of a device"
"""Besides signals, what a machine may leave or a run stop on."""


class RunSpec(Struct, frozen=True):
    """What all machines of a run must have in common."""

    size: int
    block_size: int
    """How many slots each machine has."""
    call: int
    """How often the program has called `fit`, `validate`, `test` or `predict` before."""
    fitting: bool
    can_restart: bool
    """Whether the work can go on after the loss of all replicas."""
    options: tuple[tuple[str, str], ...] = ()
    """Arguments that would send replicas down different paths, by name."""
    workers: int = 1
    """How many slots make a replica."""

    @property
    def blocks(self) -> range:
        return range(self.size // self.block_size)

    @property
    def annexes(self) -> range:
        """For each block a second one, in which a spare runs the slots that the first one's machine has given up."""
        return range(len(self.blocks), 2 * len(self.blocks))

    @property
    def takes_snapshots(self) -> bool:
        return self.fitting and self.can_restart

    @property
    def guarded_parts(self) -> int:
        """Into how many parts the state falls whose last holders are waited for, however silent, for `quorum_timeout`.

        A single replica has none but last holders. If it can start again, it does so without that wait.
        """
        return 1 if self.workers == self.size and self.can_restart else self.workers

    def slots_of(self, block: int) -> range:
        first = block * self.block_size % self.size
        return range(first, first + self.block_size)

    def twin_of(self, block: int) -> int:
        """A block's annex, or an annex's block."""
        return (block + len(self.blocks)) % self.annexes.stop


class Host(Struct, frozen=True):
    """A supervisor's identity and addresses."""

    id: str
    """Of one supervisor in one call. It is never reused."""
    name: str
    address: str
    store_port: int
    probe_port: int

    @property
    def store(self) -> Endpoint:
        return self.address, self.store_port


class Start(Struct, frozen=True):
    """How a generation's set-up ended."""

    step: int
    snapshot_run: str | None = None
    snapshot_generation: int = 0


class Location(NamedTuple):
    """What a replica was computing."""

    step: int
    evaluating: bool
    batch: int
    shard: int

    def __str__(self) -> str:
        phase = "evaluation" if self.evaluating else "training"
        return f"step {self.step} ({phase} batch {self.batch} of shard {self.shard})"


class Failure(Struct, frozen=True):
    """An exception, crash or stall of a replica that held the state."""

    id: str
    slot: int
    location: Location
    cause: str
    traceback: str | None = None
    """None for a crash or a stall."""
    origin: str | None = None
    """The exception's type and line; None if it says nothing about the user's code."""
    fatal: bool = False
    """Whether any replacement would fail alike."""
    led: bool = False
    is_past_training: bool = False

    @property
    def error(self) -> str:
        """The name of an exception's class."""
        return self.cause.partition(":")[0]


class Retirement(Struct, frozen=True):
    """The loss after which a machine has given a slot up."""

    id: ReplicaId
    host: str
    cause: str


class Saved(Struct, frozen=True):
    """What has come of asking a replica to save on its own."""

    step: int
    """-1 if it has saved nothing."""
    problem: str = ""
    is_partial: bool = False
    """Whether a worker has done its part, and lacks only its siblings'. Their answers say why."""

    @property
    def merit(self) -> tuple[int, bool, bool]:
        return self.step, bool(self.problem), not self.is_partial


class Offer(Struct, frozen=True):
    """What a machine can do about the last snapshot of a run that is ending."""

    step: int
    """The latest that its replicas hold, or -1."""
    is_over: bool = False
    """Whether it has tried."""
    saved: Saved | None = None


class Ending(Struct, frozen=True):
    """How a run ends, on every machine."""

    outcome: Outcome
    message: str = ""
    """For a stop, what asked for it."""
    error: str = ""
    """The name of the class to raise."""
    resumable: bool = False
    failure: str | None = None
    """The id of a `Failure`, whose own machine raises the original exception."""
    finishers: tuple[str, ...] = ()
    """The machines that have the result. The first is global rank zero from now on."""
    saved: Saved | None = None
    held_step: int = -1
    """The latest that a machine has offered to save."""


def stamp_of(lineage: str, version: int) -> str:
    return f"{lineage}.{version}"


class State(Struct, frozen=True):
    """Replaced only by compare-and-set, so that each has one successor."""

    lineage: str
    """Names one history, from a roll call to the end of the run or the loss of every machine."""
    spec: RunSpec
    needed: int
    """How many slots the roll call needs."""
    succeeds: str | None = None
    inherited: Ending | None = None
    """How the lineage that it succeeds ended, for a machine that was slow to read that."""
    earlier: tuple[RunSpec, ...] = ()
    """The program's first calls, which tell the same command from another under the same name."""
    version: int = 0
    generation: int = 0
    next_view: int = 0
    called: tuple[str, ...] = ()
    """The machines whose records complete the roll call. Each has yet to answer, since a record outlives its writer."""
    view: View | None = None
    hosts: dict[int, Host] = {}
    """The view's machines, by block."""
    incarnations: dict[int, int] = {}
    """By slot, the highest above 0 that has been in a view, or the last before the slot was given up."""
    losses: dict[int, str] = {}
    """By slot, why members of the view before are not in this one."""
    interrupted: bool = False
    joiners_waiting: bool = False
    absent: tuple[int, ...] = ()
    """The view's blocks that the next will go without."""
    vacant: dict[int, str] = {}
    """The blocks that a spare may take, each with the id of the machine that has left it."""
    keepers: tuple[int, ...] = ()
    """Up to two blocks where a responsive replica holds the state."""
    awaited: tuple[int, ...] = ()
    """The blocks that are `paused`, while another, which keeps the state and is not, waits."""
    unheard: bool = False
    """Whether all of the view's machines are silent. They may be training on, out of the coordinator's reach."""
    too_few: bool = False
    latecomers: tuple[int, ...] = ()
    """Blocks that answered the roll call with an older checkpoint. The first step waits until they are healed."""
    first_start: Start | None = None
    start: Start | None = None
    setup_at: Endpoint | None = None
    """A store that has the set-up record, which a joiner needs."""
    lost_at_step: int = -1
    """Where the generation before this one ended."""
    furthest_step: int = -1
    fruitless_generations: int = 0
    stop: Ending | None = None
    """How the run will end, at the next step boundary."""
    ending: Ending | None = None
    pending: Ending | None = None
    """How it will end, once the last committed step is saved. No view comes after this."""
    savers: tuple[str, ...] = ()
    """The machines that have been asked to save it, in turn."""
    heirs_coming: bool = False
    """Whether a replacement is worth waiting for, if all who hold the state have had SIGTERM."""
    departing: tuple[int, ...] = ()
    """The blocks that are known to be leaving, and are therefore not among `keepers`."""
    lent: tuple[int, ...] = ()
    """The slots that are to be run in annexes."""
    guests: tuple[int, ...] = ()
    """The view's members that do run there. A slot may move on while its dead member is still in the view."""
    annexes: tuple[int, ...] = ()
    """Those that have ever been in use. The records of the others are not read."""
    wanted: tuple[int, ...] = ()
    """The slots that are given up, and that a spare is asked to take."""
    openings: dict[int, str] = {}
    """The blocks where it may do so, each with the id of a machine there that can run nothing, if any."""
    unclaimed: dict[int, Retirement] = {}
    """The slots among those for which none has come in time."""
    leavers: tuple[str, ...] = ()
    """The machines that are to leave for that reason."""
    is_short: bool = False
    """Whether founders' devices failed during set-up. The first step waits until there are `needed` replicas."""
    kept: tuple[int, ...] = ()
    """What `keepers` are for a sharded model: for each part, up to two slots in different blocks."""

    @property
    def current_view(self) -> View | None:
        """None during a roll call."""
        return self.view if self.view and self.view.generation == self.generation else None

    @property
    def is_yet_to_train(self) -> bool:
        return self.spec.fitting and self.first_start is None

    @property
    def stamp(self) -> str:
        return stamp_of(self.lineage, self.version)

    def continues(self, earlier: "State") -> bool:
        return self.lineage == earlier.lineage and self.version >= earlier.version

    def block_for(self, slot: int) -> int:
        """Whose it is to start replicas in that slot."""
        return (slot + self.spec.size * (slot in self.lent)) // self.spec.block_size

    def block_of(self, slot: int) -> int:
        """Where the view's member in that slot was started."""
        return (slot + self.spec.size * (slot in self.guests)) // self.spec.block_size

    def slots_of(self, block: int) -> list[int]:
        return [slot for slot in self.spec.slots_of(block) if self.block_for(slot) == block]

    def includes_machine(self, block: int | None, host: Host) -> bool:
        return self.current_view is not None and block in self.hosts and self.hosts[block].id == host.id


class Machine(Struct, frozen=True, omit_defaults=True):
    """Written by its supervisor alone, at each change and each heartbeat. etcd keeps every one until it compacts."""

    host: Host
    spec: RunSpec
    lineage: str | None = None
    generation: int = 0
    view_seen: int = -1
    """The view that the fields below take into account."""
    statuses: tuple[SlotStatus, ...] = ()
    veteran: bool = False
    """Whether it has been in a view in this lineage."""
    checkpoint: tuple[int, ...] = (0, 0)
    """How recent the checkpoint is that its founders start from."""
    start: Start | None = None
    holds: bool = False
    """Whether one of its members holds the state."""
    keeps: bool = False
    """Whether such a member is responsive."""
    kept: tuple[int, ...] = ()
    """The slots of all such members, if the model is sharded."""
    stuck: bool = False
    """Whether a member has been waiting for others for a while."""
    paused: bool = False
    """Whether a member has stood still within a step for unusually long."""
    present: tuple[int, ...] = ()
    """Before the first step, the slots that are waiting for others."""
    overdue: bool = False
    """Whether one of those has waited as long as it may."""
    answered: int = -1
    """The version of the state, if that calls on machines to answer."""
    cut_from: tuple[str, ...] = ()
    refused_by: tuple[str, ...] = ()
    """The machines among `cut_from` that are up, but whose supervisor is not."""
    failures: tuple[Failure, ...] = ()
    stop: str | None = None
    leaves: bool = False
    """Whether its supervisor has been told to."""
    holders_leave: bool = False
    """Whether each of its holders has had SIGTERM."""
    has_heirs: bool = False
    """Whether it has a slot without the state, for which a replacement is up or will be started."""
    offer: Offer | None = None
    """Set once it has seen that the run is ending."""
    done: Outcome | None = None
    """Set once all its holders have passed the last round."""
    has_result: bool = False
    gone: bool = False
    stands_in: bool = False
    """Whether it has its block as a spare, and not by its rank."""
    memory: State | None = None
    """The last state that it saw, while the coordinator does not have a later one."""
    step: int = 0
    beat: int = 0

    def parts_kept(self, parts: int) -> set[int]:
        """Of a state that falls into so many."""
        return {slot % parts for slot in (self.kept if parts > 1 else range(self.keeps))}


Splice = tuple[int, int, list[Any]]
"""Where a stretch of items starts and stops, and what takes its place."""


class Change(Struct, frozen=True, array_like=True):
    """What turns a state into the next, by the names of its fields."""

    values: dict[str, Any]
    splices: dict[str, list[Splice]]
    keeps_owners: bool | None
    """Unless None, the shards are assigned anew before their splices, with or without regard to who had them."""


class ControllerRecord(Struct, frozen=True, omit_defaults=True):
    """Who decides, so that the other machines need to read only this. Safety does not depend on there being one."""

    id: str
    spec: RunSpec
    stamp: str | None
    """Of the state, if there is one."""
    beat: int
    remembers: bool
    """Whether the controller has seen a view of its run."""
    digest: bytes | None = None
    """Of the state, if that is so large that the others should read its changes instead."""


Machines = Mapping[int, Machine]
"""By block."""
