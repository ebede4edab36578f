"""Performs operations whose tensors stay on the GPUs. Only headers and receipts go through the host.

Each set of ranks gets a group of the devices beside the view. A process is in one collective at a time, and has seen
it end before it launches the next, so its several communicators cannot wait for each other.
"""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from typing_extensions import override

from lightning_ft.transport.backend import GradientBackend
from lightning_ft.transport.channel import Channel
from lightning_ft.transport.device_group import DeviceGroup
from lightning_ft.transport.operations import Operation
from lightning_ft.transport.peers import Parcels, Peers
from lightning_ft.transport.subchannel import Subchannel


class DeviceOperations:
    """One for a worker's whole life."""

    def __init__(self, like: GradientBackend) -> None:
        self._like = like
        self._backends: dict[frozenset[int], GradientBackend] = {}
        self._steps: dict[frozenset[int], int] = {}

    def job(self, operation: Operation, members: Sequence[int], step: int) -> Callable[[Channel], list[Tensor]]:
        """`Operation.perform`, for one with all its ranks present. Call it on the stream that has made the inputs.

        `step`: how many have committed. Only a whole one vouches for a link, which may carry just small collectives.
        """
        if (ranks := frozenset(operation.ranks)) not in self._backends:
            self._backends[ranks], self._steps[ranks] = self._like.for_other_ranks(), 0
        backend = self._backends[ranks]
        if step > self._steps[ranks]:
            self._steps[ranks] = step
            backend.forgive()
        self.await_release()
        backend.await_own_kernels()
        stream = torch.cuda.current_stream(backend.device)

        def perform(channel: Channel) -> list[Tensor]:
            backend.enter(stream)
            return operation.perform_with(_DevicePeers(operation, channel, members, backend))

        return perform

    def await_release(self) -> None:
        """See `GradientBackend.await_release`."""
        for backend in (self._like, *self._backends.values()):
            backend.await_release()


class _DevicePeers(Peers):
    """Each transfer is one all-to-all, and so is made by all the ranks, with at most one tensor for each peer."""

    def __init__(
        self, operation: Operation, channel: Channel, members: Sequence[int], backend: GradientBackend
    ) -> None:
        super().__init__(operation.rank, operation.ranks, channel, members, backend.device)
        self._order = sorted(self.present, key=members.index)
        self._subchannel = Subchannel.of(channel, tuple(map(members.index, self._order)))
        self._backend = backend

    @override
    def transfer(self, sends: Parcels, receives: Parcels) -> None:
        def swap(group: DeviceGroup | None) -> None:
            if group is not None:
                group.swap(*([dict(parcels).get(rank) for rank in self._order] for parcels in (receives, sends)))

        self._backend.run(self._subchannel, swap)

    @override
    def expect(self, receives: Parcels) -> Callable[[Parcels], None]:
        return lambda sends: self.transfer(sends, receives)

    @override
    def confirm(self, peers: Iterable[int]) -> None:
        """A transfer is confirmed when it returns."""
