"""The coordinator on etcd v3."""

import hashlib
import time
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress

from lightning_ft.coordinator.etcd_cluster import EtcdCluster, EtcdFailure, EtcdIsFull, Json
from lightning_ft.coordinator.layout import RETENTION_S, run_prefix
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.errors import ConfigurationError

# Within etcd's defaults for --max-txn-ops and --max-request-bytes.
_MAX_OPERATIONS = 128
_MAX_COMPARED_BYTES = 2**18
_RENEWALS_PER_RETENTION = 1000


class EtcdCoordinator:
    """All keys of a run hang on one lease, which writes renew."""

    def __init__(self, url: CoordinatorUrl, timeout: float, retention_s: int = RETENTION_S) -> None:
        self._cluster = EtcdCluster(url)
        self._prefix = run_prefix(url.run)
        self._timeout = timeout
        self._retention_s = retention_s
        # It follows from the name, so all machines use the same one.
        self._lease = str(int.from_bytes(hashlib.sha256(self._prefix.encode()).digest()[:7], "big") + 1)
        self._renew_at = float("-inf")
        self._has_seen_the_run = False

    def read(self, keys: Sequence[str]) -> list[bytes | None]:
        names = [(self._prefix + key).encode() for key in keys]
        if len(names) <= _MAX_OPERATIONS:
            ranges = [{"key": _text(name)} for name in names]
        else:
            ranges = [{"key": _text(min(names)), "range_end": _text(max(names) + b"\0")}]
        found = {b64decode(entry["key"]): entry for entry in self._fetch(ranges, time.monotonic() + self._timeout)}
        self._has_seen_the_run |= bool(found)
        return [_value(found.get(name)) for name in names]

    def swap(self, key: str, expected: bytes | None, value: bytes | None) -> bytes | None:
        deadline = time.monotonic() + self._timeout
        where = {"key": _text((self._prefix + key).encode())}
        if value is None:
            write = {"request_delete_range": where}
        else:
            write = {"request_put": {**where, "value": _text(value), "lease": self._lease}}
        # Each further round follows an answer which says that nothing was written.
        while True:
            if time.monotonic() >= self._renew_at or not self._cluster.is_answering:
                self._renew(deadline)  # which also finds a member that answers
            if expected is None:
                condition = {"target": "CREATE", "create_revision": "0"}
            elif len(expected) <= _MAX_COMPARED_BYTES:
                condition = {"target": "VALUE", "value": _text(expected)}
            else:  # the old and the new value might not fit in one request
                entry = next(iter(self._fetch([where], deadline)), None)
                if entry is None or _value(entry) != expected:
                    return _value(entry)
                condition = {"target": "MOD", "mod_revision": entry["mod_revision"]}
            compare = {**where, "result": "EQUAL", **condition}
            request = {"compare": [compare], "success": [write], "failure": [{"request_range": where}]}
            try:
                answer = self._cluster.tell("kv/txn", request, deadline)
            except EtcdFailure as failure:
                if "lease not found" in str(failure):
                    continue
                # A run that is under way trains on until etcd is mended. A new one would only wait in silence.
                if isinstance(failure, EtcdIsFull) and not self._has_seen_the_run:
                    raise ConfigurationError(str(failure)) from None
                raise
            self._has_seen_the_run = True
            if answer.get("succeeded"):
                return value
            current = _value(next(iter(_entries(answer)), None))
            if current != expected:
                return current

    def close(self) -> None:
        self._cluster.close()

    def _fetch(self, ranges: Sequence[Json], deadline: float) -> list[Json]:
        request = {"success": [{"request_range": each} for each in ranges]}
        return _entries(self._cluster.ask("kv/txn", request, deadline))

    def _renew(self, deadline: float) -> None:
        self._fetch([{"key": _text(self._prefix.encode())}], deadline)  # a stream's errors would not log us in
        if not int(self._cluster.ask("lease/keepalive", {"ID": self._lease}, deadline).get("TTL", 0)):
            # Another machine may be first. If there is still no lease, the write says so.
            with suppress(EtcdFailure):
                self._cluster.tell("lease/grant", {"ID": self._lease, "TTL": self._retention_s}, deadline)
            self._fetch([{"key": _text(self._prefix.encode())}], deadline)
        self._renew_at = time.monotonic() + self._retention_s / _RENEWALS_PER_RETENTION


def _entries(answer: Json) -> list[Json]:
    return [entry for response in answer.get("responses", ()) for entry in response["response_range"].get("kvs", ())]


def _value(entry: Json | None) -> bytes | None:
    return None if entry is None else b64decode(entry.get("value", ""))


def _text(data: bytes) -> str:
    return b64encode(data).decode()
