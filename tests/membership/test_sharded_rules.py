"""The rules where a replica has several workers. Unless a test says otherwise, there are two replicas of two."""

import pytest
from msgspec.structs import replace

from lightning_ft.membership import endings, recovery, rules, spares
from lightning_ft.membership.failure_detector import FailureDetector
from lightning_ft.membership.records import Failure, Host, Location, Machine, Retirement, RunSpec, Start, State
from lightning_ft.membership.replicas import hold_every_part, in_whole_replicas, siblings_of, twins_among
from lightning_ft.membership.rules import Obstacle, Wait, assign_shards, joiners_to_admit, next_view
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus, View
from tests.membership.test_client import SETTINGS

SPEC = RunSpec(4, 1, 0, True, True, workers=2)
HOSTS = {block: Host(f"m{block}", f"m{block}", "", 1, 2) for block in range(4)}


def view_of(*slots):
    return View(4, 0, tuple(ReplicaId(slot, 0) for slot in slots), (), slots[0], assign_shards(4, slots, (), 2))


WHOLE = view_of(0, 1, 2, 3)


def statuses(letters, patience="none"):
    """For each slot: `b` between two steps, `s` within one, `f` a founder, `j` a joiner, `x` dead, `-` given up."""
    reports = {
        "b": Report(4, True, 10, True, patience),
        "s": Report(4, True, 10, False),
        "f": Report(-1, True, 0, False),
        "j": Report(-1, False, 0, True),
    }
    return [
        SlotStatus(ReplicaId(slot, int(letter == "j")), letter in reports, letter != "-", reports.get(letter))
        for slot, letter in enumerate(letters)
    ]


def decide(letters, patience="none", previous=WHOLE, **more):
    options = {"number": 5, "generation": 0, "min_replicas": 1, "patient": True, "workers": 2} | more
    return next_view(previous, statuses(letters, patience), **options)


def test_siblings_are_neighbours_and_twins_have_the_same_index():
    assert list(siblings_of(4, 3)) == [3, 4, 5]
    assert twins_among([0, 1, 2, 4, 5], 4, 3) == [1, 4]
    assert in_whole_replicas([0, 1, 3, 4, 5], 3) == [3, 4, 5]
    assert hold_every_part([0, 4, 5], 3)
    assert not hold_every_part([0, 1, 3, 4], 3)


def test_a_broken_replica_stays_until_the_step_is_taken_back():
    assert decide("sxss").slots == [0, 2, 3]


def test_between_steps_it_goes_whole_and_twins_get_its_shards():
    view = decide("bxbb")
    assert (view.slots, view.leader, view.owners) == ([2, 3], 2, (2, 3, 2, 3))


def test_it_stays_in_a_run_that_only_has_to_save():
    assert decide("bxxb", is_ending=True).slots == [0, 3]


@pytest.mark.parametrize("letters", ["xbxb", "jbjb", "sxsx"])
def test_the_state_is_lost_with_both_twins(letters):
    assert decide(letters) == Wait(Obstacle.NO_STATE)


def test_two_broken_replicas_hold_the_state_and_cannot_train():
    assert decide("bxxb") == Wait(Obstacle.TOO_FEW, (1, 2))


def test_a_broken_replica_stays_as_a_donor_if_it_alone_has_a_part():
    view = decide("bjxb")
    assert (view.slots, view.joiners) == ([0, 1, 3], (1,))


def test_min_replicas_counts_whole_ones():
    assert decide("bxbb", min_replicas=2) == Wait(Obstacle.TOO_FEW, (1,))


def test_patience_for_siblings_is_not_for_a_replica_that_is_all_gone():
    assert decide("bxbb", "siblings") == Wait(Obstacle.INCOMPLETE, (1,), "siblings")
    assert decide("xxbb", "siblings").slots == [2, 3]
    assert decide("xxbb", "replacements") == Wait(Obstacle.INCOMPLETE, (0, 1), "replacements")


def test_joiners_are_admitted_only_as_whole_replicas():
    rest = view_of(2, 3)
    assert decide("jxbb", previous=rest).slots == [2, 3]
    assert joiners_to_admit(rest, statuses("jxbb"), 2) == []
    assert decide("jjbb", previous=rest).joiners == (0, 1)


def test_a_first_view_has_only_whole_replicas():
    assert decide("f-ff", previous=None).slots == [2, 3]
    assert decide("f--f", previous=None) == Wait(Obstacle.TOO_FEW, (1, 2))


def test_lost_replicas_are_spread_over_the_whole_ones():
    assert assign_shards(8, [0, 1, 4, 5], (), 2) == (0, 1, 4, 5, 4, 5, 0, 1)


def running(view=WHOLE, spec=SPEC, **fields):
    hosts = {slot: HOSTS[slot] for slot in view.slots}
    return State("x", spec, 4, view=view, hosts=hosts, first_start=Start(0), start=Start(0), **fields)


def holder(slot, **fields):
    status = SlotStatus(ReplicaId(slot, 0), True, True)
    own = {"view_seen": 4, "statuses": (status,), "holds": True, "keeps": True, "kept": (slot,)}
    return Machine(HOSTS[slot], SPEC, "x", **own | fields)


