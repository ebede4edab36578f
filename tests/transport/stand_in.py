"""A second gloo group in NCCL's place, so that everything round it runs without a GPU."""

from datetime import timedelta

from torch.distributed import ProcessGroupGloo

from lightning_ft.transport.records import Record
from lightning_ft.transport.sockets import shut_connections
from tests.transport.processes import FOREVER_S

_kept = []  # Gloo's destructor waits for a collective that it has not noticed failing.


class StandIn:
    """Like NCCL, it connects when told to, has no timeout of use, and leaves a collective only when it is aborted."""

    def __init__(self, store, rank, size):
        self.store, self.rank, self.size = store, rank, size
        self.listeners = None

    def eager_connect_single_device(self, device):
        options = ProcessGroupGloo._Options()
        options._devices = [ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=FOREVER_S)
        gloo = ProcessGroupGloo(self.store, self.rank, self.size, options)
        _kept.append(gloo)
        self.gloo = gloo
        self.listeners = [Record.parse(self.store.get(f"0/{rank}")).listener for rank in range(self.size)]

    def alltoall_base(self, *arguments):
        return self.gloo.alltoall_base(*arguments)

    def allreduce(self, tensors):
        return self.gloo.allreduce(tensors)

    def abort(self):
        if self.listeners:
            shut_connections(self.listeners[self.rank], set(self.listeners) - {self.listeners[self.rank]})
