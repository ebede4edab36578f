"""When a supervisor talks to the coordinator, and for how long it has been out of touch."""

from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.membership.client import Describe, MembershipClient
from lightning_ft.membership.failure_detector import Answers
from lightning_ft.membership.records import Machine, State
from lightning_ft.membership.sealing import Sealer
from lightning_ft.settings import Settings
from lightning_ft.supervisor.calls import Assignment
from lightning_ft.supervisor.system import System

_SHORTEST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 1.0
_MOST_EXCHANGES_A_SECOND = 8000
"""Of all machines together. Asking more often would only keep the coordinator from the writes that they wait for."""


class PollingClient(MembershipClient):
    """Asks often just after any change, when the next is likely, and ever less often while nothing happens."""

    def __init__(self, system: System, sealer: Sealer, call: Assignment, settings: Settings) -> None:
        coordinator, host, new_id = system.coordinator, system.host, system.new_id
        super().__init__(
            coordinator,
            sealer,
            host,
            call.spec,
            settings,
            node=call.node,
            needed=call.needed,
            new_id=new_id,
            is_private=call.is_private,
        )
        self.away_since: float | None = system.now()
        """Since when the coordinator has had no state that this machine can follow."""
        self.problem = ""
        self._system = system
        self._idle_pause_s = min(settings.beat_interval, _LONGEST_PAUSE_S)
        self._shortest_pause_s = max(_SHORTEST_PAUSE_S, len(call.spec.blocks) / _MOST_EXCHANGES_A_SECOND)
        self._told: Machine | None = None
        self._last_exchange = self._last_change = self._not_before = system.now()

    def wait_s(self, record: Machine) -> float:
        """Until the next exchange is due."""
        now = self._system.now()
        if replace(record, step=0) != self._told and self.block is not None:
            return max(self._not_before - now, 0.0)
        pause_s = min(max((self._last_exchange - self._last_change) / 4, self._shortest_pause_s), self._idle_pause_s)
        return max(self._last_exchange + pause_s - now, self._not_before - now, 0.0)

    def poll(
        self, describe: Describe, memory: State | None, answers: Answers, may_follow: Callable[[State], bool]
    ) -> State | None:
        """Returns the run's state, if the coordinator has one to follow."""
        began, before = self._system.now(), self.state
        # A longer gap means that this process was away, which says nothing about the others.
        elapsed_s = min(began - self._last_exchange, 2 * self._idle_pause_s)
        self._last_exchange = began
        told = self._told

        def describe_and_note(block: int) -> Machine:
            record = describe(block)
            self._told = replace(record, step=0)
            return record

        try:
            if not self.exchange(describe_and_note, memory, answers, elapsed_s):
                self._not_before = began + self._idle_pause_s / 4
        except CoordinatorUnavailable as error:
            # As long as the call took, so that the replicas are looked after for half the time.
            now = self._system.now()
            self._not_before, self._told = now + max(now - began, self._idle_pause_s / 4), None
            self._be_away(str(error), began)
            return None
        state = self.state
        if state != before or self._told != told:
            self._last_change = began
        if state is None or not may_follow(state):
            problem = "holds another run under this name" if state else "has no record of the run, and too few reach it"
            self._be_away(f"The coordinator {problem}.", began)
            return None
        if state.unheard and not state.includes_machine(self.block, self._system.host):
            self._be_away("None of the run's members has been heard from; if they are gone, rename the run.", began)
        else:
            self.away_since = None
        return state

    def serve_until(self, is_served: Callable[[Machine], bool]) -> None:
        """Keeps the embedded coordinator up for a short while, until that holds for all other machines."""
        deadline = self._system.now() + 2 * self._settings.pace
        with suppress(CoordinatorUnavailable):
            while self._system.now() < deadline and not all(map(is_served, self.others())):
                self._system.sleep(self._idle_pause_s / 10)

    def _be_away(self, problem: str, since: float) -> None:
        if self.away_since is None:
            self.away_since = since
        self.problem = problem
