"""Holds a job's replicas before a step, so that jobs can take turns without being started again."""

import time
from pathlib import Path

from benchmarks.commits import CommitLog

_POLL_S = 0.05


class Gate:
    """It is shut at first."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "gate"
        self.arrivals = CommitLog(folder / "arrivals")
        self.open(until_step=0)

    def open(self, until_step: int) -> float:
        """Returns the moment at which all go on together, by which each will have looked."""
        moment = time.monotonic() + 2 * _POLL_S
        draft = self._path.with_suffix(".draft")
        draft.write_text(f"{until_step} {moment}")
        draft.replace(self._path)
        return moment

    def go_through(self, slot: int, steps_done: int) -> None:
        if steps_done >= self._read()[0]:
            self.arrivals.append(slot, steps_done, 0)
            while steps_done >= self._read()[0]:
                time.sleep(_POLL_S)
        if (early_s := self._read()[1] - time.monotonic()) > 0:
            time.sleep(early_s)

    def _read(self) -> tuple[int, float]:
        until_step, moment = self._path.read_text().split()
        return int(until_step), float(moment)
