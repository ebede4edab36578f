"""Stories of a few membership clients and one coordinator, for rules that random schedules seldom reach."""

import itertools
from random import Random

import pytest
from msgspec.structs import replace

from lightning_ft.membership import recovery
from lightning_ft.membership.client import CallIsOver, MembershipClient
from lightning_ft.membership.controller import Controller
from lightning_ft.membership.failure_detector import Answer
from lightning_ft.membership.records import Ending, Host, Machine, RunSpec, Start, State
from lightning_ft.membership.sealing import STATE, Sealer, machine_key
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus, View
from simulation.scenario import draw
from tests.membership.test_sealing import Keys

SETTINGS = draw(Random(0)).settings
SEALER = Sealer(None)
FIT, TEST = RunSpec(2, 1, 0, True, True), RunSpec(2, 1, 1, False, True)
A, B, C = (Host(name, name, "127.0.0.1", 1, 2) for name in "abc")
VIEW = View(0, 0, (ReplicaId(0, 0), ReplicaId(1, 0)), (), 0, (0, 1))
RUNNING = State("x", FIT, 2, next_view=1, view=VIEW, hosts={0: A, 1: B}, first_start=Start(0), start=Start(0))
IDS = map(str, itertools.count())


def record(host, block, spec=FIT, *, alive=True, **fields):
    return Machine(host, spec, statuses=(SlotStatus(ReplicaId(block, 0), alive, alive),), **fields)


def client(keys, host, node, spec=FIT):
    return MembershipClient(keys, SEALER, host, spec, SETTINGS, node=node, needed=2, new_id=lambda: next(IDS))


def controller():
    return Controller(FIT, SETTINGS, 2, lambda: next(IDS))


def test_a_roll_call_ends_when_all_who_came_are_retired():
    deciding, state = controller(), State("x", FIT, 2)
    for beat in range(3):
        machines = {0: record(A, 0, alive=False, lineage="x", beat=beat)}
        state = deciding.decide(state, machines, SETTINGS.heartbeat_timeout)
    assert "max_respawns" in state.ending.message


def test_a_leader_that_left_with_the_result_stays_global_rank_zero():
    done = {"lineage": "x", "view_seen": 0, "holds": True, "done": "completed", "has_result": True}
    state = controller().decide(RUNNING, {0: record(A, 0, gone=True, **done), 1: record(B, 1, **done)}, 0.0)
    assert state.ending.finishers == ("a", "b")


@pytest.mark.parametrize(("saved_step", "generation"), [(5, 0), (6, 1)])
def test_a_remembered_view_gives_way_to_a_newer_snapshot(saved_step, generation):
    machines = {
        0: record(C, 0, checkpoint=(saved_step, 1)),
        1: record(B, 1, lineage="x", view_seen=0, holds=True, step=5, memory=RUNNING),
    }
    assert recovery.adopt(RUNNING, machines).generation == generation


@pytest.mark.parametrize("spare_is_first", [True, False])
def test_a_spare_that_missed_the_end_of_fit_does_not_hold_up_the_next_call(spare_is_first):
    keys = Keys()
    spare, tester = client(keys, C, 2), client(keys, A, 0, TEST)
    if spare_is_first:
        spare.exchange(lambda block: record(C, block), RUNNING, {}, 0.0)
    for _ in range(2):
        assert tester.exchange(lambda block: record(A, block, TEST), None, {}, 0.0)
    with pytest.raises(CallIsOver):
        spare.exchange(lambda block: record(C, block), RUNNING, {}, 0.0)


@pytest.mark.parametrize(("node", "timeout"), [(0, "heartbeat_timeout"), (2, "quorum_timeout")])
def test_a_machine_takes_its_block_from_a_silent_spare_only_after_quorum_timeout(node, timeout):
    keys = Keys({STATE: SEALER.seal(STATE, RUNNING)})
    client(keys, A, node).exchange(lambda block: record(A, block), None, {}, 0.0)
    assert SEALER.open(machine_key(0), keys[machine_key(0)], Machine).host == A
    returned = client(keys, C, 0)
    for turn in range(100):
        returned.exchange(lambda block: record(C, block), None, {A.id: Answer.UNREACHABLE}, 0.125)
        if returned.block == 0:
            assert turn * 0.125 == getattr(SETTINGS, timeout)
            return
    pytest.fail("it never got its block")


@pytest.mark.parametrize(("answer", "same_lineage"), [(Answer.ANSWERED, True), (Answer.REFUSED, False)])
def test_a_newcomer_that_saw_the_run_alive_resumes_from_the_runs_snapshots_and_not_its_own(answer, same_lineage):
    gone = record(B, 1, lineage="x", view_seen=0, gone=True)
    keys = Keys({STATE: SEALER.seal(STATE, RUNNING), machine_key(1): SEALER.seal(machine_key(1), gone)})
    newcomer = client(keys, C, 0)
    newcomer.exchange(lambda block: record(C, block, lineage="x", view_seen=0), RUNNING, {B.id: answer}, 0.0)
    assert (newcomer.state.lineage == "x", newcomer.state.current_view) == (same_lineage, None)


def test_a_spare_ends_with_its_run_and_does_not_begin_another():
    ended = replace(RUNNING, ending=Ending("stopped"))
    spare = client(Keys({STATE: SEALER.seal(STATE, ended)}), C, 2)
    spare.exchange(lambda block: record(C, block), RUNNING, {}, 0.0)
    assert spare.state == ended


@pytest.mark.parametrize(("report", "vacant"), [(None, {}), (Report(0, True, 1, False), {0: "a"})])
def test_a_silent_members_block_is_vacant_only_once_the_others_have_reported(report, vacant):
    deciding, state = controller(), RUNNING
    keeper = Machine(
        B, FIT, "x", 0, 0, (SlotStatus(ReplicaId(1, 0), True, True, report),), holds=True, keeps=True, stuck=True
    )
    for beat in range(2):
        machines = {0: record(A, 0, lineage="x", view_seen=0), 1: replace(keeper, beat=beat)}
        state = deciding.decide(state, machines, SETTINGS.heartbeat_timeout)
    assert state.vacant == vacant


def test_a_generation_that_starts_afresh_names_the_snapshots_to_resume_from():
    state = replace(RUNNING, generation=1, start=None, first_start=Start(0, "old", 1))
    machines = {0: record(A, 0, lineage="x", generation=1, start=Start(0, "new", 1))}
    assert controller().decide(state, machines, 0.0).first_start.snapshot_run == "new"
