"""The summed gradients of one layout, and the jobs that fill them: on the host, or on the devices."""

from collections.abc import Callable, Mapping

from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.buckets import Buckets
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.device_reduction import DeviceReducer
from lightning_ft.transport.reduction import Flats, Holdings, PartialSums, Reducer, Sums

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
        elif self._reducer.in_place:
            self._reducer = Reducer([], self._shards, ordered=self._ordered)

    def job(self, own: Sums, holdings: Holdings, factors: Mapping[int, float]) -> Job:
        """See `Reducer.reduce`."""
        reducer = self._reducer
        if isinstance(reducer, Reducer):
            return lambda channel: reducer.reduce(channel, own, holdings, factors)
        reducer.reserve(factors, sum(map(len, holdings)))
        return self._backend.job(lambda group: reducer.reduce(group, own, holdings, factors))

    def consuming_job(self, own: PartialSums, holdings: Holdings, factors: Mapping[int, float]) -> Job:
        """In place of `begin` and `job`, where a failure loses the step anyway. It needs no second copy of `own`."""
        self.release()
        subtrees, backend = dict(own.subtrees), self._backend
        if not backend.has_own_backend:
            totals = list(next(iter(subtrees.values())))
            self._reducer = on_host = Reducer(totals, self._shards, ordered=self._ordered, in_place=True)
            return lambda channel: on_host.reduce(channel, subtrees, holdings, factors)
        self._reducer = reducer = DeviceReducer(self._buckets, backend.device, self._shards, ordered=self._ordered)

        def one_at_a_time(group: DeviceGroup | None) -> None:
            for index, factor in factors.items():
                reducer.reserve([index], sum(map(len, holdings)))
                reducer.reduce(group, subtrees, holdings, {index: factor})
                for flats in subtrees.values():
                    flats[index] = reducer.totals[index][:0]

        return backend.job(one_at_a_time)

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
