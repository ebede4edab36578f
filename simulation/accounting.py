"""Checks a committed step against its batch policy, without any of the engine's code."""

import math

import numpy as np

from simulation.habits import Habit
from simulation.model import Batch, Commit, Own, gradient_of
from simulation.reference import mean_in_order
from simulation.scenario import Scenario


def flaw_in(scenario: Scenario, commit: Commit) -> str | None:
    """A worker's part has the shards of its twins, and so its share of the batches that are owed or dropped."""
    update, workers, policy = commit.update, scenario.workers, scenario.settings.batch_policy
    before, shares, size = update.before, update.shares, scenario.replicas
    owed, dropped, shards = (
        commit.owed / workers,
        commit.dropped / workers,
        range(commit.after.part, scenario.size, workers),
    )
    window = range(before.position, min(before.position + scenario.accumulates, scenario.epoch_batches))
    is_fixed = policy == "wait" or (policy != "elastic" and scenario.habits.obstacle is None)
    if is_fixed and shares.keys() != {(shard, position) for shard in shards for position in window}:
        return f"every batch once: it has the (shard, batch) pairs {list(shares)}"
    if again := [batch for batch in shares if batch in before.trained or batch[1] >= window.stop]:
        return f"every batch once: it has {again}, which are not due"
    windows = {(shard, position // scenario.accumulates) for shard, position in shares}
    if not all(math.isclose(share * len(windows), 1, rel_tol=1e-5) for share in shares.values()):
        return f"every batch once: it is not the mean of its batches, but {shares}"
    unaccounted = size * (before.epoch * scenario.epoch_batches + window.stop) - before.trained_in_all - len(shares)
    # A manual replica that is lost between its reduction and the commit counts as dropped, though it was not.
    if unaccounted > owed + dropped or (unaccounted < owed + dropped and Habit.MANUAL not in scenario.habits):
        return f"every batch once: {unaccounted} are missing, of which {owed:g} are owed and {dropped:g} dropped"
    is_plain = not scenario.habits.kinds and scenario.settings.verify_every in (None, 1) and workers == 1
    if is_fixed and is_plain and scenario.settings.reduction == "ordered":
        expected = mean_in_order([_accumulated([(s, p) for p in window], update.weight) for s in range(size)])
        if update.gradient != expected:
            return f"the same bits: its gradient is {update.gradient!r}, and {expected!r} without faults"
    return None


def _accumulated(batches: list[Batch], weight: float) -> np.float32:
    return sum((gradient_of(batch, weight, Own(), 0) for batch in batches), np.float32(0))
