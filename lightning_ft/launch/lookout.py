"""Notices that a machine's members are stuck, and finds out which other machines it can reach."""

from msgspec.structs import replace

from lightning_ft.launch.crew import Crew
from lightning_ft.launch.reporter import Reporter
from lightning_ft.launch.site import Site
from lightning_ft.quorum.reach import Answer, peers_to_probe
from lightning_ft.quorum.records import Host, State
from lightning_ft.settings import Settings


class Lookout:
    def __init__(self, site: Site, crew: Crew, settings: Settings, reporter: Reporter) -> None:
        self.stuck_since: float | None = None
        self.answers: dict[str, Answer] = {}
        self.is_cleared = False
        """Whether it may offer joiners. They wait until it reaches the view, or one cut would break view after view."""
        self._site = site
        self._crew = crew
        self._settings = settings
        self._reporter = reporter

    def reset(self, *, cleared: bool) -> None:
        self.stuck_since, self.answers, self.is_cleared = None, {}, cleared

    def look(self, state: State | None, block: int | None, rival: Host | None) -> None:
        self._notice_waiting(state)
        seated = state is not None and state.seats_machine(block, self._site.host)
        targets = [rival] if rival and block is None else []
        if block is not None and state and state.current_view and (self.stuck_since is not None or not seated):
            # A member goes on probing those who are about to be dropped, or the reason to drop them would vanish.
            targets = peers_to_probe(replace(state, absent=()) if seated else state, block)
        self.answers = self._site.probe(targets)
        # With nobody to probe, the view is all this machine's predecessor, and a joiner would only waste a respawn.
        self.is_cleared = seated or {self.answers.get(host.id) for host in targets} == {Answer.ANSWERED}
        cut = next((host for host in targets if self.answers.get(host.id) is Answer.UNREACHABLE), None)
        waits = cut is not None and block is not None and not seated
        line = cut and f"this machine cannot reach {cut.name} ({cut.address}), and joins once it can"
        self._reporter.condition("cut", str(line) if waits else None)

    def _notice_waiting(self, state: State | None) -> None:
        members = [slot for slot, _ in self._crew.live if slot.has_sat and not slot.done]
        stuck = any(self._crew.watchdog.waiting_s(slot.seat) >= 2 * self._settings.beat_interval for slot in members)
        # Giving up the group and reporting is no way out, and the probes' verdicts must last until the next view.
        view_is_over = state is not None and (state.interrupted or any(slot.report for slot in members))
        if not stuck and not (view_is_over and members):
            self.stuck_since = None
        elif stuck and self.stuck_since is None:
            self.stuck_since = self._site.now()
