"""Plays one launch's events in order, and keeps track of each replica.

The folder may lack some machines' files. A replica whose `started` event is here is followed by its own events; any
other is known only from the views.
"""

from lightning_ft.report import wording
from lightning_ft.report.model import Fault, GivenUp, Launch, Notice, Policy, Replica, ReplicaState, SavedSnapshot, Span
from lightning_ft.report.pace import Pace
from lightning_ft.report.reader import Event

_CLOCK_SKEW_S = 1.0
UNKNOWN_CAUSE = "not recorded in this folder"
# A snapshot is logged when it is on disk, steps later; a supervisor logs step 0 until it has learnt better.
_STEP_IS_CURRENT = ("init_sync", "progress", "view", "lost", "recovered", "healed", "generation", "finished")


class Costs:
    """Follows a launch's events to give each fault its stall, and to collect the periods without progress."""

    def __init__(self) -> None:
        self._wasted: list[tuple[float, float]] = []
        self._before_view: list[Fault] = []
        self._before_commit: list[Fault] = []
        self._redoing_since: float | None = None

    @property
    def is_interrupted(self) -> bool:
        """Whether a member has been lost since the last view."""
        return bool(self._before_view)

    def interrupted(self, fault: Fault) -> None:
        self._before_view.append(fault)
        self._before_commit.append(fault)

    def rolled_back(self, to_time: float) -> None:
        """All work since `to_time` is lost, and none is done until the next view."""
        self._redoing_since = to_time if self._redoing_since is None else min(to_time, self._redoing_since)

    def regrouped(self, time: float) -> None:
        """The leader's `recovered` event may be on another machine. The wait for a view is known everywhere."""
        for fault in self._before_view:
            if fault.stall_seconds is None:
                fault.stall_seconds, fault.stall_is_lower_bound = time - fault.time, True
        self._before_view = []
        if self._redoing_since is not None:
            self._wasted.append((self._redoing_since, time))
            self._redoing_since = None

    def recovered(self, event: Event) -> None:
        if event.stall_seconds is None:
            return
        stall_s = max(event.stall_seconds, 0.0)
        self._wasted.append((event.time - stall_s, event.time))
        last_commit = event.time - stall_s - (event.step_seconds or 0.0)
        for fault in self._before_commit:
            if fault.time >= last_commit - _CLOCK_SKEW_S:
                fault.stall_seconds, fault.stall_is_lower_bound = stall_s, False
        self._before_commit = []

    def healed(self, since: float, until: float) -> None:
        """The others wait for a heal."""
        self._wasted.append((since, until))

    def wasted(self, faults: list[Fault], start: float, end: float) -> list[tuple[float, float]]:
        """Stalls overlap with each other and with redone work. Each moment counts once."""
        estimated = [(f.time, f.time + (f.stall_seconds or 0.0)) for f in faults if f.stall_is_lower_bound]
        unfinished = [] if self._redoing_since is None else [(self._redoing_since, end)]
        periods, counted_until = [], start
        for since, until in sorted(self._wasted + estimated + unfinished):
            if until > (since := max(since, counted_until)):
                periods.append((since, until))
                counted_until = until
        return periods


