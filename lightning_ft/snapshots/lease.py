"""One folder, one live job: how a lease is taken, renewed, lost and given up. It owns no clock, thread or file.

A process writes its *claim*, lists the folder, and adds its *held* file only if no other job has a file there. Of two
that do so at once, the later listing shows the other, so this needs neither locks nor compare-and-set. A job holds the
folder while one of its processes has both files.

Only the claim is renewed, so a holder that wakes up cannot bring back by accident what another job has removed. Time
decides when a silent holder is removed, and nothing else: safety does not depend on it.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots.format import snapshots_in
from lightning_ft.snapshots.holders import Holder, Job, holders_in
from lightning_ft.snapshots.stores import Store

RENEW_S = 3.0
EXPIRY_S = 20.0
"""For how long a claim must be seen to stay as it is."""


def is_held_by(job: Job, names: Collection[str]) -> bool:
    return any(
        holder.belongs_to(job) and holder.claim in names and holder.held in names for holder in holders_in(names)
    )


def rivals_of(job: Job, names: Collection[str]) -> list[Holder]:
    return [holder for holder in holders_in(names) if not holder.belongs_to(job)]


@dataclass
class _Watch:
    stamp: object
    seen_at: float
    silent_s: float = 0.0
    was_renewed: bool = False


class Lease:
    """One process's part in its job's hold on a folder. Any call may raise `OSError`, and may be made again."""

    def __init__(
        self, store: Store, own: Holder, now: Callable[[], float], is_alive: Callable[[Holder], bool | None]
    ) -> None:
        self.awaited: Holder | None = None
        """Who was in the way of the last attempt."""
        self._store = store
        self._own = own
        self._now = now
        self._is_alive = is_alive
        self._watches: dict[Holder, _Watch] = {}
        self._snapshots: set[str] | None = None
        """As of the last listing in which the job held the folder."""

    def hold(self) -> bool:
        """Takes or renews the lease. False: not yet. Raises `SnapshotError` if the folder is another job's."""
        own, names = self._own, self._list()
        if own.claim in names and own.held in names:
            self._store.touch(own.claim)
            self._clear_next_peer(names)
            return True
        if own.claim in names or own.held in names:
            self._remove(own)
        if self._others_have_written(names):
            raise SnapshotError(f"Another job has written to {self._store.path} since this one lost its lease.")
        rivals = rivals_of(own.job, names)
        if waiting := [rival for rival in rivals if not self._is_gone(rival, holds=rival.held in names)]:
            self.awaited = waiting[0]
            return False
        for rival in rivals:
            self._remove(rival)
        return self._take()

    def give_up(self) -> None:
        self._remove(self._own)
        for holder in holders_in(self._store.names()):
            if self._is_alive(holder) is False:
                self._remove(holder)

    def _take(self) -> bool:
        own = self._own
        self._store.touch(own.claim)
        names = self._list()
        if not (rivals := rivals_of(own.job, names)) and not self._others_have_written(names):
            self._store.touch(own.held)
            # This process may have been frozen since the listing, and its claim removed.
            if {own.claim, own.held} <= self._list():
                return True
        self.awaited = rivals[0] if rivals else self.awaited
        self._remove(own)
        return False

    def _list(self) -> set[str]:
        names = set(self._store.names())
        if is_held_by(self._own.job, names):
            self._snapshots = snapshots_in(names)
        self._watches = {
            holder: watch for holder, watch in self._watches.items() if {holder.claim, holder.held} & names
        }
        return names

    def _others_have_written(self, names: set[str]) -> bool:
        """If not, a lease that was lost can be taken again. Names cannot tell two jobs that resumed one run apart."""
        return self._snapshots is not None and not snapshots_in(names) <= self._snapshots

    def _is_gone(self, rival: Holder, *, holds: bool) -> bool:
        if (alive := self._is_alive(rival)) is False:
            return True
        watch = self._watch(rival)
        if holds and (alive or watch.was_renewed):
            raise SnapshotError(
                f"The snapshot folder {self._store.path} is in use by another job: {rival}. Wait for that job or end "
                "it, or give this one another folder. The machines of one job must name the same coordinator and run."
            )
        return watch.silent_s >= EXPIRY_S

    def _clear_next_peer(self, names: set[str]) -> None:
        """Clears away the job's lost machines. Each watches only the next, so that reads grow linearly."""
        peers = [holder for holder in holders_in(names) if holder.belongs_to(self._own.job)]
        peer = peers[(peers.index(self._own) + 1) % len(peers)]
        if peer != self._own and (self._is_alive(peer) is False or self._watch(peer).silent_s >= EXPIRY_S):
            self._remove(peer)

    def _watch(self, holder: Holder) -> _Watch:
        try:
            stamp = self._store.stamp_of(holder.claim)
        except FileNotFoundError:
            stamp = None
        now = self._now()
        watch = self._watches.setdefault(holder, _Watch(stamp, now))
        watch.was_renewed = stamp is not None and stamp != watch.stamp
        # A long gap between two looks may be an outage, in which the holder could not renew either.
        watch.silent_s = 0.0 if watch.was_renewed else watch.silent_s + min(now - watch.seen_at, RENEW_S)
        watch.stamp, watch.seen_at = stamp, now
        return watch

    def _remove(self, holder: Holder) -> None:
        self._store.remove(holder.claim)
        self._store.remove(holder.held)
