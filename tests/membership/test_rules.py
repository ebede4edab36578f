import pytest

from lightning_ft.membership.rules import Obstacle, Wait, assign_shards, next_view
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus, View

VIEW = View(4, 0, (ReplicaId(0, 0), ReplicaId(1, 0), ReplicaId(2, 0)), (), 0, (0, 1, 2))


def working(slot):
    return SlotStatus(ReplicaId(slot, 0), True, True)


def dead(slot, replaceable=True):
    return SlotStatus(ReplicaId(slot, 0), False, replaceable)


def reported(slot, rounds=10, admitting=False, after=4):
    return SlotStatus(ReplicaId(slot, 0), True, True, Report(after, True, rounds, admitting))


def joiner(slot):
    return SlotStatus(ReplicaId(slot, 1), True, True, Report(-1, False, 0, True))


def decide(*statuses, previous=VIEW, generation=0, min_replicas=1):
    return next_view(previous, statuses, number=5, generation=generation, min_replicas=min_replicas)


def test_an_intact_view_stays():
    assert decide(working(0), working(1), working(2)) == Wait(Obstacle.UNCHANGED)


def test_a_silent_member_is_awaited_and_never_left_out():
    assert decide(dead(0), reported(1), working(2)) == Wait(Obstacle.UNREPORTED, (2,))


def test_a_report_about_an_earlier_view_does_not_count():
    assert decide(dead(0), reported(1), reported(2, after=3)) == Wait(Obstacle.UNREPORTED, (2,))


def test_survivors_take_the_lost_leaders_role_and_shard():
    assert decide(dead(0), reported(1), reported(2)) == View(5, 0, (ReplicaId(1, 0), ReplicaId(2, 0)), (), 1, (2, 1, 2))


def test_a_joiner_waits_until_all_stand_between_the_same_steps():
    for other in (reported(2), reported(2, rounds=9, admitting=True)):
        assert decide(joiner(0), reported(1, admitting=True), other).slots == [1, 2]
    view = decide(joiner(0), reported(1, admitting=True), reported(2, admitting=True))
    assert (view.slots, view.joiners, view.leader, view.owners) == ([0, 1, 2], (0,), 1, (0, 1, 2))


def test_joiners_alone_hold_no_state():
    assert decide(joiner(0), dead(1), joiner(2)) == Wait(Obstacle.NO_STATE)


def test_below_the_minimum_the_step_under_way_is_finished_and_then_the_run_waits():
    assert decide(dead(0), reported(1), dead(2), min_replicas=2).slots == [1]
    assert decide(dead(0), reported(1, admitting=True), dead(2), min_replicas=2) == Wait(Obstacle.TOO_FEW, (0, 2))


def test_the_roll_call_awaits_replacements_but_not_retired_slots():
    assert decide(reported(0), dead(1), working(2), previous=None) == Wait(Obstacle.UNREPORTED, (1, 2))
    assert decide(dead(0, replaceable=False), reported(1), reported(2), previous=None).leader == 1


def test_a_new_generation_has_its_own_roll_call_and_goes_on_numbering():
    view = decide(reported(0, after=-1), reported(1, after=-1), reported(2, after=-1), generation=1)
    assert (view.number, view.generation, view.joiners) == (5, 1, ())


def test_adopted_shards_are_spread_evenly_and_stay_within_a_step():
    first = assign_shards(8, [0, 3, 5])
    assert sorted(first.count(slot) for slot in (0, 3, 5)) == [2, 3, 3]
    second = assign_shards(8, [0, 5], first)
    assert all(new == old for new, old in zip(second, first, strict=True) if old != 3)


def waiting(slot, patience, rounds=10):
    return SlotStatus(ReplicaId(slot, 0), True, True, Report(4, True, rounds, True, patience))


def decide_patiently(*statuses, min_replicas=1):
    return next_view(VIEW, statuses, number=5, generation=0, min_replicas=min_replicas, patient=True)


@pytest.mark.parametrize("patience", ["replacements", "all"])
def test_patient_members_get_no_view_until_every_slot_is_filled(patience):
    assert decide_patiently(joiner(0), waiting(1, patience), dead(2)) == Wait(Obstacle.INCOMPLETE, (2,), patience)
    assert decide_patiently(joiner(0), waiting(1, patience), joiner(2)).joiners == (0, 2)


def test_patience_counts_only_if_the_members_and_the_controller_both_have_it():
    assert decide_patiently(dead(0), waiting(1, "none"), waiting(2, "none")).slots == [1, 2]
    assert decide(dead(0), waiting(1, "all"), waiting(2, "all")).slots == [1, 2]


def test_a_member_that_is_behind_gets_a_view_to_catch_up_in_before_the_wait():
    for other in (reported(2), waiting(2, "all", rounds=9)):
        assert decide_patiently(dead(0), waiting(1, "all"), other).slots == [1, 2]


def test_the_minimum_holds_for_members_that_would_go_on_without_replacements():
    decision = decide_patiently(dead(0), waiting(1, "replacements"), dead(2), min_replicas=2)
    assert decision == Wait(Obstacle.TOO_FEW, (0, 2))