class Replay:
    """Fills in a launch from its merged events: the replicas' states, the faults, the snapshots and the progress."""

    def __init__(self, launch: Launch, events: list[Event]) -> None:
        self._launch = launch
        self._events = events
        self._logged_slots = {event.replica for event in events if event.event == "started"}
        self._costs = Costs()
        self._pace = Pace()
        self._members: set[int] = set()
        self._absent: dict[int, list[Fault]] = {}
        self._snapshot_times: dict[int, float] = {}
        self._left_out: set[int] = set()
        """The sharded replicas that the run goes on without."""
        self._unaccounted: dict[int, str | None] = {}
        """The last view's members that have been neither lost nor dismissed since, with their hosts."""
        self._restart: Event | None = None
        """The first dismissal for a restart since that view."""

    def run(self) -> Launch:
        for event in self._events:
            self._play(event)
        launch = self._launch
        launch.replicas = dict(sorted(launch.replicas.items()))
        launch.progress.sort(key=lambda point: point[0])
        launch.size = max(launch.size, len(launch.replicas))
        launch.wasted = self._costs.wasted(launch.faults, self._working_since, launch.end)
        launch.slower_seconds = self._pace.slower_seconds(launch.wasted) if launch.is_fit else 0.0
        return launch

    def _play(self, event: Event) -> None:
        launch = self._launch
        match event.event:
            case "launch":
                launch.function, launch.size = event.function or launch.function, event.size or launch.size
                launch.workers = event.workers
                launch.is_of_first_release = event.resumes is None
                launch.checkpoints += filter(None, [event.checkpoint])
            case "policy":
                self._policy(event)
            case "started":
                self._enter(event.replica, "starting", event.time).host = event.host
                launch.given_up.pop(event.replica, None)
                self._logged_slots.add(event.replica)
            case "no_spare":
                self._no_spare(event)
            case "spare":
                launch.given_up.pop(event.replica, None)
            case "view":
                self._view(event)
            case "lost" if event.dismissed:
                self._dismissed(event.replica, event)
            case "lost":
                self._lost(event)
            case "healed":
                # It may be logged before the view that admitted the replica.
                since = event.time - max(event.seconds or 0.0, 0.0)
                self._costs.healed(since, event.time)
                self._enter(event.replica, "healing", since)
                self._enter(event.replica, "training", event.time)
            case "recovered":
                self._costs.recovered(event)
                if event.stall_seconds and event.stall_seconds > 0:  # No step was committed during the stall.
                    launch.progress.append((max(event.time - event.stall_seconds, launch.start), launch.step))
            case "generation":
                self._roll_back(event)
            case "snapshot":
                launch.snapshots.append(SavedSnapshot(event.time, event.step, event.path, event.seconds))
                self._snapshot_times[event.step] = event.time - max(event.seconds or 0.0, 0.0)
        if text := _notice(event, launch):
            launch.notices.append(Notice(event.time, event.step, text))
        if event.event in _STEP_IS_CURRENT and (event.step or event.event in ("init_sync", "generation")):
            launch.step = event.step
            launch.progress.append((event.time, event.step))
        self._note_pace(event)

    def _note_pace(self, event: Event) -> None:
        pace, launch = self._pace, self._launch
        match event.event:
            case "view":
                pace.regrouped(event.time, launch.step, is_whole=len(event.members) >= launch.size)
            case "healed":
                pace.healed(event.step)
            case "recovered" if event.step_seconds is not None:
                pace.recovered(event.time, event.step, max(event.stall_seconds or 0.0, 0.0), event.step_seconds)
            case "finished" if event.outcome != "left":
                pace.ended()
        if event.step and event.event in ("policy", "progress", "healed", "recovered", "finished"):
            pace.reached(event.time, event.step)

    @property
    def _working_since(self) -> float:
        return self._launch.start if self._launch.working_since is None else self._launch.working_since

    def _replica(self, slot: int) -> Replica:
        return self._launch.replicas.setdefault(slot, Replica(slot))

    def _enter(self, slot: int, state: ReplicaState, time: float) -> Replica:
        replica = self._replica(slot)
        if replica.state != state:
            time = max(time, replica.spans[-1].start if replica.spans else self._launch.start)
            if replica.spans:
                replica.spans[-1].end = time
            replica.spans.append(Span(state, time, self._launch.end))
        if state == "training":
            for fault in self._absent.pop(slot, []):
                fault.absent_seconds = max(time - fault.time, 0.0)
        return replica

    def _view(self, event: Event) -> None:
        launch = self._launch
        launch.leader = event.leader
        self._blame_the_silent()
        if launch.working_since is None:
            launch.working_since = event.time
        broken = {slot // launch.workers for slot in self._absent} if launch.workers > 1 else ()
        for slot in sorted(self._members - set(event.members) - self._logged_slots):
            if self._replica(slot).state == "lost":
                continue
            if slot // launch.workers in broken:
                self._dismissed(slot, event)
            else:
                self._add_fault(slot, event, UNKNOWN_CAUSE)
        self._members, joiners = set(event.members), set(event.joiners)
        self._left_out -= {slot // launch.workers for slot in joiners}
        self._unaccounted, self._restart = dict(zip(event.members, event.hosts, strict=False)), None
        for slot, host in zip(event.members, event.hosts, strict=False):
            if launch.given_up.pop(slot, None) or (slot in joiners and self._replica(slot).host not in (None, host)):
                self._logged_slots.discard(slot)  # It is back, on a machine whose file is not here.
        for slot in event.members:
            state = self._replica(slot).state
            if slot not in self._logged_slots:
                self._enter(slot, "training", event.time)
            elif state not in ("lost", "training"):
                self._enter(slot, "healing" if slot in joiners else "training", event.time)
        for slot, host in zip(event.members, event.hosts, strict=False):
            self._replica(slot).host = host
        self._costs.regrouped(event.time)

    def _no_spare(self, event: Event) -> None:
        """Every machine logs it."""
        launch, slot = self._launch, GivenUp(event.replica, event.host, event.step, event.cause or "unknown")
        if event.replica not in launch.given_up:
            launch.given_up[event.replica] = slot
            launch.notices.append(Notice(event.time, event.step, wording.given_up(slot, launch)))

    def _policy(self, event: Event) -> None:
        launch, policy = self._launch, Policy(event.policy or "unknown", event.reason, bool(event.exact), event.cause)
        if launch.policy not in (None, policy):
            launch.notices.append(Notice(event.time, event.step, f"the batch policy is now {wording.policy(policy)}"))
        launch.policy = policy

    def _dismissed(self, slot: int, event: Event) -> None:
        """A sound worker that starts again because of another's loss is no fault of its own."""
        self._enter(slot, "starting", event.time)
        self._unaccounted.pop(slot, None)
        if event.dismissed == "restart":
            self._restart = self._restart or event
        elif (replica := slot // self._launch.workers) not in self._left_out:
            self._left_out.add(replica)
            text = f"replica {replica} is not whole, so the run goes on without it; its other workers wait to join"
            self._launch.notices.append(Notice(event.time, event.step, text))

    def _lost(self, event: Event) -> None:
        self._unaccounted.pop(event.replica, None)
        unexplained = self._absent.get(event.replica)
        if unexplained and unexplained[-1].cause == UNKNOWN_CAUSE:  # The view without it was logged first.
            fault = unexplained[-1]
            fault.cause = event.cause or "unknown"
        else:
            fault = self._add_fault(event.replica, event, event.cause or "unknown")
        fault.detail = "\n".join(filter(None, (event.traceback, event.stacks))) or None

    def _add_fault(self, slot: int, event: Event, cause: str) -> Fault:
        replica = self._replica(slot)
        fault = Fault(event.time, event.step, slot, replica.host, cause)
        if replica.state == "starting":
            fault.stall_seconds = 0.0  # Nobody waits for a replacement.
        else:
            self._costs.interrupted(fault)
        replica.faults += 1
        self._launch.faults.append(fault)
        self._absent.setdefault(slot, []).append(fault)
        self._enter(slot, "lost", event.time)
        return fault

    def _blame_the_silent(self) -> None:
        """A restart that follows no logged loss is for workers that went with their machine."""
        if (restart := self._restart) is None or self._costs.is_interrupted:
            return
        for slot, host in self._unaccounted.items():
            fault = Fault(restart.time, restart.step, slot, host, UNKNOWN_CAUSE)
            self._costs.interrupted(fault)
            self._launch.faults.append(fault)
            self._absent.setdefault(slot, []).append(fault)
            self._replica(slot).faults += 1
            self._enter(slot, "starting", restart.time)

    def _roll_back(self, event: Event) -> None:
        self._blame_the_silent()
        self._left_out.clear()
        if self._launch.faults:
            self._launch.faults[-1].steps_redone += max(event.lost_steps, 0)
        since = self._snapshot_times.get(event.step, self._working_since) if event.lost_steps > 0 else event.time
        self._costs.rolled_back(since)
        self._pace.rolled_back(since, event.step)


def _notice(event: Event, launch: Launch) -> str | None:
    name = launch.name_of(event.replica)
    match event.event:
        case "generation":
            loss = "every replica was lost" if launch.workers == 1 else "a part of the model had no holder left"
            return f"{loss}; {event.lost_steps} steps are redone from here"
        case "snapshot_failed":
            return f"a snapshot failed: {event.cause}"
        case "dropped":
            return f"{'some' if event.batches is None else event.batches} batches were dropped: {event.reason}"
        case "diverged":
            return f"{name}'s weights differed from the majority's"
        case "inexact":
            return f"the run is no longer bit-exact: {event.cause or 'no cause was recorded'}"
        case "abandoned":
            waits = launch.workers == 1 or launch.policy is None or launch.policy.name == "wait"
            purpose = "to wait for a replacement" if waits else "to do it again with whole replicas"
            return f"the survivors abandoned {event.place or 'a step'}, {purpose}"
        case "miscomputed":
            where = ", ".join(filter(None, (event.host, event.device))) or "unknown host"
            return f"replica {event.culprit} ({where}) computed shard {event.shard} wrongly"
        case "spare":
            return f"a spare on {event.host or 'unknown host'} has taken over {name}"
        case "slow":
            ratio = "" if event.ratio is None else f" ({event.ratio:.1f} times their step)"
            return f"{name} is slower than the rest{ratio}"
        case "overdue":
            return f"{name} stood still for longer than its steps explain"
        case "coordinator":
            return "the coordinator answers again" if event.reachable else "the coordinator does not answer"
    return None
