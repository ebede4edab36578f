"""Puts what the supervisor sees into the event log and on the console."""

import time

from lightning_ft.events import EventLog, say
from lightning_ft.quorum.views import Seat, View


class Reporter:
    def __init__(self, events: EventLog, size: int) -> None:
        self._events = events
        self._size = size
        self._unannounced: list[tuple[str, float]] = []

    def event(self, name: str, seat: Seat, step: int, **details: object) -> None:
        self._events.write(name, replica=seat.slot, incarnation=seat.incarnation, step=step, **details)

    def lost(self, seat: Seat, step: int, cause: str, *, retired: bool, **details: object) -> None:
        """The console line waits for the outcome, so that one line says it all, and a bug is shown only once."""
        self.event("lost", seat, step, cause=cause, **details)
        ending = " and is not replaced (max_respawns)" if retired else ""
        self._unannounced.append((f"step {step}: replica {seat.slot} lost ({cause}){ending}", time.monotonic()))

    def view(self, view: View, step: int) -> None:
        details = {"generation": view.generation, "members": view.slots, "joiners": view.joiners}
        leader = view.seats[view.rank_of(view.leader)]
        self.event("view", leader, step, number=view.number, leader=view.leader, **details)
        self.announce(f"going on with {len(view.seats) - len(view.joiners)} of {self._size}", timed=True)

    def announce(self, outcome: str, *, timed: bool = False) -> None:
        for line, since in self._unannounced:
            say(f"{line}; {outcome}" + (f" after {time.monotonic() - since:.2f} s" if timed else ""))
        self._unannounced = []
