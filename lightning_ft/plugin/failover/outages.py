"""Says once that a log cannot be written, and once that it can again."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from lightning_ft.engine.log import ReplicaLog
from lightning_ft.storage import storage_problem


class Outages:
    """A log is out from the first storage error of any of its parts until all of those have worked again."""

    def __init__(self, log: ReplicaLog) -> None:
        self._log = log
        self._lock = threading.RLock()  # TensorBoard writes on a thread.
        self._failing: dict[str, dict[str, int]] = defaultdict(dict)
        """By log and part, how many more times it has to work."""
        self._counts: Counter[str] = Counter()

    def __contains__(self, name: str) -> bool:
        return bool(self._failing.get(name))

    @contextmanager
    def surviving(self, name: str, part: str) -> Iterator[None]:
        """Any other error passes."""
        try:
            yield
        except Exception as error:
            if not self.failed(name, part, error):
                raise
        else:
            self.worked(name, part)

    def failed(self, name: str, part: str, error: Exception) -> bool:
        """Returns whether that is the disk's fault."""
        if (cause := storage_problem(error)) is None:
            return False
        with self._lock:
            begins = name not in self
            self._counts[name] += begins
            # On a disk that is nearly full, writes fail and work by turns. So each relapse asks for more proof.
            self._failing[name][part] = 4 ** (self._counts[name] - 1)
        if begins:
            self._log.say(f"{name} cannot write: {cause}. Training goes on; make room, or its log will have a gap")
            self._log.event("log_failed", log=name, cause=cause)
        return True

    def worked(self, name: str, part: str) -> None:
        if name not in self:
            return
        with self._lock:
            parts = self._failing[name]
            if part not in parts:
                return
            parts[part] -= 1
            if not parts[part]:
                del parts[part]
            if parts:
                return
        self._log.say(f"{name} can write again")
        self._log.event("log_recovered", log=name)
