"""A run's keys in the coordinator, read and written as records."""

from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.membership.records import ControllerRecord, Machine, RunSpec, State
from lightning_ft.membership.sealing import R, Sealer, Unreadable

STATE, CONTROLLER = "state", "chair"
"""The same in every release, so that machines of two releases see each other, and the newcomer is turned away."""


def machine_key(block: int) -> str:
    return f"machine/{block}"


class RunRecords:
    """Reads a run's records. They stay bytes until opened, since compare-and-set needs them as they were stored."""

    def __init__(self, coordinator: Coordinator, sealer: Sealer, spec: RunSpec) -> None:
        self.seal = sealer.seal
        self.swap = coordinator.swap
        self._coordinator = coordinator
        self._sealer = sealer
        self._spec = spec
        self._opened: dict[str, tuple[bytes, State | Machine | ControllerRecord | Unreadable]] = {}

    def read(self, key: str) -> bytes | None:
        return self._coordinator.read([key])[0]

    def read_machines(self) -> tuple[bytes | None, dict[int, Machine]]:
        """The stored state, and by block the records of the machines that are at this call."""
        keys = [machine_key(block) for block in self._spec.blocks]
        state, *stored = self._coordinator.read([STATE, *keys])
        machines = {}
        for block, (key, sealed) in enumerate(zip(keys, stored, strict=True)):
            machine = self.open(key, sealed, Machine)
            if not isinstance(machine, Machine) or machine.spec != self._spec:
                continue
            if [status.replica_id.slot for status in machine.statuses] == list(self._spec.slots_of(block)):
                machines[block] = machine
        return state, machines

    def open(self, key: str, sealed: bytes | None, kind: type[R]) -> R | Unreadable | None:
        """The same bytes give the same object."""
        if sealed is None:
            return None
        if key not in self._opened or self._opened[key][0] != sealed:
            try:
                self._opened[key] = sealed, self._sealer.open(key, sealed, kind)
            except Unreadable as problem:
                self._opened[key] = sealed, problem
        return self._opened[key][1]  # type: ignore[return-value]


class Watch:
    """For how long a key has kept its value."""

    def __init__(self) -> None:
        self.value: bytes | None = None
        self.still_s = 0.0
        self.changes = -1

    def see(self, value: bytes | None, elapsed_s: float) -> None:
        if self.changes < 0 or value != self.value:
            self.value, self.still_s, self.changes = value, 0.0, self.changes + 1
        else:
            self.still_s += elapsed_s
