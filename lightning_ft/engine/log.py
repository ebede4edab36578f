"""A replica's events and console lines."""

from collections.abc import Callable

from lightning_ft.engine.member import Member
from lightning_ft.events import EventLog, say


class ReplicaLog:
    """Adds who speaks, and at which step."""

    def __init__(self, events: EventLog, member: Member, step: Callable[[], int]) -> None:
        self.events = events
        self._member = member
        self._step = step

    @property
    def step(self) -> int:
        return self._step()

    def event(self, name: str, *, step: int | None = None, **details: object) -> None:
        slot, incarnation = self._member.id
        step = self._step() if step is None else step
        self.events.write(name, replica=slot, incarnation=incarnation, step=step, **details)

    def say(self, line: str) -> None:
        say(f"step {self._step()}: {line}")

    def announce(self, line: str) -> None:
        """Prints a line that every member would print."""
        if self._member.leads:
            self.say(line)
