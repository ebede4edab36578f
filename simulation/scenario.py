"""What a seed stands for: a cluster, its settings and a list of faults."""

from dataclasses import dataclass, replace
from enum import Enum
from random import Random

from lightning_ft.settings import BatchPolicy, Settings
from simulation.habits import Habit, Habits, draw_habits

HEARTBEAT_TIMEOUT_S = 0.5
QUORUM_TIMEOUT_S = 2.0


class Point(Enum):
    """Where a fault can strike, besides at any moment."""

    COMPUTING = "computing a shard"
    BEFORE_COLLECTIVE = "before a collective"
    IN_COLLECTIVE = "within a collective"
    REDUCTION = "in the middle of a reduction"
    COMMITTED = "just after a commit"
    REPORTED = "just after a report"
    CONNECTING = "on getting a view"
    TRANSFER = "in the middle of a transfer"
    HEALED = "just after a heal"
    SNAPSHOT = "in the middle of a snapshot"
    FINISHING = "after the last round"
    READ = "between two reads"
    BEFORE_SWAP = "before a compare-and-set"
    BEFORE_DECISION = "before the compare-and-set of a state"
    AFTER_DECISION = "after the compare-and-set of a state"
    PLAIN_TRANSFER = "before one of the program's own transfers"
    BETWEEN_UPDATES = "between two manual updates"
    HOOKS = "in a hook"


class Kind(Enum):
    KILL_REPLICA = "replica killed"
    CRASH_REPLICA = "replica crashes"
    KILL_ALL_REPLICAS = "all replicas killed"
    KILL_HOLDERS = "all healed replicas killed"
    PAUSE_REPLICA = "replica paused"
    STALL_REPLICA = "replica stalls"
    DRIFT = "replica's weights drift"
    SIGTERM_REPLICA = "SIGTERM to a replica"
    KILL_SUPERVISOR = "supervisor killed"
    POWER_OFF = "machine loses power"
    POWER_OFF_ALL = "all machines lose power"
    PAUSE_SUPERVISOR = "supervisor paused"
    PAUSE_MACHINE = "machine paused"
    SIGTERM_SUPERVISOR = "SIGTERM to a supervisor"
    STOP_SIGNAL = "stop signal"
    DELAYS = "slow network"
    ONE_WAY_CUT = "one-way cut"
    CUT_FROM_COORDINATOR = "cut from the coordinator"
    ISOLATION = "machine cut from its peers"
    PARTITION = "partition"
    PARTIAL_COLLECTIVE = "collective completes on some"
    LOST_REPLY = "compare-and-set loses its reply"
    LATE_SWAP = "compare-and-set lands late"
    FREEZE_COORDINATOR = "coordinator frozen"
    EMPTY_COORDINATOR = "coordinator restarts empty"
    MISCOMPUTE = "replica computes wrongly"
    RAISE = "replica raises once"
    BUG = "every replica raises"
    LEADERS_BUG = "every leader raises"
    LEADERS_DIE = "every leader is killed"
    FULL_DISK = "no snapshot can be written"
    POISON = "a gradient is not finite"
    LOST_DEVICE = "a device is gone for good"
    BAD_FROM_THE_START = "a device is bad from the start"
    BAD_SPARE = "a spare's devices are bad"


STUMBLING_BLOCKS = (Point.COMPUTING, Point.COMMITTED, Point.HOOKS)
"""Where the program's own code runs, and may raise."""

OUTAGES = {
    *(Kind.PAUSE_REPLICA, Kind.PAUSE_SUPERVISOR, Kind.PAUSE_MACHINE, Kind.FREEZE_COORDINATOR),
    *(Kind.ONE_WAY_CUT, Kind.CUT_FROM_COORDINATOR, Kind.ISOLATION, Kind.PARTITION, Kind.LOST_REPLY, Kind.LATE_SWAP),
}
"""The faults that make a live process silent for a while."""


@dataclass(frozen=True)
class Fault:
    kind: Kind
    at: float
    point: Point | None
    """If set, it strikes whoever passes there next; or anyone, if nobody does for a while."""
    duration_s: float


