"""Carries the set-up record to a machine that has had no founder, through a member's store."""

from contextlib import closing

from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.coordinator.tcp import StoreServer, TcpCoordinator
from lightning_ft.coordinator.url import Endpoint

_RUN = "setup"
_PAGE_BYTES = 2**20
_MOST_PAGES = 4096


def publish(server: StoreServer, setup: bytes) -> None:
    pages = [setup[start : start + _PAGE_BYTES] for start in range(0, len(setup), _PAGE_BYTES)]
    with closing(server.coordinator(_RUN)) as store:
        for key, value in (*enumerate(pages), ("count", str(len(pages)).encode())):
            store.swap(str(key), store.read([str(key)])[0], value)


def fetch(endpoint: Endpoint, timeout: float) -> bytes:
    """Raises `CoordinatorUnavailable`."""
    with closing(TcpCoordinator(endpoint, _RUN, timeout)) as store:
        (count,) = store.read(["count"])
        if not (count and len(count) < 10 and count.isdigit() and int(count) <= _MOST_PAGES):
            raise CoordinatorUnavailable(f"The machine at {endpoint[0]} does not have the set-up record.")
        return b"".join(store.read([str(page)])[0] or b"" for page in range(int(count)))
