"""The key-value store in which views are decided, and through which their process groups meet."""

import socket
import threading
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta

from torch.distributed import Store, TCPStore

from lightning_ft.collectives.group import delete_records
from lightning_ft.quorum.views import Standing, View

LOOPBACK = "127.0.0.1"
_VIEW_KEY = "view"


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int

    def connect_in_background(self, timeout: float) -> Future[Store]:
        """On a daemon thread, because `TCPStore` ignores its timeout when the server is frozen."""
        client: Future[Store] = Future()

        def connect() -> None:
            try:
                limit = timedelta(seconds=timeout)
                client.set_result(TCPStore(self.host, self.port, timeout=limit, wait_for_workers=False))
            except Exception as error:
                client.set_exception(error)

        threading.Thread(target=connect, name="lightning-ft-connect", daemon=True).start()
        return client


class EmbeddedCoordinator:
    """A `TCPStore` inside the supervisor, reachable from this machine only."""

    def __init__(self, size: int, timeout: float) -> None:
        self._size = size
        # Left to itself, TCPStore listens on every interface.
        listener = socket.create_server((LOOPBACK, 0), backlog=socket.SOMAXCONN)
        self.address = StoreAddress(*listener.getsockname())
        self._store = TCPStore(
            self.address.host,
            self.address.port,
            is_master=True,
            timeout=timedelta(seconds=timeout),
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )

    def publish(self, standing: Standing) -> None:
        self._store.set(f"slot/{standing.seat.slot}", standing.to_json())

    def standings(self) -> list[Standing]:
        records = self._store.multi_get([f"slot/{slot}" for slot in range(self._size)])
        return [Standing.from_json(record.decode()) for record in records]

    def propose(self, previous: View | None, view: View) -> View:
        """Returns the one successor of `previous`: `view`, unless another was proposed first."""
        stored = self._store.compare_set(_VIEW_KEY, previous.to_json() if previous else "", view.to_json())
        if previous:
            delete_records(self._store, previous.store_prefix, len(previous.seats))
        return View.from_json(stored.decode())

    def close(self) -> None:
        del self._store
