"""Notices that a machine's members are stuck, and finds out which other machines it can reach."""

from msgspec.structs import replace

from lightning_ft.membership.failure_detector import Answer, peers_to_probe
from lightning_ft.membership.records import Host, State
from lightning_ft.settings import Settings
from lightning_ft.supervisor.reporter import Reporter
from lightning_ft.supervisor.system import System
from lightning_ft.supervisor.worker_pool import WorkerPool


class NetworkMonitor:
    """Probes other machines while this one is stuck, or waits to join."""

    def __init__(self, system: System, pool: WorkerPool, settings: Settings, reporter: Reporter) -> None:
        self.stuck_since: float | None = None
        self.answers: dict[str, Answer] = {}
        self.is_cleared = False
        """Whether it may offer joiners. They wait until it reaches the view, or one cut would break view after view."""
        self._system = system
        self._pool = pool
        self._settings = settings
        self._reporter = reporter

    def reset(self, *, cleared: bool) -> None:
        self.stuck_since, self.answers, self.is_cleared = None, {}, cleared

    def look(self, state: State | None, block: int | None, rival: Host | None) -> None:
        self._notice_waiting(state)
        included = state is not None and state.includes_machine(block, self._system.host)
        targets = [rival] if rival and block is None else []
        if block is not None and state and state.current_view and (self.stuck_since is not None or not included):
            # A member goes on probing those who are about to be dropped, or the reason to drop them would vanish.
            targets = peers_to_probe(replace(state, absent=()) if included else state, block)
        self.answers = self._system.probe(targets)
        # With nobody to probe, the view is all this machine's predecessor, and a joiner would only waste a respawn.
        self.is_cleared = included or {self.answers.get(host.id) for host in targets} == {Answer.ANSWERED}
        cut = next((host for host in targets if self.answers.get(host.id) is Answer.UNREACHABLE), None)
        waits = cut is not None and block is not None and not included
        line = cut and f"this machine cannot reach {cut.name} ({cut.address}), and joins once it can"
        self._reporter.condition("cut", str(line) if waits else None)

    def _notice_waiting(self, state: State | None) -> None:
        members = [slot for slot, _ in self._pool.live if slot.has_view and not slot.done]
        stuck = any(self._pool.watchdog.waiting_s(slot.id) >= 2 * self._settings.beat_interval for slot in members)
        # Giving up the group and reporting is no way out, and the probes' verdicts must last until the next view.
        view_is_over = state is not None and (state.interrupted or any(slot.report for slot in members))
        if not stuck and not (view_is_over and members):
            self.stuck_since = None
        elif stuck and self.stuck_since is None:
            self.stuck_since = self._system.now()
