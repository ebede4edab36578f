"""How much each measure does."""

from dataclasses import dataclass

from benchmarks.workloads import LARGE_DEVICE, LARGE_GPT, SMALL_DEVICE, SMALL_GPT, Workload


@dataclass(frozen=True)
class Effort:
    name: str
    pairs: int
    """Interleaved runs of each system, for a ratio of step times or of start times."""
    steps: int
    """Timed steps of the small GPT in one run. The other workloads take fewer or more."""
    stretches: int
    """Interleaved runs of each system in the device-like measures."""
    kills: int
    """In all stretches together."""
    repeats: int
    """Of what takes seconds: freezes, heals, snapshots, a start of many replicas."""
    slow_peers: bool
    """Whether to wait for torchft's default timeouts, and for torchrun."""
    goodput_s: float
    """Of one stretch."""
    replica_counts: tuple[int, ...]
    beyond_ordered: int
    """How many replicas to count connections with."""
    light_members: int
    growth: float
    """The share of the full sizes at which tenfold growth is tried."""
    large: Workload = LARGE_GPT
    large_device: Workload = LARGE_DEVICE


FULL = Effort(
    "full",
    pairs=10,
    steps=20,
    stretches=6,
    kills=18,
    repeats=3,
    slow_peers=True,
    goodput_s=10,
    replica_counts=(4, 8, 16, 32),
    beyond_ordered=40,
    light_members=1024,
    growth=1.0,
)
QUICK = Effort(
    "quick",
    pairs=6,
    steps=8,
    stretches=2,
    kills=6,
    repeats=1,
    slow_peers=False,
    goodput_s=10,
    replica_counts=(4, 8),
    beyond_ordered=16,
    light_members=128,
    growth=0.2,
)
SMOKE = Effort(
    "smoke",
    pairs=1,
    steps=2,
    stretches=1,
    kills=1,
    repeats=1,
    slow_peers=False,
    goodput_s=2,
    replica_counts=(3, 4),
    beyond_ordered=4,
    light_members=8,
    growth=0.02,
    large=SMALL_GPT,
    large_device=SMALL_DEVICE,
)
"""Shows that a measure runs. Its figures mean nothing."""
