"""When a supervisor talks to the coordinator, and for how long it has been out of touch."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from msgspec.structs import replace

from lightning_ft.launch.site import Site
from lightning_ft.quorum.coordinators.interface import CoordinatorUnavailable
from lightning_ft.quorum.delegate import Delegate
from lightning_ft.quorum.reach import Answer
from lightning_ft.quorum.records import Host, Machine, State, Terms
from lightning_ft.quorum.sealing import Sealer
from lightning_ft.settings import Settings

_SHORTEST_PAUSE_S = 0.002
_LONGEST_PAUSE_S = 1.0


class Contact:
    """It asks often just after any change, when the next is likely, and ever less often while nothing happens."""

    def __init__(self, site: Site, sealer: Sealer, terms: Terms, settings: Settings, *, node: int, needed: int) -> None:
        self.away_since: float | None = site.now()
        """Since when the coordinator has had no state that this machine can follow."""
        self.problem = ""
        self._site = site
        self._settings = settings
        self._delegate = Delegate(
            site.coordinator, sealer, site.host, terms, settings, node=node, needed=needed, new_id=site.new_id
        )
        self._idle_pause_s = min(settings.beat_interval, _LONGEST_PAUSE_S)
        self._told: Machine | None = None
        self._last_exchange = self._last_change = self._not_before = site.now()

    @property
    def block(self) -> int | None:
        return self._delegate.block

    @property
    def rival(self) -> Host | None:
        return self._delegate.rival

    def wait_s(self, record: Machine) -> float:
        """Until the next exchange is due."""
        now = self._site.now()
        if replace(record, step=0) != self._told and self.block is not None:
            return max(self._not_before - now, 0.0)
        pause_s = min(max((self._last_exchange - self._last_change) / 4, _SHORTEST_PAUSE_S), self._idle_pause_s)
        return max(self._last_exchange + pause_s - now, self._not_before - now, 0.0)

    def confer(
        self,
        describe: Callable[[int], Machine],
        memory: State | None,
        answers: Mapping[str, Answer],
        may_follow: Callable[[State], bool],
    ) -> State | None:
        """Returns the run's state, if the coordinator has one to follow."""
        began, before = self._site.now(), self._delegate.state
        # A longer gap means that this process was away, which says nothing about the others.
        elapsed_s = min(began - self._last_exchange, 2 * self._idle_pause_s)
        self._last_exchange = began
        told = self._told

        def describe_and_note(block: int) -> Machine:
            record = describe(block)
            self._told = replace(record, step=0)
            return record

        try:
            if not self._delegate.exchange(describe_and_note, memory, answers, elapsed_s):
                self._not_before = began + self._idle_pause_s / 4
        except CoordinatorUnavailable as error:
            # As long as the call took, so that the crew is looked after for half the time.
            now = self._site.now()
            self._not_before, self._told = now + max(now - began, self._idle_pause_s / 4), None
            self._be_away(str(error), began)
            return None
        state = self._delegate.state
        if state != before or self._told != told:
            self._last_change = began
        if state is None or not may_follow(state):
            problem = "holds another run under this name" if state else "has no record of the run, and too few reach it"
            self._be_away(f"The coordinator {problem}.", began)
            return None
        if state.unheard and not state.seats_machine(self.block, self._site.host):
            self._be_away("None of the run's members has been heard from; if they are gone, rename the run.", began)
        else:
            self.away_since = None
        return state

    def depart(self, last_words: Machine | None) -> None:
        self._delegate.depart(last_words)

    def serve_until(self, is_served: Callable[[Machine], bool]) -> None:
        """Keeps the embedded coordinator up for a short while, until that holds for all other machines."""
        deadline = self._site.now() + 2 * self._settings.heartbeat_timeout
        with suppress(CoordinatorUnavailable):
            while self._site.now() < deadline and not all(map(is_served, self._delegate.others())):
                self._site.sleep(self._idle_pause_s / 10)

    def _be_away(self, problem: str, since: float) -> None:
        if self.away_since is None:
            self.away_since = since
        self.problem = problem
