"""Everything through which a supervisor touches its machine: the clock, processes, ports and files."""

import secrets
import select
import socket
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack

from lightning_ft.coordinator import setup_transfer
from lightning_ft.coordinator.connect import connect
from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.coordinator.tcp import StoreServer
from lightning_ft.deadlines import BackgroundCall
from lightning_ft.ipc.config import ReplicaConfig, Restart
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import Host, Start
from lightning_ft.membership.views import View
from lightning_ft.settings import Settings
from lightning_ft.supervisor.placement import Placement
from lightning_ft.supervisor.probes import Prober
from lightning_ft.supervisor.processes import ReplicaProcess
from lightning_ft.supervisor.starting.starter import Starter
from lightning_ft.transport.records import delete_records

_PRIVATE_RUN = "private"


class System:
    """The real machine. The simulator has a fake one."""

    now = staticmethod(time.monotonic)
    new_id = staticmethod(lambda: secrets.token_hex(8))

    def __init__(
        self, placement: Placement, settings: Settings, starter: Starter, find_restart: Callable[[Start], Restart]
    ) -> None:
        self.address = placement.address
        self._starter = starter
        self.keep_warm, self.warmth = starter.keep_warm, starter.warmth
        self._find_restart = find_restart
        with ExitStack() as opened:
            self._store = StoreServer(placement.address)
            opened.callback(self._store.close)
            self._prober = Prober(self.address, interval_s=settings.beat_interval, timeout_s=settings.pace / 2)
            opened.callback(self._prober.close)
            self.coordinator = self._open_coordinator(placement, settings, opened)
            opened.callback(self.coordinator.close)
            self._opened = opened.pop_all()
        self.host = Host(self.new_id(), socket.gethostname(), self.address, self._store.address[1], self._prober.port)

    def _open_coordinator(self, placement: Placement, settings: Settings, opened: ExitStack) -> Coordinator:
        if placement.url is None:
            return self._store.coordinator(_PRIVATE_RUN)
        if placement.listen_address is not None:
            opened.callback(StoreServer(placement.listen_address, placement.url.endpoints[0][1]).close)
        # The supervisor does nothing else during a call, and its replicas give up on it after quorum_timeout.
        timeout = min(max(2.0, settings.pace / 2), settings.quorum_timeout / 3)
        return connect(placement.url, timeout=timeout)

    def close(self) -> None:
        self._opened.close()

    @staticmethod
    def sleep(seconds: float, processes: Sequence[ReplicaProcess] = ()) -> None:
        """Ends early if one of the processes speaks or dies."""
        poller = select.poll()
        for process in processes:
            process.register(poller)
        poller.poll(seconds * 1000)

    def start(self, config: ReplicaConfig, siblings: Sequence[ReplicaProcess]) -> ReplicaProcess:
        # A replica must not keep this supervisor's probe port answering once that is dead.
        return self._starter.start(config, [*(sibling.close for sibling in siblings), self._prober.close])

    def probe(self, targets: Sequence[Host]) -> dict[str, Answer]:
        return self._prober.poll(targets)

    def publish_setup(self, setup: bytes) -> None:
        setup_transfer.publish(self._store, setup)

    def forget(self, view: View) -> None:
        if view.store == self.host.store:
            delete_records(self._store.store, view.store_prefix, len(view.members))

    def find_restart(self, start: Start) -> Future[Restart]:
        """On a thread, since checking a large snapshot takes longer than a supervisor may be silent."""
        return BackgroundCall(lambda: self._find_restart(start))
