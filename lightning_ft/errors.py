"""The errors that users can catch, and the one that only ever ends a replica."""

EXIT_RESUMABLE = 75
"""The exit status of an unfinished run that the same command resumes (EX_TEMPFAIL in sysexits.h)."""


class FaultToleranceError(Exception):
    """The base of every error that this package raises."""


class ConfigurationError(FaultToleranceError, ValueError):
    """An argument is wrong, or the program does something that we cannot run correctly."""


class TurnedAway(ConfigurationError):
    """This machine does not fit the run that it tried to join, which goes on without it."""


class PreBarrierTimeout(FaultToleranceError):
    """Some ranks did not arrive at the start."""


class QuorumTimeout(FaultToleranceError):
    """Too few replicas were available for too long."""


class InitMismatch(FaultToleranceError):
    """The replicas start from different weights, and `init_sync=False` forbids sending any."""


class ReplicaFailed(FaultToleranceError):
    """Replacing replicas does not help: the same failure keeps coming back, or no state is left."""


class CollectiveMismatch(FaultToleranceError):
    """The replicas took different paths through the program."""


class SnapshotError(FaultToleranceError):
    """A snapshot cannot be written, or does not fit the run that resumes from it."""


class ReplicasDiverged(FaultToleranceError):
    """The replicas' weights or learning rates differ, and no majority says which are right."""


class UnrelatedFailure(Exception):
    """Ends a replica for a reason that says nothing about the code or the batch that it was running."""
