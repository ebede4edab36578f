"""Puts what the supervisor sees into the event log and on the console."""

from collections.abc import Callable, Collection

from lightning_ft.events import EventLog, say
from lightning_ft.ipc.config import Restart
from lightning_ft.membership.records import Retirement, State
from lightning_ft.membership.views import ReplicaId, View
from lightning_ft.supervisor.starting.warm import Warmth


class Reporter:
    """Writes a supervisor's events, and one console line for each fault."""

    def __init__(self, events: EventLog, now: Callable[[], float]) -> None:
        self._events = events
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
        self._unannounced.append((replica, f"step {step}: replica {replica.slot} lost ({cause}){ending}", self._now()))

    def overdue(self, replica: ReplicaId, step: int, limit_s: float, stall_timeout: float) -> None:
        self.event("overdue", replica, step, limit_seconds=limit_s)
        say(
            f"step {step}: replica {replica.slot} may hang: it has stood still for {limit_s:.0f} s, the limit learnt "
            "from its steps. While no other waits for it and could go on without it, it is kept for "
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
                    self._unannounced.append((replica, f"step {step}: replica {replica.slot} lost ({cause})", None))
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
        left = f"{len(view.members) - len(view.joiners)} of {state.spec.size}"
        self.announce(f"{'waiting' if waits else 'going on'} with {left}", timed=not waits)

    def unclaimed(self, state: State, step: int, block: int | None) -> None:
        """Only the slots of `block` get a line."""
        for slot, last in state.unclaimed.items():
            if self._unclaimed.get(slot) != last:
                self.event("no_spare", last.id, step, host=last.host, cause=last.cause)
                if state.block_for(slot) == block:
                    say(f"step {step}: replica {slot} is given up on this machine, and no spare has taken it")
        self._unclaimed = state.unclaimed

    def stands_in(self, replica: ReplicaId, step: int, host: str) -> None:
        self.event("spare", replica, step, host=host)
        say(f"this spare takes over replica {replica.slot}, which its own machine cannot run")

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
