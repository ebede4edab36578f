"""Durations as users give them: seconds or a `timedelta`."""

import math
from datetime import timedelta
from numbers import Real

from lightning_ft.errors import ConfigurationError

Duration = float | timedelta


def to_seconds(name: str, value: Duration) -> float:
    """Returns the argument called `name` in seconds, or raises if it is not a positive, finite duration."""
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if isinstance(seconds, bool) or not isinstance(seconds, Real) or not 0 < float(seconds) < math.inf:
        raise ConfigurationError(f"{name}={value!r}: expected a positive, finite number of seconds or a timedelta.")
    return float(seconds)