@dataclass(frozen=True)
class Scenario:
    block_size: int
    machines: int
    spares: int
    settings: Settings
    embedded: bool
    """Whether the coordinator lives and dies with the first machine's supervisor."""
    snapshot_every: int | None
    shared_disk: bool
    seals: bool
    """Whether records really become bytes, which is slow."""
    seems_large: bool
    """Whether records are padded to the size at which machines read a state's changes."""
    skew: float
    """The fastest clock runs at up to this rate, and the slowest at its inverse."""
    timer_slack_s: float
    """A supervisor's shortest sleep. A long one saves most of the polling."""
    jitter: float
    """The chance that a process loses its turn at a `Point`."""
    step_s: float
    train_until: float
    evaluates: bool
    """Whether the program makes a second call after `fit`."""
    faults: tuple[Fault, ...]
    epoch_batches: int
    accumulates: int
    habits: Habits
    snapshot_interval_s: float | None
    validation_batches: int
    workers: int = 1
    """How many slots make a replica."""

    @property
    def size(self) -> int:
        return self.block_size * self.machines

    @property
    def replicas(self) -> int:
        return self.size // self.workers

    @property
    def validates_at(self) -> int:
        """The position before which each epoch has a validation."""
        return max(self.accumulates, 2)

    @property
    def waits_from_the_start(self) -> bool:
        policy = self.settings.batch_policy
        return policy == "wait" or self.habits.obstacle is not None or (policy == "auto" and self.workers > 1)

    @property
    def may_wait(self) -> bool:
        return self.waits_from_the_start or bool(self.habits.kinds)


_WEIGHTS = {Kind.KILL_REPLICA: 3.0, Kind.EMPTY_COORDINATOR: 2.5, Kind.POWER_OFF_ALL: 0.4, Kind.STOP_SIGNAL: 0.3}
_WEIGHTS[Kind.DRIFT] = _WEIGHTS[Kind.MISCOMPUTE] = 0.0
_WEIGHTS[Kind.LOST_DEVICE] = _WEIGHTS[Kind.BAD_FROM_THE_START] = _WEIGHTS[Kind.BAD_SPARE] = 0.0
_OF_HABITS = (Point.PLAIN_TRANSFER, Point.BETWEEN_UPDATES, Point.HOOKS)
_POINTS = (*(point for point in Point if point not in _OF_HABITS), Point.TRANSFER, Point.HEALED, Point.CONNECTING)
_THEMES = (
    (Kind.EMPTY_COORDINATOR, Kind.CUT_FROM_COORDINATOR, Kind.PAUSE_MACHINE, Kind.POWER_OFF),
    (Kind.EMPTY_COORDINATOR, Kind.PARTITION, Kind.KILL_ALL_REPLICAS, Kind.PAUSE_SUPERVISOR),
    (Kind.PAUSE_SUPERVISOR, Kind.LATE_SWAP, Kind.KILL_REPLICA),
    (Kind.PARTIAL_COLLECTIVE, Kind.KILL_REPLICA, Kind.KILL_HOLDERS),
    (Kind.BUG, Kind.LEADERS_BUG, Kind.FULL_DISK, Kind.STOP_SIGNAL, Kind.KILL_REPLICA),
    (Kind.SIGTERM_REPLICA, Kind.SIGTERM_SUPERVISOR, Kind.KILL_REPLICA, Kind.RAISE),
)
"""Kinds that are dangerous together."""
_SMALL = ((1, 2), (1, 4), (2, 1), (2, 1), (2, 2), (3, 1), (3, 1))
_MEDIUM = ((1, 8), (2, 4), (3, 2), (4, 1), (4, 2), (5, 1))
_LARGE = ((1, 16), (4, 4), (8, 1), (8, 2), (4, 8), (13, 1))
_HUGE = ((8, 8), (2, 32), (16, 4), (34, 1), (64, 1))


