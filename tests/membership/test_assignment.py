"""Who computes which shard, for any set of survivors."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_ft.membership.rules import assign_shards

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
orders_of_death = st.integers(1, 24).flatmap(lambda size: st.permutations(range(size)))


@seeded
@given(order=orders_of_death, lost=st.integers(0, 23))
def test_between_steps_each_keeps_its_own_shard_and_the_rest_are_spread_evenly(order, lost):
    slots = order[lost % len(order) :]
    owners = assign_shards(len(order), slots)
    load = Counter(owners)
    assert len(owners) == len(order) and load.keys() == set(slots)
    assert all(owners[slot] == slot for slot in slots)
    assert max(load.values()) - min(load.values()) <= 1
    assert assign_shards(len(order), sorted(slots)) == owners


@seeded
@given(order=orders_of_death, at_once=st.integers(1, 4))
def test_within_a_step_no_survivor_loses_a_shard_and_the_load_stays_even(order, at_once):
    owners = assign_shards(len(order), order)
    for lost in range(at_once, len(order), at_once):
        slots = sorted(order[lost:])
        before, owners = owners, assign_shards(len(order), slots, owners)
        load = Counter(owners)
        assert load.keys() == set(slots)
        assert all(new == old for new, old in zip(owners, before, strict=True) if old in slots)
        assert max(load.values()) - min(load.values()) <= 1
