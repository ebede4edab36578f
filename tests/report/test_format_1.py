"""format-1.jsonl is the log of a real run of the example, with its paths shortened. It must stay readable as it is."""

from pathlib import Path

from lightning_ft.report.page import render_page
from tests.report.logs import read


def test_a_log_of_format_1_stays_readable():
    history = read(Path(__file__).with_name("format-1.jsonl"))
    (launch,) = history.launches
    assert (launch.state, launch.step, launch.members, history.damaged_lines) == ("completed", 160, [0, 1, 2, 3], 0)
    faults = sorted((fault.step, fault.replica, fault.cause.split()[0]) for fault in launch.faults)
    assert faults == [(20, 0, "killed"), (55, 2, "frozen:"), (100, 1, "killed"), (100, 3, "killed"), (130, 0, "raised")]
    assert all(fault.absent_seconds > 0 and not fault.stall_is_lower_bound for fault in launch.faults)
    assert (launch.function, launch.replicas[0].host, round(launch.goodput, 3)) == ("fit", "vm", 0.963)
    assert [snapshot.step for snapshot in launch.snapshots] == [40, 80, 120, 160]
    assert "InjectedFault: as scheduled for step 130" in render_page(history, "example")