def draw(rng: Random) -> Scenario:
    (shapes,) = rng.choices((_SMALL, _MEDIUM, _LARGE, _HUGE), (920, 72, 7, 1))
    machines, block = rng.choice(shapes)
    size = machines * block
    least = rng.choice((1, 1, 1, 2, rng.randint(1, size)))
    faults, evaluates = _draw_faults(rng), rng.random() < 0.15
    policy: BatchPolicy = rng.choice(("fixed", "fixed", "elastic", "elastic", "auto", "auto", "auto", "wait"))
    scenario = Scenario(
        block_size=block,
        machines=machines,
        spares=rng.choice((0, 0, 0, 0, 0, 1, 1, 2)) if machines > 1 or rng.random() < 0.3 else 0,
        settings=Settings(
            min_replicas=least,
            initial_replicas=rng.randint(least, size) if rng.random() < 0.2 else None,
            init_sync="auto",
            batch_policy=policy,
            reduction=rng.choice(("ordered", "native")) if size <= 8 else "native",
            max_respawns=rng.choice((10,) * 10 + (2, 0)),
            heartbeat_timeout=HEARTBEAT_TIMEOUT_S,
            on_lost_device="stay",
            step_timeout="auto",
            stall_timeout=1.5 + size / 4,
            quorum_timeout=QUORUM_TIMEOUT_S,
            replacement_timeout=QUORUM_TIMEOUT_S,
            verify_every=None,
            pre_barrier=True,
            pre_barrier_timeout=QUORUM_TIMEOUT_S,
            fast_rendezvous=True,
            stop_signal=None,
            start_method="fork",
            process_group_backend="gloo",
        ),
        embedded=rng.random() < (0.15 if machines > 1 else 0.6),
        snapshot_every=rng.choice((None, 1, 2, 3, 3, 5, 5)),
        shared_disk=rng.random() < 0.6,
        seals=(form_of_records := rng.random()) < 0.03,
        seems_large=form_of_records > 0.75,
        skew=rng.choice((1.0, 1.05, 1.3)),
        timer_slack_s=rng.choice((0.05,) * 18 + (0.02, 0.005)),
        jitter=rng.choice((0.0, 0.02, 0.02, 0.2)),
        step_s=rng.choice((0.05, 0.1, 0.15)),
        train_until=rng.choice(faults).at if evaluates else faults[-1].at + rng.uniform(-0.1, 1.4),
        evaluates=evaluates,
        faults=faults,
        epoch_batches=(epoch_batches := rng.choice((3, 5, 12))),
        accumulates=rng.choice((1, 1, 2)) * (2 if epoch_batches == 12 else 1),
        habits=Habits(),
        snapshot_interval_s=rng.choice((None, None, None, 0.2)),
        validation_batches=rng.choice((0, 0, 0, 4)),
    )
    if size > 2 and rng.random() < 0.16:
        return _with_a_bad_replica(rng, scenario)
    return with_habits(rng, scenario, draw_habits(rng, policy))


def with_habits(rng: Random, scenario: Scenario, habits: Habits) -> Scenario:
    scenario = replace(scenario, habits=habits, accumulates=1 if Habit.MANUAL in habits else scenario.accumulates)
    if not scenario.may_wait:
        return scenario
    # Only under the ordered reduction is there a claim to check.
    reduction = "ordered" if scenario.size <= 8 and rng.random() < 0.8 else scenario.settings.reduction
    timeout_s = rng.choice((0.0, 0.3, 0.3, 1.0, 3.0))
    faults = [replace(f, point=rng.choice(_OF_HABITS)) if rng.random() < 0.25 else f for f in scenario.faults]
    settings = replace(scenario.settings, reduction=reduction, replacement_timeout=timeout_s)
    return replace(scenario, settings=settings, faults=tuple(faults))


def _with_a_bad_replica(rng: Random, scenario: Scenario) -> Scenario:
    """One, and too few kills to leave it alone: nothing can contradict a last replica."""
    policy, at = scenario.settings.batch_policy, rng.uniform(0.3, 1.0)
    verifies = policy != "elastic" and rng.random() < 0.5
    kills = rng.randint(0, 1 if verifies else min(scenario.size - 2, 3))
    faults = [Fault(Kind.MISCOMPUTE if verifies else Kind.DRIFT, at, None, 0.0)]
    faults += [Fault(Kind.KILL_REPLICA, at + rng.uniform(0, 0.4), rng.choice(_POINTS), 0.0) for _ in range(kills)]
    settings = replace(scenario.settings, verify_every=rng.choice((1, 1, 3)) if verifies else None, max_respawns=10)
    scenario = replace(scenario, settings=settings, faults=tuple(faults), train_until=at + rng.uniform(0.0, 1.4))
    return with_habits(rng, scenario, Habits() if verifies else draw_habits(rng, policy))


def _draw_faults(rng: Random) -> tuple[Fault, ...]:
    # A few kinds in each schedule meet more often than all kinds in all of them would.
    kinds = rng.choices(list(Kind), [_WEIGHTS.get(kind, 1.0) for kind in Kind], k=rng.randint(2, 5))
    kinds = list(rng.choice(_THEMES)) if rng.random() < 0.3 else kinds
    at, faults = rng.uniform(0.0, 0.45), []
    for _ in range(rng.choice((1, 2, 3, 4, 4, 6, 8, 12))):
        point = rng.choice(_POINTS) if rng.random() < 0.6 else None
        (longest_s,) = rng.choices(
            (HEARTBEAT_TIMEOUT_S / 2, 2.5 * HEARTBEAT_TIMEOUT_S, 2 * QUORUM_TIMEOUT_S), (4, 4, 1)
        )
        kind = rng.choice(kinds)
        duration_s = HEARTBEAT_TIMEOUT_S if kind in (Kind.LOST_REPLY, Kind.LATE_SWAP) else rng.uniform(0.0, longest_s)
        faults.append(Fault(kind, at, point, duration_s))
        at += rng.expovariate(1 / rng.choice((0.01, 0.1, 0.4)))
    return tuple(faults)
