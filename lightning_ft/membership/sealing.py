"""Records as the coordinator stores them. None can run code, and with a token only its holders can write one."""

import hmac
import zlib
from typing import TypeVar

import msgspec

from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.membership.records import ControllerRecord, Machine, RunSpec, State

PROTOCOL = 6
"""Raised whenever replicas or supervisors of two releases could misunderstand each other."""
TOKEN_VARIABLE = "LIGHTNING_FT_TOKEN"
MAX_RECORD_BYTES = 16 * 2**20
"""Before compression."""
MAX_REPLICAS = 2**17

_MAGIC = b"LFT"
_HEADER_BYTES = len(_MAGIC) + 2
_SIGNATURE_BYTES = 32
_MOST_COUNTED = 2**53
"""Leaves room to count on within a record's 64 bits."""

R = TypeVar("R", State, Machine, ControllerRecord)
STATE, CONTROLLER = "state", "chair"
"""The same in every release, so that machines of two releases see each other, and the newcomer is turned away."""


class Unreadable(Exception):
    """Its text says how the writer differs from this machine."""


class Sealer:
    """Encodes and signs records, and checks and decodes them."""

    def __init__(self, token: bytes | None) -> None:
        self._token = token

    def seal(self, key: str, record: State | Machine | ControllerRecord) -> bytes:
        body = zlib.compress(msgspec.msgpack.encode(record), 1)
        return _MAGIC + bytes([PROTOCOL, self._token is not None]) + self._signature(key, body) + body

    def open(self, key: str, sealed: bytes, kind: type[R]) -> R:
        header, body = sealed[:_HEADER_BYTES], sealed[_HEADER_BYTES + _SIGNATURE_BYTES :]
        if not header.startswith(_MAGIC) or not body:
            raise Unreadable("something other than lightning-ft writes under its name")
        protocol, signed = header[len(_MAGIC) :]
        if protocol != PROTOCOL:
            raise Unreadable(
                f"it speaks protocol version {protocol}, and this machine {PROTOCOL}; install the same lightning-ft"
            )
        if bool(signed) != (self._token is not None):
            raise Unreadable(f"{TOKEN_VARIABLE} is set {'there, and not here' if signed else 'here, and not there'}")
        if not hmac.compare_digest(sealed[_HEADER_BYTES:][:_SIGNATURE_BYTES], self._signature(key, body)):
            raise Unreadable(f"it has another {TOKEN_VARIABLE}" if signed else "its record is damaged")
        try:
            # A body that is cut off at the limit does not decode.
            record = msgspec.msgpack.decode(zlib.decompressobj().decompress(body, MAX_RECORD_BYTES), type=kind)
        except (zlib.error, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Unreadable(f"its record is malformed or over {MAX_RECORD_BYTES} bytes ({error})") from None
        if not _is_consistent(record):
            raise Unreadable("its record contradicts itself")
        return record

    def key_for_replicas(self, lineage: str) -> bytes | None:
        return None if self._token is None else hmac.digest(self._token, f"replicas of {lineage}".encode(), "sha256")

    def _signature(self, key: str, body: bytes) -> bytes:
        return hmac.digest(self._token or b"", b"record " + key.encode() + b"\0" + body, "sha256")


def _is_consistent(record: State | Machine | ControllerRecord) -> bool:
    """Whether indexing by its slots and blocks, and adding to its counts, is safe."""
    spec: RunSpec = record.spec
    if not 0 < spec.block_size <= spec.size <= MAX_REPLICAS or spec.size % spec.block_size:
        return False
    if isinstance(record, Machine):
        return record.memory is None or (record.memory.spec == spec and _is_consistent(record.memory))
    if isinstance(record, ControllerRecord):
        return True
    counts = (record.version, record.generation, record.next_view, record.fruitless_generations)
    if not all(0 <= count < _MOST_COUNTED for count in counts):
        return False
    slots = [*record.lent, *record.guests, *record.wanted, *record.unclaimed]
    if not all(0 <= slot < spec.size for slot in slots) or not all(each in spec.annexes for each in record.annexes):
        return False
    if record.view is None:
        return True
    view, slots = record.view, record.view.slots
    return (
        slots == sorted(set(slots))
        and {view.leader, *view.joiners, *view.owners} <= set(slots)
        and len(view.owners) == spec.size
        and 0 <= slots[0] <= slots[-1] < spec.size
        and set(map(record.block_of, slots)) == record.hosts.keys() <= {*spec.blocks, *record.annexes}
    )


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

    def read_machines(self, known: State | None) -> tuple[bytes | None, dict[int, Machine]]:
        """The stored state, and by block the records of the machines that are at this call."""
        # Until there is a view, any annex may have the machine that remembers one.
        blocks = [*self._spec.blocks, *(known.annexes if known and known.view else self._spec.annexes)]
        keys = [machine_key(block) for block in blocks]
        state, *stored = self._coordinator.read([STATE, *keys])
        machines = {}
        for block, key, sealed in zip(blocks, keys, stored, strict=True):
            machine = self.open(key, sealed, Machine)
            if not isinstance(machine, Machine) or machine.spec != self._spec:
                continue
            if [status.id.slot for status in machine.statuses] == list(self._spec.slots_of(block)):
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
