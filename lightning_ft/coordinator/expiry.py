"""Keeps a long-lived `TCPStore` from filling up."""

from collections import defaultdict

from torch.distributed import TCPStore

from lightning_ft.coordinator.layout import EMPTY, LOCKED, RETENTION_S, ROOT, write_counter


class KeyExpiry:
    """Removes deleted keys, and all keys of idle runs. It lives in the server's process, so no lock outlasts it."""

    def __init__(self, store: TCPStore) -> None:
        self._store = store
        self._last_written: dict[str, tuple[bytes, float]] = {}

    def expire(self, now: float) -> None:
        runs: dict[str, list[str]] = defaultdict(list)
        for key in self._list_keys():
            if key.startswith(ROOT):
                runs[key.removeprefix(ROOT).partition("/")[0]].append(key)
        self._last_written = {run: self._look_at(run, now) for run in runs}
        for run, keys in runs.items():
            count, since = self._last_written[run]
            for key in keys:
                if key != write_counter(run):
                    self._remove(key, self._peek(key) if now - since >= RETENTION_S else EMPTY)
            if now - since >= RETENTION_S and self._peek(write_counter(run)) == count:
                self._store.delete_key(write_counter(run))
                del self._last_written[run]

    def _list_keys(self) -> list[str]:
        try:
            return self._store.list_keys()
        except UnicodeDecodeError:  # another program's key must not end the coordinator
            return []

    def _look_at(self, run: str, now: float) -> tuple[bytes, float]:
        count = self._peek(write_counter(run))
        before = self._last_written.get(run)
        return before if before and before[0] == count else (count, now)

    def _peek(self, key: str) -> bytes:
        """Unlike `get`, it does not wait for an absent key."""
        return self._compare_set(key, LOCKED, LOCKED)

    def _remove(self, key: str, expected: bytes) -> None:
        if self._compare_set(key, expected, LOCKED) == LOCKED:
            self._store.delete_key(key)

    def _compare_set(self, key: str, expected: bytes, value: bytes) -> bytes:
        return self._store.compare_set(key, expected, value)  # type: ignore[arg-type]
