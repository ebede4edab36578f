"""How far a log had got at each of the last rounds. What lies beyond a mark was written after that round."""

import json
import os
from pathlib import Path

# A lost leader may have contributed to two rounds that its successor has not completed.
_KEPT = 3
_SIZE = 256


class Marks:
    """A small file beside the event log, which the next leader reads."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._marks: dict[int, float] = {}
        self._descriptor: int | None = None

    def load(self, completed_rounds: int) -> float | None:
        """The position at the last completed round, if a leader has marked one."""
        try:
            marks = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return None
        self._marks = {round_: position for round_, position in marks if round_ <= completed_rounds}
        return self._marks[max(self._marks)] if self._marks else None

    def add(self, round_: int, position: float) -> None:
        self._marks = dict(sorted((self._marks | {round_: position}).items())[-_KEPT:])
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT, 0o666)
        # One small write of a fixed size, which a kill cannot tear.
        os.pwrite(self._descriptor, json.dumps(list(self._marks.items())).encode().ljust(_SIZE), 0)

    def remove(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None
        self._marks = {}
        self._path.unlink(missing_ok=True)
