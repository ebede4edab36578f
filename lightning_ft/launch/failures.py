"""Tells accidents, which a replacement cures, from bugs, which it does not."""

import pickle
import signal
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass

from lightning_ft.errors import EXIT_RESUMABLE, FaultToleranceError, QuorumTimeout, ReplicaFailed
from lightning_ft.quorum.messages import Failed
from lightning_ft.quorum.vitals import Vitals

_MOST_CRASHES = 3
_SENT_FROM_OUTSIDE = (signal.SIGKILL, signal.SIGTERM, signal.SIGHUP)


class _ResumableQuorumTimeout(QuorumTimeout, SystemExit):
    code = EXIT_RESUMABLE


class _ResumableReplicaFailed(ReplicaFailed, SystemExit):
    code = EXIT_RESUMABLE


def resumable(error: QuorumTimeout | ReplicaFailed) -> FaultToleranceError:
    """The same error, which ends the program with status 75 if nobody catches it."""
    return (_ResumableQuorumTimeout if isinstance(error, QuorumTimeout) else _ResumableReplicaFailed)(*error.args)


@dataclass(frozen=True)
class Place:
    step: int
    evaluating: bool
    batch: int
    shard: int

    @classmethod
    def of(cls, vitals: Vitals) -> "Place":
        return cls(vitals.step, bool(vitals.evaluating), vitals.batch, vitals.shard)

    def __str__(self) -> str:
        phase = "evaluation" if self.evaluating else "training"
        return f"step {self.step} ({phase} batch {self.batch} of shard {self.shard})"


def describe_exit(status: int) -> tuple[str, bool]:
    """The cause in words, and whether it is a crash rather than somebody's doing."""
    if status >= 0:
        return f"exited with status {status}", True
    name = signal.Signals(-status).name if -status in set(signal.Signals) else f"signal {-status}"
    return f"killed by {name}", -status not in _SENT_FROM_OUTSIDE


def original_error(slot: int, failure: Failed) -> BaseException:
    """A replica's exception as the caller of `fit` should see it: of its own type, where that can be restored."""
    remote = ReplicaFailed(f"Replica {slot} raised:\n\n{failure.traceback}")
    with suppress(Exception):
        error = pickle.loads(failure.pickled or b"")
        error.__cause__ = None if isinstance(error, FaultToleranceError) else remote
        return error
    return remote


class FailureLedger:
    """Counts failures by place, across generations. Its methods raise `ReplicaFailed` when the run should end."""

    def __init__(self) -> None:
        self._exceptions: list[tuple[Place, int, Failed]] = []
        self._crashes: Counter[Place] = Counter()

    def raised(self, slot: int, place: Place, failure: Failed) -> None:
        # Places behind the survivors may come up again after a restart, but only the recent ones are worth keeping.
        self._exceptions = [*self._exceptions[-999:], (place, slot, failure)]
        same = [(s, f) for p, s, f in self._exceptions if p == place and f.origin == failure.origin]
        if failure.origin is not None and len(same) > 1:
            raise self._bug(f"The same exception was raised twice at {place}", *same[0])

    def crashed(self, place: Place, cause: str) -> None:
        self._crashes[place] += 1
        if self._crashes[place] >= _MOST_CRASHES:
            raise ReplicaFailed(
                f"{_MOST_CRASHES} replicas crashed or stalled at {place}; the last one: {cause}. Check that batch and "
                "the code that handles it, or raise stall_timeout if it is merely slow."
            )

    def everyone_lost(self, step: int, *, can_restart: bool) -> None:
        """An ordinary bug raises in every replica at once, each on its own shard, so no place fails twice."""
        recent = [(s, f) for p, s, f in self._exceptions if p.step == step]
        origins = Counter(failure.origin for _, failure in recent if failure.origin)
        if recent and (not can_restart or max(origins.values(), default=0) > 1):
            raise self._bug(f"No replica got past step {step}", *recent[0])

    @staticmethod
    def _bug(finding: str, slot: int, failure: Failed) -> ReplicaFailed:
        return ReplicaFailed(f"{finding}, so replacing replicas will not help. Replica {slot}:\n\n{failure.traceback}")
