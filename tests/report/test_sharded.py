"""Replicas of two workers, in logs that are written by hand."""

import pytest

from lightning_ft.report.page import render_page
from lightning_ft.report.summary import report_data, status_data, status_text
from tests.report.logs import START, event, opening, read, view, write

KILLED = "killed by SIGKILL"


def sharded_opening(slots=(0, 1, 2, 3), size=4):
    launch, *rest = opening(slots, size)
    return [launch | {"workers": 2, "resumes": False}, *rest]


def takeover():
    """Worker 3 is gone for good, and replica 0 goes on alone."""
    return [
        *sharded_opening(),
        event(5, "lost", 3, step=40, cause=KILLED),
        event(5, "no_spare", 3, step=40, cause=KILLED),
        view(5.1, 1, [0, 1, 2], step=40),
        event(7, "lost", 2, step=40, cause="its replica is not whole", dismissed="sibling"),
        view(7.1, 2, [0, 1], step=40),
        event(7.2, "started", 2, 1, 40, host="host2"),
        event(7.5, "recovered", step=41, stall_seconds=2.4, step_seconds=0.1),
    ]


def test_a_dismissed_sibling_is_no_fault_and_waits(tmp_path):
    write(tmp_path, takeover())
    history = read(tmp_path, at=8)
    data = status_data(history, history.current)
    assert (data["workers"], data["whole_replicas"], data["members"], data["fault_count"]) == (2, [0], [0, 1], 1)
    assert [(row["of_replica"], row["state"], row["faults"]) for row in data["replicas"]] == [
        (0, "training", 0),
        (0, "training", 0),
        (1, "waiting", 0),
        (1, "lost", 1),
    ]
    assert [row["of_replica"] for row in report_data(history)["launches"][0]["replicas"]] == [0, 0, 1, 1]

    text = " ".join(status_text(history, history.current, START + 8).split())
    assert "members 2 of 4 workers, led by worker 0 of replica 0 replicas 1 of 2 whole, of 2 workers each" in text
    assert "worker 3 of replica 1 is given up" in text and "replica worker host state faults" in text
    assert f"worker 3 of replica 1 on host3 lost ({KILLED}); stall 2.40 s, not back" in text
    assert "replica 1 is not whole, so the run goes on without it" in text

    page = render_page(history, "run")
    assert "<dt>Replicas</dt><dd>1 of 2</dd>" in page and "<dt>Workers</dt><dd>2 of 4</dd>" in page
    assert ">worker 2 of replica 1<title>" in page


def test_a_sibling_whose_file_is_missing_is_no_fault_either(tmp_path):
    views = [view(5.1, 1, [0, 1, 2], step=40), view(7.1, 2, [0, 1], step=40)]
    write(tmp_path, [*sharded_opening((0, 1)), event(5, "lost", 3, step=40, cause=KILLED), *views])
    launch = read(tmp_path).current
    assert ([fault.replica for fault in launch.faults], launch.whole_replicas) == ([3], [0])


@pytest.mark.parametrize("cause", [KILLED, None], ids=["a worker dies", "its machine dies"])
def test_a_restart_is_put_down_to_the_worker_that_was_lost(tmp_path, cause):
    events = [
        *sharded_opening((0, 1), size=2),
        event(3, "snapshot", step=20, seconds=0.0),
        *[event(5, "lost", 1, step=40, cause=cause)] * bool(cause),
        event(5.1, "lost", 0, step=40, cause="a part of the model has no holder left", dismissed="restart"),
        *(event(5.2, "started", slot, 1, host=f"host{slot}") for slot in (0, 1)),
        event(6, "generation", step=20, number=1, lost_steps=20),
        view(6, 1, [0, 1], step=20),
    ]
    write(tmp_path, events)
    launch = read(tmp_path).current
    (fault,) = launch.faults
    assert (fault.replica, fault.steps_redone, fault.cause) == (1, 20, cause or "not recorded in this folder")
    assert fault.absent_seconds == pytest.approx(1, abs=0.2)
    assert (launch.whole_replicas, launch.wasted_seconds) == ([0], pytest.approx(3))
    assert [notice.text for notice in launch.notices] == [
        "a part of the model had no holder left; 20 steps are redone from here"
    ]
