"""The summed gradients of one layout, and the jobs that fill them: on the host, or on the devices."""

from collections.abc import Callable, Mapping

from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.device_reduction import DeviceReducer
from lightning_ft.transport.reduction import Flats, Holdings, Reducer, Sums

Job = Callable[[Channel], None]


class Totals:
    """An attempt at a sum calls `begin`, and then runs jobs until each flat tensor has had its factor in one."""

    def __init__(self, buckets: Buckets, backend: GradientBackend, shards: int, *, ordered: bool) -> None:
        self._buckets = buckets
        self._backend = backend
        self._shards = shards
        self._ordered = ordered
        self._reducer: Reducer | DeviceReducer = Reducer([], shards, ordered=ordered)
        self._view = -1
        self._most_pieces = 0

    @property
    def flats(self) -> Flats:
        return self._reducer.totals

    def begin(self, view: int, most_pieces: int = 0) -> None:
        """`most_pieces`: that the ranks may hold in all in an `early_job`."""
        buckets, backend, reducer = self._buckets, self._backend, self._reducer
        self.release()
        self._most_pieces = most_pieces
        if backend.has_own_backend:
            self._reducer = DeviceReducer(buckets, backend.device, self._shards, ordered=self._ordered)
        elif view != self._view or (isinstance(reducer, Reducer) and reducer.totals_are_in_use):
            totals = [buckets.allocate(index) for index in range(len(buckets))]
            self._reducer, self._view = Reducer(totals, self._shards, ordered=self._ordered), view

    def release(self) -> None:
        """Frees what is on a device. The host's memory is kept for the next step."""
        self._backend.await_release()
        if isinstance(self._reducer, DeviceReducer):
            self._reducer.totals.clear()

    def job(self, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> Job:
        """See `Reducer.reduce`."""
        reducer = self._reducer
        if isinstance(reducer, Reducer):
            return lambda channel: reducer.reduce(channel, own, holdings, factors)
        reducer.reserve(factors, sum(map(len, holdings)))
        return self._backend.job(lambda group: reducer.reduce(group, own, holdings, factors))

    def reserve_early(self, index: int) -> Callable[[], bool]:
        """In a backward pass, which has just filled that flat tensor. Returns whether an `early_job` may sum it yet."""
        if isinstance(self._reducer, DeviceReducer):
            # From the pass's own stream, so that the optimizer and the next activations can have the memory back.
            self._reducer.reserve([index], self._most_pieces)
        return self._backend.mark()

    def early_job(self, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> Job:
        """On the group's thread."""
        reducer, backend = self._reducer, self._backend
        if isinstance(reducer, Reducer):
            return self.job(own, holdings, factors)
        return backend.job_on(backend.side_stream, lambda group: reducer.reduce(group, own, holdings, factors))
