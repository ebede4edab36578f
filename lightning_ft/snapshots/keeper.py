"""Holds a folder's lease for the length of a `fit`, on a thread, so that a slow store never holds the caller up."""

import os
import secrets
import threading
import time
from contextlib import suppress
from pathlib import Path

from lightning_ft.deadlines import LONGEST_SLEEP_S
from lightning_ft.errors import SnapshotError
from lightning_ft.events import say
from lightning_ft.snapshots import lease
from lightning_ft.snapshots.folder import SnapshotFolder
from lightning_ft.snapshots.holders import Holder, Job, is_alive

_TAKE_WITHIN_S = 180.0
"""Longer than a bucket takes to give up, and to say why."""
_GIVE_UP_WITHIN_S = 10.0
_RETRY_S = 0.5
_ANNOUNCE_AFTER_S = 2.0


class LeaseKeeper:
    """From `take` to `close`, the folder refuses this job's writes whenever the job does not hold it."""

    def __init__(self, folder: SnapshotFolder, job: Job, *, creates: bool = True) -> None:
        """Without `creates`, a missing folder is left alone, and the lease is taken when that appears."""
        self._folder = folder
        self._creates = creates
        self._own = Holder.this_process(job)
        self._lease = lease.Lease(folder.store, self._own, time.monotonic, is_alive)
        self._thread = threading.Thread(target=self._keep, name="lightning-ft-lease", daemon=True)
        self._settled, self._closed = threading.Event(), threading.Event()
        self._first_error: Exception | None = None

    def take(self, *, must_write: bool = True) -> None:
        """Waits for a silent holder. Call `close` even if it raises.

        Without `must_write`, a folder that cannot be written is tried again in the background.
        """
        path, started, has_said = self._folder.path, time.monotonic(), False
        self._thread.start()
        while not self._settled.wait(LONGEST_SLEEP_S):
            waited_s, awaited = time.monotonic() - started, self._lease.awaited
            if waited_s >= _TAKE_WITHIN_S:
                cause = f"another job is in the way: {awaited}" if awaited else "its file system does not answer"
                raise SnapshotError(
                    f"No lease on the snapshot folder {path} within {_TAKE_WITHIN_S:g} s, because {cause}. "
                    "See to that, or choose another folder."
                )
            if awaited and waited_s >= _ANNOUNCE_AFTER_S and not has_said:
                has_said = True
                say(f"{path} has the lease of {awaited}; waiting up to {lease.EXPIRY_S:g} s to see if that job lives")
        if isinstance(error := self._first_error, OSError):
            if must_write:
                raise self._folder.unwritable(error) from error
            say(f"this machine cannot write its lease to {path}, and keeps trying: {error}")
        elif error is not None:
            raise error
        self._folder.job = self._own.job

    def close(self) -> None:
        if os.getpid() != self._own.pid or self._closed.is_set():  # A fork has no part in the lease.
            return
        self._folder.job = ()
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_GIVE_UP_WITHIN_S)

    def _keep(self) -> None:
        path, pause_s = self._folder.path, 0.0
        while not self._closed.wait(pause_s):
            pause_s = lease.RENEW_S
            try:
                if not self._creates and isinstance(path, Path) and not path.exists():
                    pause_s = _RETRY_S
                elif not self._lease.hold():
                    # By chance, so that two that have met do not meet again. Not `random`, which the user has seeded.
                    pause_s = secrets.SystemRandom().uniform(0, _RETRY_S)
                    continue
            except Exception as error:  # Later ones matter only if a snapshot is refused, which then says why.
                if not self._settled.is_set():
                    self._first_error = error
            self._settled.set()
        with suppress(OSError):  # It will expire.
            self._lease.give_up()