def heir(slot):
    return holder(slot, holds=False, keeps=False, kept=(), has_heirs=True)


def test_a_machine_knows_which_parts_the_staying_others_keep():
    state = running(kept=rules.choose_kept({0: holder(0), 1: holder(1), 2: holder(2), 3: holder(3, leaves=True)}, 2))
    assert [rules.parts_kept_elsewhere(state, block, 2) for block in range(4)] == [{0, 1}, {0}, {0, 1}, {0, 1}]


def test_twins_on_one_machine_do_not_hide_a_third():
    assert rules.choose_kept({0: holder(0, kept=(0, 2)), 1: holder(1, kept=(4,)), 2: holder(2, kept=(6,))}, 2) == (0, 4)


@pytest.mark.parametrize(
    ("present", "is_coming"),
    [
        ({0: heir(0), 1: holder(1), 2: holder(2, leaves=True), 3: holder(3)}, True),
        ({0: holder(0, leaves=True), 1: heir(1), 2: holder(2, leaves=True), 3: holder(3)}, False),
        ({1: heir(1), 2: holder(2, leaves=True), 3: holder(3)}, False),
        ({1: heir(1), 2: holder(2), 3: holder(3)}, True),
        ({slot: holder(slot) for slot in range(4)}, False),
    ],
    ids=["a twin", "beside a leaver", "a leaver cannot wait for a machine", "others can", "none is missing"],
)
def test_the_last_holder_of_a_part_waits_only_for_heirs_that_can_be_admitted(present, is_coming):
    assert rules.heirs_are_coming(running(), present) is is_coming


def seconds_to_drop(state, machines, silent=()):
    detector, tick_s = FailureDetector(SETTINGS), SETTINGS.beat_interval
    for tick in range(200):
        beating = {block: m if block in silent else replace(m, beat=tick) for block, m in machines.items()}
        detector.observe(state.hosts, beating, tick_s)
        if absent := detector.absentees(state, broken=True, elapsed_s=tick_s):
            return tick * tick_s, list(absent)
    raise AssertionError("nobody is dropped")


@pytest.mark.parametrize(
    ("slots", "spec", "is_patient"),
    [
        ((0, 1, 2, 3), SPEC, False),
        ((0, 1, 2), SPEC, True),
        ((0, 1), replace(SPEC, size=2), False),
        ((0, 1), replace(SPEC, size=2, can_restart=False), True),
    ],
    ids=["with a twin", "without", "a single replica with snapshots", "one without"],
)
def test_the_silent_last_holder_of_a_part_gets_quorum_timeout(slots, spec, is_patient):
    seconds, blocks = seconds_to_drop(running(view_of(*slots), spec), {slot: holder(slot) for slot in slots}, [1])
    assert blocks == [1]
    assert (seconds >= SETTINGS.quorum_timeout) is is_patient


def test_it_is_not_waited_for_once_its_supervisor_has_ended():
    machines = {0: holder(0, refused_by=("m1",)), 1: holder(1), 2: holder(2)}
    seconds, blocks = seconds_to_drop(running(view_of(0, 1, 2)), machines, [1])
    assert blocks == [1]
    assert seconds < SETTINGS.heartbeat_timeout


def test_a_cut_drops_the_side_that_has_a_twin():
    machines = {0: holder(0, cut_from=("m1",)), 1: holder(1), 2: holder(2)}
    assert seconds_to_drop(running(view_of(0, 1, 2)), machines)[1] == [0]


def test_a_cut_between_last_holders_gets_quorum_timeout_to_heal():
    seconds, blocks = seconds_to_drop(running(view_of(0, 1)), {0: holder(0, cut_from=("m1",)), 1: holder(1)})
    assert blocks == [1]
    assert seconds == pytest.approx(SETTINGS.quorum_timeout, abs=2 * SETTINGS.beat_interval)


@pytest.mark.parametrize(("others", "leavers"), [((2, 3), ("m0",)), ((3,), ())])
def test_without_snapshots_a_machine_leaves_only_if_others_keep_every_part(others, leavers):
    state = running(spec=replace(SPEC, can_restart=False), unclaimed={0: Retirement(ReplicaId(0, 0), "m0", "")})
    assert spares.choose_leavers(state, {slot: holder(slot) for slot in (0, *others)}) == leavers


@pytest.mark.parametrize(("lost_at_step", "fruitless"), [(0, 0), (3, 1)])
def test_a_generation_without_a_step_is_paid_for_by_its_slots_alone(lost_at_step, fruitless):
    assert recovery.next_generation(running(furthest_step=3), lost_at_step).fruitless_generations == fruitless


def test_endings_name_workers():
    fatal = Failure("f", 3, Location(0, False, 0, 3), "ValueError", "a traceback", fatal=True)
    assert endings.recurring_failure([fatal], 2).message.startswith("Worker 3 of replica 1 raised")
    assert "no Snapshot callback" in endings.common_failure([fatal], 0, 2, can_restart=False).message
    assert "workers [3]" in endings.too_few(7, [3], SETTINGS, 2, replaceable=True, all_=False).message
    assert endings.keeps_dying(running(), 7, SETTINGS).message.startswith("Every worker that held one part")
