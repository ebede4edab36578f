"""What `latest_snapshot` answered while a job held the folder, which may write more before `fit` has the lease."""

import os
from typing import NamedTuple

from lightning_ft.snapshots.folder import SnapshotFolder
from lightning_ft.snapshots.format import snapshots_in
from lightning_ft.snapshots.holders import holders_in, is_alive
from lightning_ft.snapshots.stores import Location

_provisional: dict[Location, tuple[str | None, set[str]]] = {}
"""By folder: the answer, and the names that were there before it was given."""


class Update(NamedTuple):
    answered: str | None
    newest: str


def latest_in(folder: SnapshotFolder) -> str | None:
    _provisional.pop(folder.path, None)
    names = folder.names()
    entry = folder.latest()
    answer = None if entry is None else str(entry.path)
    if any(holder.pid != os.getpid() and is_alive(holder) is not False for holder in holders_in(names)):
        _provisional[folder.path] = answer, snapshots_in(names)
    return answer


def update_for(folder: SnapshotFolder) -> Update | None:
    """Call it with the lease. Only the next `fit` is told: a later one may mean to go back to that snapshot."""
    if folder.path not in _provisional:
        return None
    answer, snapshots = _provisional.pop(folder.path)
    # Spares a restart from reading its snapshot once more.
    entry = None if snapshots_in(folder.names()) <= snapshots else folder.latest()
    return Update(answer, str(entry.path)) if entry and str(entry.path) != answer else None
