"""Checks a committed step against its batch policy, without any of the engine's code."""

import math

import numpy as np

from simulation.model import Batch, Update, gradient_of
from simulation.scenario import MANUAL, Scenario


def flaw_in(scenario: Scenario, update: Update, *, owed: int, dropped: int) -> str | None:
    """`owed` and `dropped`: how many batches the engine, after this step, means to make up and has given up."""
    before, shares, size = update.before, update.shares, scenario.size
    window = range(before.position, min(before.position + scenario.accumulates, scenario.epoch_batches))
    is_fixed = scenario.settings.batch_policy != "elastic" and scenario.obstacle is None
    if is_fixed and shares.keys() != {(shard, position) for shard in range(size) for position in window}:
        return f"every batch once: it has the (shard, batch) pairs {list(shares)}"
    if again := [batch for batch in shares if batch in before.trained or batch[1] >= window.stop]:
        return f"every batch once: it has {again}, which are not due"
    windows = {(shard, position // scenario.accumulates) for shard, position in shares}
    if not all(math.isclose(share * len(windows), 1, rel_tol=1e-5) for share in shares.values()):
        return f"every batch once: it is not the mean of its batches, but {shares}"
    unaccounted = size * (before.epoch * scenario.epoch_batches + window.stop) - before.trained_in_all - len(shares)
    # A manual replica that is lost between its reduction and the commit counts as dropped, though it was not.
    if unaccounted > owed + dropped or (unaccounted < owed + dropped and scenario.obstacle != MANUAL):
        return f"every batch once: {unaccounted} are missing, of which {owed} are owed and {dropped} dropped"
    if is_fixed and scenario.settings.reduction == "ordered":
        expected = _tree_sum([_accumulated([(s, p) for p in window], update.weight) for s in range(size)])
        if update.gradient != (expected := expected * np.float32(1 / size)):
            return f"the same bits: its gradient is {update.gradient!r}, and {expected!r} without faults"
    return None


def _accumulated(batches: list[Batch], weight: float) -> np.float32:
    return sum((gradient_of(batch, weight) for batch in batches), np.float32(0))


def _tree_sum(values: list[np.float32]) -> np.float32:
    while len(values) > 1:
        values = [sum(values[first : first + 2], np.float32(0)) for first in range(0, len(values), 2)]
    return values[0]
