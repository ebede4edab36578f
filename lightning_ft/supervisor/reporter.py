"""Puts what the supervisor sees into the event log and on the console."""

from collections.abc import Callable, Collection
from typing import Literal

from lightning_ft.events import EventLog, say
from lightning_ft.ipc.config import Restart
from lightning_ft.membership.records import Retirement, State
from lightning_ft.membership.replicas import in_whole_replicas, name_of
from lightning_ft.membership.views import ReplicaId, View
from lightning_ft.supervisor.starting.warm import Warmth

Dismissal = Literal["sibling", "restart"]
"""Why a sound worker of a sharded replica is ended."""
CAUSES: dict[Dismissal, str] = {
    "sibling": "its replica is not whole",
    "restart": "a part of the model has no holder left",
}


class Reporter:
    """Writes a supervisor's events, and one console line for each fault."""

    def __init__(self, events: EventLog, now: Callable[[], float], workers: int = 1) -> None:
        self._events = events
        self._workers = workers
        self._now = now
        self._unannounced: list[tuple[ReplicaId, str, float | None]] = []
        self._said: dict[str, str | None] = {}
        self._unclaimed: dict[int, Retirement] = {}

    def event(self, name: str, replica: ReplicaId, step: int, **details: object) -> None:
        self._events.write(name, replica=replica.slot, incarnation=replica.incarnation, step=step, **details)

    def lost(self, replica: ReplicaId, step: int, cause: str, *, retired: bool, **details: object) -> None:
        """The console line waits for the outcome, so that one line says it all, and a bug is shown only once."""
        self.event("lost", replica, step, cause=cause, **details)
        ending = " and is not replaced (max_respawns)" if retired else ""
        self._unannounced.append((replica, self._loss(replica, step, cause) + ending, self._now()))

    def dismissed(self, workers: Collection[ReplicaId], step: int, why: Dismissal) -> None:
        """They are no faults of their own, and share a line."""
        for worker in workers:
            self.event("lost", worker, step, cause=CAUSES[why], dismissed=why)
        if why == "sibling":
            for replica in sorted({worker.slot // self._workers for worker in workers}):
                say(f"step {step}: replica {replica} is not whole, so its other workers start again, and wait to join")
        elif workers and not self._unannounced:
            say(f"step {step}: {self._after_the_last_holder}")

    def state_is_lost(self) -> None:
        self.announce(self._after_the_last_holder)

    def overdue(self, replica: ReplicaId, step: int, limit_s: float, stall_timeout: float) -> None:
        self.event("overdue", replica, step, limit_seconds=limit_s)
        say(
            f"step {step}: {self._name(replica.slot)} may hang: it has stood still for {limit_s:.0f} s, the limit "
            "learnt from its steps. While no other waits for it and could go on without it, it is kept for "
            f"stall_timeout={stall_timeout:g} s. Set step_timeout to the seconds after which to drop it regardless"
        )

    def view(
        self, state: State, view: View, before: View | None, step: int, own_slots: Collection[int], *, waits: bool
    ) -> None:
        for replica in before.members if before and before.number + 1 == view.number else ():
            if replica.slot in state.losses and replica.slot not in own_slots:
                cause = state.losses[replica.slot] or "its machine has replaced it"
                self.event("lost", replica, step, cause=cause)
                if view.leader in own_slots:
                    self._unannounced.append((replica, self._loss(replica, step, cause), None))
        self.event(
            "view",
            view.members[view.rank_of(view.leader)],
            step,
            number=view.number,
            leader=view.leader,
            generation=view.generation,
            members=view.slots,
            joiners=view.joiners,
            hosts=[state.hosts[state.block_of(slot)].name for slot in view.slots],
            lineage=state.lineage,
        )
        workers, holders = self._workers, set(view.slots) - set(view.joiners)
        left = f"{len(holders)} of {state.spec.size}"
        if workers > 1:
            whole = len(in_whole_replicas(holders, workers)) // workers
            waits = waits or not whole
            left = f"{left} workers" if waits else f"{whole} of {state.spec.size // workers} replicas"
        self.announce(f"{'waiting' if waits else 'going on'} with {left}", timed=not waits)

    def unclaimed(self, state: State, step: int, block: int | None) -> None:
        """Only the slots of `block` get a line."""
        for slot, last in state.unclaimed.items():
            if self._unclaimed.get(slot) != last:
                self.event("no_spare", last.id, step, host=last.host, cause=last.cause)
                if state.block_for(slot) == block:
                    say(f"step {step}: {self._name(slot)} is given up on this machine, and no spare has taken it")
        self._unclaimed = state.unclaimed

    def stands_in(self, replica: ReplicaId, step: int, host: str) -> None:
        self.event("spare", replica, step, host=host)
        say(f"this spare takes over {self._name(replica.slot)}, which its own machine cannot run")

    def warm(self, leader: ReplicaId, step: int, warmth: Warmth) -> None:
        self.event("warm", leader, step, process=warmth.pid, obstacle=warmth.obstacle, ended=warmth.has_ended)
        if warmth.has_ended:
            self.condition("cold", f"the warm process has ended ({warmth.obstacle}); the next replacement starts cold")
        elif warmth.obstacle and "warm" not in self._said:
            self.condition(
                "warm",
                f"the program {warmth.obstacle}, so a replacement runs what follows only after a loss. To have it "
                "back sooner, do that in a setup hook",
            )

    def generation(self, leader: ReplicaId, number: int, lost_at_step: int, restart: Restart) -> None:
        lost_steps = max(lost_at_step - restart.step, 0)
        say(f"step {lost_at_step}: resuming from {restart.checkpoint or 'the start'}; {lost_steps} steps are redone")
        self.event("generation", leader, restart.step, number=number, lost_steps=lost_steps)

    def coordinator(self, leader: ReplicaId, step: int, problem: str | None) -> None:
        self.event("coordinator", leader, step, reachable=problem is None)
        news = f"{problem} Training goes on while no replica is lost." if problem else "the coordinator is back"
        say(f"step {step}: {news}")

    def announce(self, outcome: str, *, timed: bool = False, only: ReplicaId | None = None) -> None:
        for replica, line, since in self._unannounced:
            if only in (None, replica):
                say(f"{line}; {outcome}" + (f" after {self._now() - since:.2f} s" if timed and since else ""))
        self._unannounced = [entry for entry in self._unannounced if only not in (None, entry[0])]

    def condition(self, topic: str, line: str | None) -> None:
        """Prints `line` when it becomes true. None: nothing is the matter."""
        if line is not None and self._said.get(topic) != line:
            say(line)
        self._said[topic] = line

    @property
    def _after_the_last_holder(self) -> str:
        return "no replica is left" if self._workers == 1 else f"{CAUSES['restart']}, so all workers start again"

    def _loss(self, replica: ReplicaId, step: int, cause: str) -> str:
        return f"step {step}: {self._name(replica.slot)} lost ({cause})"

    def _name(self, slot: int) -> str:
        return name_of(slot, self._workers)
