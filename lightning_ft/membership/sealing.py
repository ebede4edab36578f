"""Records as bytes. Nothing in them can run code, and with a token only its holders can write one that counts."""

import hmac
import zlib
from typing import TypeVar

import msgspec

from lightning_ft.membership.records import ControllerRecord, Machine, RunSpec, State

PROTOCOL = 2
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
    if record.view is None:
        return True
    view, slots = record.view, record.view.slots
    return (
        slots == sorted(set(slots))
        and {view.leader, *view.joiners, *view.owners} <= set(slots)
        and len(view.owners) == spec.size
        and {slot // spec.block_size for slot in slots} == record.hosts.keys() <= set(spec.blocks)
    )
