"""Which machines may drop a hung replica on the strength of another's state."""

import pytest

from lightning_ft.membership.records import Host, Machine, RunSpec
from lightning_ft.membership.rules import awaited

SPEC = RunSpec(size=4, block_size=2, call=0, fitting=True, can_restart=True)


def machine(**facts):
    return Machine(Host("a", "a", "a", 1, 2), SPEC, **{"keeps": True, "stuck": True} | facts)


def test_one_that_another_waits_for():
    assert awaited({0: machine(), 1: machine(paused=True, stuck=False)}) == (1,)


@pytest.mark.parametrize("other", [{"paused": True}, {"stuck": False}, {"keeps": False}, {"leaves": True}])
def test_none_if_the_other_may_not_outlast_it(other):
    assert awaited({0: machine(**other), 1: machine(paused=True)}) == ()
