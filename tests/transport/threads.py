"""A real gloo group whose ranks are threads of this process."""

from concurrent.futures import ThreadPoolExecutor

from torch.distributed import HashStore

from lightning_ft.transport.group import Group
from tests.transport.processes import PATIENCE_S


class Ranks:
    def __init__(self, size, *, full_mesh=True, host="127.0.0.1"):
        store, self.size = HashStore(), size
        self.groups = [
            Group(lambda: store, "g", rank, size, timeout=PATIENCE_S, fast=True, full_mesh=full_mesh, host=host)
            for rank in range(size)
        ]

    def run(self, work):
        """Returns what `work(channel)` returns on each rank."""
        with ThreadPoolExecutor(self.size) as pool:
            return list(pool.map(lambda group: group.run(work), self.groups))

    def close(self):
        for group in self.groups:
            group.close()
        assert all(group.wait_released(PATIENCE_S) for group in self.groups)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.close()
