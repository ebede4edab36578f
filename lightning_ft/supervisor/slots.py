"""A supervisor's bookkeeping for one slot."""

from dataclasses import dataclass

from lightning_ft.ipc.messages import Done
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus
from lightning_ft.supervisor.processes import ReplicaProcess

_FIRST_BACKOFF_S = 0.05
_LONGEST_BACKOFF_S = 5.0


@dataclass(eq=False)
class Slot:
    """The replica in a slot, if any, and when it may be replaced."""

    id: ReplicaId
    process: ReplicaProcess | None = None
    report: Report | None = None
    done: Done | None = None
    has_view: bool = False
    """Whether its replica has been given a view."""
    leads: bool = False
    last_loss: str = ""
    seems_faulty: bool = False
    has_lost_a_peer: bool = False
    """Whether its replica has been in a view that another has dropped out of."""
    fruitless_respawns: int = 0
    false_starts: int = 0
    """How many in a row were lost before they got a view."""
    start_at: float | None = 0.0
    """When an empty slot may be filled, on the monotonic clock; None if never again."""

    @property
    def status(self) -> SlotStatus:
        alive, replaceable = self.process is not None, self.start_at is not None
        return SlotStatus(
            self.id, alive, replaceable, self.report, self.last_loss, self.false_starts > 1, self.seems_faulty
        )

    @property
    def holds_state(self) -> bool:
        return self.process is not None and bool(self.process.vitals.holds_state)

    @property
    def is_leaving(self) -> bool:
        return self.process is not None and bool(self.process.vitals.asked_to_leave)

    @property
    def has_heir(self) -> bool:
        return not self.holds_state and self.start_at is not None

    def may_be_replaced(self, max_respawns: int) -> bool:
        """If its replica were lost now."""
        has_committed = self.process is not None and self.process.vitals.has_committed
        return (0 if has_committed else self.fruitless_respawns) < max_respawns

    def empty(self) -> None:
        self.process = self.report = self.done = None
        self.has_view = self.leads = self.has_lost_a_peer = False

    def plan_replacement(self, now: float, *, had_committed: bool, max_respawns: int) -> None:
        if had_committed:
            self.fruitless_respawns = 0
        if self.fruitless_respawns >= max_respawns:
            self.start_at = None
            return
        backoff_s = _FIRST_BACKOFF_S * (2 ** min(self.fruitless_respawns, 16) - 1)
        self.start_at = now + min(backoff_s, _LONGEST_BACKOFF_S)
        self.fruitless_respawns += 1
