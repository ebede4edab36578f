"""Records as the coordinator stores them. None can run code, and with a token only its holders can write one."""

import hmac
import zlib
from contextlib import suppress
from typing import TypeVar

import msgspec

from lightning_ft.coordinator.interface import Coordinator
from lightning_ft.membership import changes
from lightning_ft.membership.compression import compress, decompress
from lightning_ft.membership.records import Change, ControllerRecord, Machine, RunSpec, State, stamp_of

PROTOCOL = 7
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
LARGEST_READ_WHOLE = 2048
"""The bytes of a stored state, with about 50 machines. Below that, its changes are not worth their requests."""
_CHANGES_KEPT = 32

Record = State | Change | Machine | ControllerRecord
R = TypeVar("R", State, Change, Machine, ControllerRecord)
STATE, CONTROLLER = "state", "chair"
"""The same in every release, so that machines of two releases see each other, and the newcomer is turned away."""


class Unreadable(Exception):
    """Its text says how the writer differs from this machine."""


class Sealer:
    """Encodes and signs records, and checks and decodes them."""

    def __init__(self, token: bytes | None) -> None:
        self._token = token

    def seal(self, key: str, record: Record) -> bytes:
        body = compress(msgspec.msgpack.encode(record))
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
            record = msgspec.msgpack.decode(decompress(body, MAX_RECORD_BYTES), type=kind)
        except (zlib.error, ValueError, RecursionError, msgspec.DecodeError) as error:
            raise Unreadable(f"its record is malformed or over {MAX_RECORD_BYTES} bytes ({error})") from None
        if not _is_consistent(record):
            raise Unreadable("its record contradicts itself")
        return record

    def key_for_replicas(self, lineage: str) -> bytes | None:
        return None if self._token is None else hmac.digest(self._token, f"replicas of {lineage}".encode(), "sha256")

    def _signature(self, key: str, body: bytes) -> bytes:
        return hmac.digest(self._token or b"", b"record " + key.encode() + b"\0" + body, "sha256")


def _is_consistent(record: Record) -> bool:
    """Whether indexing by its slots and blocks, and adding to its counts, is safe."""
    if isinstance(record, Change):
        return True
    spec: RunSpec = record.spec
    if not 0 < spec.block_size <= spec.size <= MAX_REPLICAS or spec.size % spec.block_size:
        return False
    if spec.workers < 1 or spec.size % spec.workers:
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


def _change_key(version: int) -> str:
    """It sorts before `machine_key`, and so outside the range that a controller reads from etcd."""
    return f"change/{version % _CHANGES_KEPT}"


def is_large(stored_state: bytes | None) -> bool:
    return stored_state is not None and len(stored_state) > LARGEST_READ_WHOLE


class RunRecords:
    """Reads a run's records. They stay bytes until opened, since compare-and-set needs them as they were stored."""

    def __init__(self, coordinator: Coordinator, sealer: Sealer, spec: RunSpec) -> None:
        self.seal = sealer.seal
        self.swap = coordinator.swap
        self._coordinator = coordinator
        self._sealer = sealer
        self._spec = spec
        self._opened: dict[str, tuple[bytes, Record | Unreadable]] = {}

    def read(self, key: str) -> bytes | None:
        return self._coordinator.read([key])[0]

    def write_change(self, old: State, new: State) -> None:
        """Before `new` itself, so that it is there whichever controller announces that."""
        if old.view and new.view and (new.lineage, new.version) == (old.lineage, old.version + 1):
            key = _change_key(new.version)
            self.swap(key, self.read(key), self.seal(key, changes.between(old, new)))

    def catch_up(self, known: State | None, control: ControllerRecord) -> State | None:
        """The state that the controller announces, if the changes that are kept lead there from `known`."""
        if known is None or known.view is None or control.digest is None:
            return None
        versions = range(known.version, known.version + _CHANGES_KEPT + 1)
        stamps = [stamp_of(known.lineage, version) for version in versions]
        if control.stamp not in stamps:
            return None
        keys = [_change_key(version) for version in versions[1 : stamps.index(control.stamp) + 1]]
        stored = self._coordinator.read(keys) if keys else []
        with suppress(Exception):  # A change may be missing, or be that of another state.
            for key, sealed in zip(keys, stored, strict=True):
                known = changes.apply(known, self._sealer.open(key, sealed or b"", Change))
            if changes.digest_of(known) == control.digest and _is_consistent(known):
                return known
        return None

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
