"""Carries the founders' notes to a machine that has had no founder, through a member's store."""

from lightning_ft.quorum.coordinators.interface import Coordinator, CoordinatorUnavailable
from lightning_ft.quorum.coordinators.tcp import TcpCoordinator
from lightning_ft.quorum.coordinators.url import Endpoint

SHELF = "notes"
_PAGE_BYTES = 2**20
_MOST_PAGES = 4096


def shelve(store: Coordinator, notes: bytes) -> None:
    pages = [notes[start : start + _PAGE_BYTES] for start in range(0, len(notes), _PAGE_BYTES)]
    for key, value in (*enumerate(pages), ("count", str(len(pages)).encode())):
        store.swap(str(key), store.read([str(key)])[0], value)


def fetch(endpoint: Endpoint, timeout: float) -> bytes:
    """Raises `CoordinatorUnavailable`."""
    store = TcpCoordinator(endpoint, SHELF, timeout)
    try:
        (count,) = store.read(["count"])
        if not (count and len(count) < 10 and count.isdigit() and int(count) <= _MOST_PAGES):
            raise CoordinatorUnavailable(f"The machine at {endpoint[0]} does not have the founders' notes.")
        return b"".join(store.read([str(page)])[0] or b"" for page in range(int(count)))
    finally:
        store.close()
