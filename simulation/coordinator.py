"""A key-value store, and a supervisor's connection to it."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from lightning_ft.coordinator.interface import CoordinatorUnavailable
from lightning_ft.membership.records import Change
from lightning_ft.membership.sealing import LARGEST_READ_WHOLE, STATE, R, Sealer
from simulation.kernel import Kernel, Process
from simulation.network import Computer, Network
from simulation.scenario import HEARTBEAT_TIMEOUT_S, Kind, Point

_TIMEOUT_S = HEARTBEAT_TIMEOUT_S / 2


class TicketSealer(Sealer):
    """Hands out a number for each record, at a fraction of the cost of encoding it."""

    def __init__(self, *, pads: bool) -> None:
        super().__init__(None)
        self._width = (LARGEST_READ_WHOLE + 1) * pads
        self._records: list[Any] = []
        self.changes_opened = 0

    def seal(self, key: str, record: object) -> bytes:
        self._records.append(record)
        return (b"%d" % (len(self._records) - 1)).ljust(self._width)

    def open(self, key: str, sealed: bytes, kind: type[R]) -> R:
        self.changes_opened += kind is Change
        return self._records[int(sealed)]


class Store:
    def __init__(self, computer: Computer) -> None:
        self.computer = computer
        self.process = Process("no store")
        self.process.alive = False
        self.values: dict[str, bytes] = {}
        self.mishaps: list[Kind] = []
        """What befalls the next writes."""
        self.on_state: Callable[[bytes], None] = lambda sealed: None

    def start(self, process: Process) -> None:
        self.process, self.values = process, {}

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        if self.values.get(key) == expected:
            if value is None:
                self.values.pop(key, None)
            else:
                self.values[key] = value
                if key == STATE:
                    self.on_state(value)
        return self.values.get(key)


class Client:
    def __init__(
        self, kernel: Kernel, network: Network, store: Store, computer: Computer, passes: Callable[[Point], None]
    ) -> None:
        self._kernel = kernel
        self._network = network
        self._store = store
        self._computer = computer
        self._passes = passes
        self._last_heard = kernel.now
        self._longest_silence_s = 0.0

    @property
    def longest_silence_s(self) -> float:
        return max(self._longest_silence_s, self._kernel.now - self._last_heard)

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        self._connect()
        values = self._store.values
        if len(keys) == 1:
            return [values.get(keys[0])]
        split = int(self._kernel.rng.random() * len(keys))
        late = [values.get(key) for key in keys[split:]]
        self._passes(Point.READ)
        self._connect()
        if values is not self._store.values:
            raise CoordinatorUnavailable("The connection was reset.")
        return [values.get(key) for key in keys[:split]] + late

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        store, decides = self._store, key == STATE
        self._passes(Point.BEFORE_DECISION if decides else Point.BEFORE_SWAP)
        values = store.values

        def land() -> None:
            if store.values is values and store.process.runs:
                store.swap(key, expected, value)

        if store.mishaps and (decides or self._kernel.rng.random() < 0.2):
            late = store.mishaps.pop() is Kind.LATE_SWAP
            self._kernel.note(f"the write of {key} {'is held up' if late else 'gets no reply'}")
            self._kernel.later(self._kernel.rng.random() * 4 * _TIMEOUT_S * late, land)
            self._time_out(_TIMEOUT_S)
        try:
            self._connect()
        except CoordinatorUnavailable:
            self._network.after_next_repair(land)  # It may be in a socket's buffer.
            raise
        stored = store.swap(key, expected, value)
        self._longest_silence_s, self._last_heard = self.longest_silence_s, self._kernel.now
        if decides:
            self._passes(Point.AFTER_DECISION)
        return stored

    def close(self) -> None:
        pass

    def _connect(self) -> None:
        kernel, network, store = self._kernel, self._network, self._store
        if network.slowdowns:
            kernel.sleep(network.latency_s() / 2)
        deadline, thread = kernel.now + _TIMEOUT_S, kernel.current
        while not network.connects(self._computer, store.computer) or (store.process.alive and store.process.pauses):
            if kernel.now >= deadline:
                self._time_out(0.0)
            network.after_next_repair(lambda: kernel.wake(thread))
            kernel.wait(deadline - kernel.now + 1e-9)
        if not store.process.alive:
            raise CoordinatorUnavailable("The coordinator refuses connections.")

    def _time_out(self, seconds: float) -> NoReturn:
        self._kernel.sleep(seconds)
        raise CoordinatorUnavailable("The coordinator does not answer.")
