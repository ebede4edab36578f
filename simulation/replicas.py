"""A replica's process, as its supervisor sees it, and the link through which it sees its supervisor."""

import signal
import sys
from collections import deque
from collections.abc import Callable
from typing import Any

from lightning_ft.coordinator.url import Endpoint
from lightning_ft.errors import QuorumTimeout, UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.messages import Abandon, Done, Interrupt
from lightning_ft.ipc.vitals import Vitals
from lightning_ft.membership.views import Report, View
from simulation.cluster import ReplicaProcess, SupervisorProcess
from simulation.devices import Symptom
from simulation.groups import Group
from simulation.kernel import Thread
from simulation.oracle import Oracle
from simulation.scenario import Kind, Point


class ProgramError(Exception):
    pass


class DeviceError(ProgramError):
    pass


class Replica(ReplicaProcess):
    caveat = ""

    def __init__(self, site: SupervisorProcess, config: ReplicaConfig, pid: int, oracle: Oracle) -> None:
        super().__init__(site, config.id)
        self.pid = pid
        self.vitals = Vitals(holds_state=config.setup is None)
        self.link = Link(self)
        self.stall_s = 0.0
        """For how long its next batch hangs."""
        self.will_drift = self.will_miscompute = self.will_raise = self.will_poison = False
        self.group: Group | None = None
        self.outbox: list[object] = []
        self._oracle = oracle
        self._unheard: list[object] = []
        self._has_woken = False
        self._status: int | None = None

    def connect(self, view: View) -> Group:
        self.view = view
        self._oracle.enters(self, view)
        self.site.cluster.passes(Point.CONNECTING)
        self.group = self.site.cluster.fabric.connect(view, self.id.slot, self.site.computer)
        return self.group

    def fetch_setup(self, setup: bytes | Endpoint | None) -> None:
        if isinstance(setup, tuple):
            cluster = self.site.cluster
            source = cluster.supervisors[setup[1]]
            if not (source.runs and source.has_setup and cluster.network.connects(self.site.computer, source.computer)):
                cluster.kernel.sleep(cluster.scenario.settings.heartbeat_timeout * source.alive)
                raise UnrelatedFailure("the set-up record could not be fetched")

    def end(self, status: int, *, by_accident: bool = True) -> None:
        if self.alive:
            self.alive, self._status = False, status
            self._oracle.dies(self, by_accident=by_accident)
            if self.group:
                self.group.shut()
            self.site.rouse()

    @property
    def local_rank(self) -> int:
        return self.id.slot % self.site.cluster.scenario.block_size

    def touch_device(self, reached: Symptom) -> None:
        symptom = self.site.cluster.bad_devices[self.site.node].get(self.local_rank)
        if symptom is not None and symptom.value <= reached.value:
            raise DeviceError("CUDA error: uncorrectable ECC error encountered")

    def may_stumble(self, point: Point) -> None:
        cluster, leads = self.site.cluster, self.view is not None and self.view.leader == self.id.slot
        if leads and cluster.troubles[Kind.LEADERS_DIE, point]:
            self.end(-signal.SIGKILL)
            cluster.kernel.sleep(1.0)
        if (
            self.will_raise
            or cluster.troubles[Kind.BUG, point]
            or (leads and cluster.troubles[Kind.LEADERS_BUG, point])
        ):
            raise ProgramError(point.value)

    def wake_up(self) -> None:
        self._has_woken |= self.runs
        self._listen()

    def _listen(self) -> None:
        """What the link's thread does."""
        while self._unheard and self.runs:
            self.link.deliver(self._unheard.pop(0))

    # What the supervisor calls

    def send(self, message: object) -> None:
        self._unheard.append(message)
        self._listen()

    def receive(self) -> list[object]:
        messages, self.outbox = self.outbox, []
        return messages

    def is_responsive(self) -> bool:
        has_beaten, self._has_woken = self._has_woken, False
        return self.runs or has_beaten

    def is_blocked(self) -> bool:
        return False

    def exit_status(self) -> int | None:
        return self._status

    def stacks(self) -> str:
        return ""

    def ask_to_leave(self) -> None:
        self.vitals.asked_to_leave = True

    def kill(self) -> None:
        if self.alive:
            self._oracle.is_dismissed(self)
        self.end(-signal.SIGKILL, by_accident=False)


class Link:
    def __init__(self, replica: Replica) -> None:
        self.vitals = replica.vitals
        self.interrupted_view = -1
        self.signals = self.ends = frozenset[int]()
        self.waited_s = 0.0
        self.on_interrupt: Callable[[], None] = lambda: None
        self._replica = replica
        self._cluster = replica.site.cluster
        self._inbox: deque[object] = deque()
        self._reader: Thread | None = None

    def deliver(self, message: object) -> None:
        if isinstance(message, Interrupt | Abandon):
            self.interrupted_view = message.view if isinstance(message, Interrupt) else sys.maxsize
            self.on_interrupt()
        self._inbox.append(message)
        if self._reader:
            self._cluster.kernel.wake(self._reader)

    def send(self, message: object) -> None:
        if self._cluster.kernel.tracing:
            self._cluster.kernel.note(f"says {message!r:.150}")
        if isinstance(message, Done):
            self._cluster.passes(Point.FINISHING)
        self.vitals.progress += 1
        self._replica.outbox.append(message)
        self._replica.site.rouse()
        if isinstance(message, Report):
            self._cluster.passes(Point.REPORTED)

    def receive(self) -> object:
        kernel, patience_s = self._cluster.kernel, self._cluster.scenario.settings.quorum_timeout
        self._reader, silent_looks = kernel.current, 0
        with self:
            while not self._inbox:
                beat, due = self.vitals.supervisor_beat, kernel.now + patience_s / 4
                kernel.wait(patience_s / 4)
                silent_looks = silent_looks + (kernel.now >= due) if beat == self.vitals.supervisor_beat else 0
                if silent_looks >= 4 and not self._inbox:
                    raise QuorumTimeout("The supervisor did not answer.")
        self._reader = None
        return self._inbox.popleft()

    def waiting(self) -> "Link":
        return self

    def __enter__(self) -> None:
        self.vitals.waiting += 1

    def __exit__(self, *_: Any) -> None:
        self.vitals.progress += 1
        self.vitals.waiting -= 1
