"""The strategy's arguments, and the checks of any argument."""

import signal
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Literal

from lightning_ft.deadlines import NEVER_S
from lightning_ft.errors import ConfigurationError

InitSync = bool | Literal["auto"]
BatchPolicy = Literal["auto", "fixed", "elastic", "wait"]
Reduction = Literal["auto", "ordered", "native"]
StartMethod = Literal["auto", "fork", "script", "spawn"]
OnLostDevice = Literal["stay", "leave"]
Duration = float | timedelta

_LEARNT = ("step_timeout", "auto")
_LONGEST_PACE_S = 600.0
_PACE_OF_NEVER_S = 10.0


@dataclass(frozen=True, kw_only=True)
class Settings:
    """See `FaultTolerantStrategy` for the meanings. Durations are in seconds."""

    min_replicas: int
    initial_replicas: int | None
    init_sync: InitSync
    batch_policy: BatchPolicy
    reduction: Reduction
    max_respawns: int
    on_lost_device: OnLostDevice
    heartbeat_timeout: float
    step_timeout: float | Literal["auto"]
    stall_timeout: float
    quorum_timeout: float
    replacement_timeout: float
    verify_every: int | None
    pre_barrier: bool
    pre_barrier_timeout: float
    fast_rendezvous: bool
    stop_signal: int | None
    start_method: StartMethod
    process_group_backend: str | None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> "Settings":
        given = {field.name: arguments[field.name] for field in fields(cls)}
        leasts = {"min_replicas": 1, "initial_replicas": given["min_replicas"], "max_respawns": 0, "verify_every": 1}
        for name, least in leasts.items():
            if given[name] is not None or name not in ("initial_replicas", "verify_every"):
                given[name] = check_count(name, given[name], least=least)
        durations = [name for name in given if name.endswith("_timeout") and (name, given[name]) != _LEARNT]
        given |= {name: to_seconds(name, given[name]) for name in durations}
        return cls(**given)

    def __post_init__(self) -> None:
        check_choice("init_sync", self.init_sync, True, False, "auto")
        check_choice("batch_policy", self.batch_policy, "auto", "fixed", "elastic", "wait")
        check_choice("reduction", self.reduction, "auto", "ordered", "native")
        check_choice("on_lost_device", self.on_lost_device, "stay", "leave")
        check_choice("start_method", self.start_method, "auto", "fork", "script", "spawn")
        check_choice("process_group_backend", self.process_group_backend, None, "gloo", "nccl")
        check_choice("pre_barrier", self.pre_barrier, True, False)
        check_choice("fast_rendezvous", self.fast_rendezvous, True, False)
        if self.verify_every and self.batch_policy == "elastic":
            raise ConfigurationError(
                "verify_every commits the right gradient in place of a wrong one, and batch_policy='elastic' would go "
                "without it. Choose another batch_policy."
            )
        taken = {signal.SIGKILL, signal.SIGSTOP, signal.SIGINT, signal.SIGCHLD}
        if self.stop_signal is not None and self.stop_signal not in signal.valid_signals() - taken:
            raise ConfigurationError(
                f"stop_signal={self.stop_signal!r}: expected None or a signal such as signal.SIGUSR1, other than "
                "SIGKILL, SIGSTOP, SIGINT and SIGCHLD."
            )

    @property
    def start_timeout(self) -> float:
        """How long a replica may keep the others waiting before the first step."""
        return self.pre_barrier_timeout if self.pre_barrier else self.quorum_timeout

    @property
    def start_timeout_name(self) -> str:
        return "pre_barrier_timeout" if self.pre_barrier else "quorum_timeout"

    @property
    def pace(self) -> float:
        """`heartbeat_timeout`, for every wait that does not end by dropping a member for its silence.

        A huge one asks that nobody be dropped, and not that the start, the end or the news of a death take as long.
        """
        return self.heartbeat_timeout if self.heartbeat_timeout <= _LONGEST_PACE_S else _PACE_OF_NEVER_S

    @property
    def beat_interval(self) -> float:
        """Between a supervisor's heartbeats."""
        return self.pace / 10

    @property
    def late_after(self) -> float:
        """A supervisor that has been silent for this long is not counted on, though not yet dropped."""
        return 3 * self.beat_interval

    @property
    def transport_timeout(self) -> float:
        """A backstop for gloo, beyond every deadline that the supervisor enforces with a better message."""
        return min(max(self.stall_timeout, self.start_timeout) + self.quorum_timeout, NEVER_S)


def check_count(name: str, value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ConfigurationError(f"{name}={value!r}: expected a whole number, {least} or more.")
    return int(value)


def check_choice(name: str, value: object, *choices: object) -> None:
    # Comparing types keeps 1 from passing for True.
    if not any(type(value) is type(choice) and value == choice for choice in choices):
        raise ConfigurationError(f"{name}={value!r}: expected one of {', '.join(map(repr, choices))}.")


def to_seconds(name: str, value: Duration) -> float:
    """Returns the argument called `name` in seconds, `NEVER_S` at most, or raises if it is no positive duration."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not seconds > 0:
        raise ConfigurationError(
            f"{name}={value!r}: expected a positive number of seconds, inf for never, or a timedelta."
        )
    return float(seconds) if seconds < NEVER_S else NEVER_S
