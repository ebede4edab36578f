from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_ft.engine.policy import Backlog

SIZE = 5
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
members = st.lists(st.integers(0, SIZE - 1), min_size=1, unique=True).map(sorted)


def shares(backlog, asked, steps_left):
    return {slot: Backlog(backlog.windows).share_of(slot, asked, SIZE, steps_left) for slot in asked}


@seeded
@given(history=st.lists(members, min_size=1, max_size=30))
def test_each_batch_is_computed_once_or_given_up(history):
    """Work is dealt to the last step's members, some of which are lost by the end of this one."""
    backlog, computed, asked = Backlog(), [], list(range(SIZE))
    for step, alive in enumerate(history):
        dealt = shares(backlog, asked, len(history) - step)
        made_up = [window for slot in alive for window in dealt.get(slot, ())]
        computed += made_up + [(slot, (step,)) for slot in alive]
        backlog.settle(made_up, [(slot, (step,)) for slot in range(SIZE) if slot not in alive])
        asked = alive
    given_up = backlog.give_up()
    assert Counter(computed + given_up) == Counter((s, (step,)) for s in range(SIZE) for step in range(len(history)))
    assert not backlog.windows
    if len(history) == 1 or set(history[-2]) <= set(history[-1]):
        assert all(positions == (len(history) - 1,) for _, positions in given_up)


@seeded
@given(asked=members, steps=st.integers(1, 60))
def test_an_absence_costs_only_its_share(asked, steps):
    """A step takes as long as its busiest member."""
    backlog, extra, absent = Backlog(), 0, set(range(SIZE)) - set(asked)
    for step in range(steps):
        dealt = shares(backlog, asked, steps - step)
        extra += max(map(len, dealt.values()))
        backlog.settle((window for share in dealt.values() for window in share), [(slot, (step,)) for slot in absent])
    assert extra == -(-len(absent) * (steps - 1) // len(asked))
    assert len(backlog.windows) == len(absent)


@seeded
@given(missed=st.integers(0, 200), steps=st.integers(1, 60))
def test_a_long_backlog_is_spread_over_the_rest_of_the_epoch(missed, steps):
    """As a snapshot of an earlier release may hold."""
    backlog = Backlog((0, (position,)) for position in range(missed))
    for step in range(steps):
        dealt = shares(backlog, list(range(SIZE)), steps - step)
        assert max(map(len, dealt.values())) <= -(-missed // (steps * SIZE))
        backlog.settle((window for share in dealt.values() for window in share), ())
    assert not backlog.windows
