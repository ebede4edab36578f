"""Carries the set-up record to a machine that has had no founder, through a member's store."""

from lightning_ft.coordinator.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.coordinator.tcp import TcpCoordinator
from lightning_ft.coordinator.url import Endpoint

SETUP_KEYS = "notes"
_PAGE_BYTES = 2**20
_MOST_PAGES = 4096


def publish_setup(store: Coordinator, setup: bytes) -> None:
    pages = [setup[start : start + _PAGE_BYTES] for start in range(0, len(setup), _PAGE_BYTES)]
    for key, value in (*enumerate(pages), ("count", str(len(pages)).encode())):
        store.swap(str(key), store.read([str(key)])[0], value)


def fetch(endpoint: Endpoint, timeout: float) -> bytes:
    """Raises `CoordinatorUnavailable`."""
    store = TcpCoordinator(endpoint, SETUP_KEYS, timeout)
    try:
        (count,) = store.read(["count"])
        if not (count and len(count) < 10 and count.isdigit() and int(count) <= _MOST_PAGES):
            raise CoordinatorUnavailable(f"The machine at {endpoint[0]} does not have the set-up record.")
        return b"".join(store.read([str(page)])[0] or b"" for page in range(int(count)))
    finally:
        store.close()
