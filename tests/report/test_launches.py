import pytest

from tests.report.logs import event, many_faults, opening, read, survived_fault, view, write


def test_a_fault_has_its_cause_its_stall_and_its_absence(tmp_path):
    write(tmp_path, [*opening(), *survived_fault(5, 0), event(11, "finished", step=100, outcome="completed")])
    launch = read(tmp_path).current
    (fault,) = launch.faults
    assert (fault.replica, fault.host, fault.step, fault.cause) == (0, "host0", 50, "killed by SIGKILL")
    assert (fault.stall_seconds, fault.absent_seconds) == (0.5, 2)
    states = [span.state for span in launch.replicas[0].spans]
    assert states == ["starting", "training", "lost", "starting", "healing", "training"]
    assert (launch.state, launch.step, launch.members, launch.leader) == ("completed", 100, [0, 1, 2], 1)
    assert launch.goodput == pytest.approx(0.9)


def test_faults_that_are_survived_together_cost_one_stall(tmp_path):
    losses = [event(5, "lost", slot, cause="killed") for slot in (0, 1)]
    recovery = [view(5.5, 1, [2]), event(6, "recovered", 2, stall_seconds=1.0, step_seconds=0.1)]
    write(tmp_path, [*opening(), *losses, *recovery])
    launch = read(tmp_path).current
    assert [fault.stall_seconds for fault in launch.faults] == [1, 1]
    assert launch.wasted_seconds == 1


def test_work_since_the_snapshot_is_wasted_when_all_are_lost(tmp_path):
    losses = [event(8, "lost", slot, step=70, cause="killed") for slot in range(3)]
    restart = [
        event(8.5, "generation", step=30, number=1, lost_steps=40),
        *opening(at=8.5)[1:-1],
        view(9, 1, [0, 1, 2]),
    ]
    write(tmp_path, [*opening(), event(5, "snapshot", step=30, seconds=1.0, path="30.ckpt"), *losses, *restart])
    launch = read(tmp_path).current
    assert (launch.step, launch.wasted_seconds) == (30, 5)
    assert sum(fault.steps_redone for fault in launch.faults) == 40


def test_machines_files_merge_and_what_each_logged_counts_once(tmp_path):
    for name, slots, skew in (("a", [0, 1], 0), ("b", [2], 0.01)):
        details = {"stacks": "in forward"} if 2 in slots else {}
        shared = [event(5 + skew, "lost", 2, cause="stalled", **details), view(5.1 + skew, 1, [0, 1])]
        write(tmp_path, [*opening(slots), *shared], name)
    (launch,) = read(tmp_path).launches
    assert [(fault.replica, fault.host, fault.detail) for fault in launch.faults] == [(2, "host2", "in forward")]
    assert (launch.members, launch.size) == ([0, 1], 3)


def test_replicas_of_a_machine_whose_file_is_missing_are_known_from_the_views(tmp_path):
    write(tmp_path, [*opening([0]), view(5, 1, [0, 1]), view(8, 2, [0, 1, 2], [2]), event(9, "progress", step=7)])
    launch = read(tmp_path).current
    assert {slot: replica.host for slot, replica in launch.replicas.items()} == {0: "host0", 1: "host1", 2: "host2"}
    (fault,) = launch.faults
    assert (fault.replica, fault.cause, fault.absent_seconds) == (2, "not recorded in this folder", 3)
    assert launch.members == [0, 1, 2]


def test_a_launch_stays_one_when_it_gets_a_new_lineage(tmp_path):
    write(tmp_path, opening([0]), "a")
    write(tmp_path, opening([2], at=10, lineage="second"), "b")
    write(tmp_path, [*opening([1]), view(11, 0, [0, 1, 2], lineage="second")], "c")
    (launch,) = read(tmp_path).launches
    assert launch.members == [0, 1, 2]


def test_a_later_launch_is_told_apart_and_keeps_the_last_snapshot(tmp_path):
    write(tmp_path, [*opening(), event(5, "snapshot", step=30), event(6, "finished", step=30, outcome="stopped")], "a")
    write(tmp_path, opening(at=100, lineage="second"), "b")
    history = read(tmp_path, at=102)
    assert [launch.state for launch in history.launches] == ["stopped", "running"]
    assert (history.current.state, history.last_snapshot.step) == ("running", 30)


@pytest.mark.parametrize(
    ("first", "second", "now", "state"),
    [
        (None, None, 20, "running"),
        (None, None, 100, "silent"),
        ("left", None, 20, "running"),
        ("failed", None, 20, "running"),
        ("left", "left", 20, "left"),
        ("left", "failed", 20, "failed"),
        ("left", "stopped", 20, "stopped"),
        ("completed", None, 100, "completed"),
    ],
)
def test_the_state_follows_from_all_machines(tmp_path, first, second, now, state):
    for name, slots, outcome in (("a", [0, 1], first), ("b", [2], second)):
        last = event(10, "finished", outcome=outcome) if outcome else event(10, "progress", step=5)
        write(tmp_path, [*opening(slots), last], name)
    assert read(tmp_path, at=now).current.state == state


def test_an_end_is_final_at_once_if_the_other_machines_were_lost_before(tmp_path):
    write(tmp_path, opening([2]), "killed")
    write(tmp_path, [*opening([0, 1]), view(5, 1, [0, 1]), event(6, "finished", outcome="stopped")], "survivor")
    assert read(tmp_path, at=7).current.state == "stopped"


def test_a_thousand_faults_add_up(tmp_path):
    write(tmp_path, many_faults(1000))
    launch = read(tmp_path).current
    assert (len(launch.faults), launch.wasted_seconds) == (1000, pytest.approx(1000))


def test_a_machine_that_comes_back_after_the_end_shows_nobody_as_training(tmp_path):
    write(tmp_path, opening([2]), "killed")
    write(tmp_path, [event(5, "launch", function="fit", size=3), event(6, "finished", outcome="completed")], "back")
    launch = read(tmp_path, at=7).current
    assert (launch.state, launch.members) == ("completed", [])
