import json
import time
from xml.etree import ElementTree

import pytest

from lightning_ft import Snapshot
from lightning_ft.cli import status
from lightning_ft.cli.main import main
from tests.harness import AwaitReplacements, KillIn, fit
from tests.report.logs import START, event, many_faults, opening, survived_fault, write


def test_a_real_run_with_a_kill(tmp_path, capsys):
    callbacks = [KillIn(tmp_path, slot=0, step=3), AwaitReplacements(5), Snapshot(tmp_path / "s", every_n_steps=6)]
    fit(tmp_path, callbacks=callbacks)
    capsys.readouterr()

    assert main(["status", str(tmp_path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["state"], shown["step"], shown["members"], shown["leader"]) == ("completed", 12, [0, 1, 2], 1)
    assert (shown["last_snapshot"]["step"], shown["damaged_lines"]) == (12, 0)
    (fault,) = shown["recent_faults"]
    assert (fault["replica"], fault["cause"]) == (0, "killed by SIGKILL")
    assert fault["absent_seconds"] > 0 and 0 < shown["goodput"] <= 1

    assert main(["report", str(tmp_path), "--json"]) == 0
    (launch,) = json.loads(capsys.readouterr().out)["launches"]
    states = [span["state"] for span in launch["replicas"][0]["spans"]]
    assert states == ["starting", "training", "lost", "starting", "healing", "training"]


@pytest.mark.parametrize(
    ("outcome", "exit_status"), [("completed", 0), ("failed", 3), (None, 4), ("stopped", 75), ("left", 75)]
)
def test_the_exit_status_says_how_the_run_ended(tmp_path, capsys, outcome, exit_status):
    write(tmp_path, opening() + ([event(9, "finished", outcome=outcome)] if outcome else []))
    assert main(["status", str(tmp_path)]) == exit_status
    assert capsys.readouterr().out.split()[:2] == ["state", outcome or "silent"]
    assert main(["report", str(tmp_path)]) == 0


def test_watch_prints_each_change_until_the_end(tmp_path, capsys, monkeypatch):
    def append(events):
        write(tmp_path, [event | {"time": event["time"] + shift} for event in events])

    shift = time.time() - START
    append(opening())
    to_come = [[], survived_fault(5, 1), [], [event(9, "finished", step=90, outcome="failed")]]
    monkeypatch.setattr(status.time, "sleep", lambda _: append(to_come.pop(0)))
    assert main(["status", str(tmp_path), "--watch", "--json"]) == 3
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(line["state"], line["fault_count"]) for line in lines] == [("running", 0), ("running", 1), ("failed", 1)]


def test_logged_text_cannot_steer_the_terminal(tmp_path, capsys):
    text = "a\x1b[2J\x9b\u202e\ud800\nb"
    path = write(tmp_path, [*opening(), *survived_fault(5, 0, cause=text), event(8, "snapshot", path=text)])
    path.write_text(path.read_text().replace('"host0"', json.dumps(text)))
    main(["status", str(tmp_path)])
    shown = capsys.readouterr().out
    assert shown.replace("\n", "").isprintable()
    assert shown.count(r"a\x1b[2J\x9b\u202e\ud800 b") == 4


def test_the_timeline_alone_is_an_svg_file(tmp_path):
    write(tmp_path, many_faults(4))
    assert main(["report", str(tmp_path), "-o", str(tmp_path / "timeline.SVG")]) == 0
    assert len(ElementTree.parse(tmp_path / "timeline.SVG").findall(".//*[@class='fault']")) == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["status", "absent"], "Cannot read absent"),
        (["status", "empty"], "holds no event log"),
        (["report", "empty"], "holds no event log"),
        (["report", ".", "-o", "absent/report.html"], "Cannot write absent/report.html"),
        (["report", ".", "-o", "ft_events/a.jsonl"], "ends in .html or .svg"),
    ],
)
def test_bad_input_is_named(tmp_path, capsys, monkeypatch, arguments, message):
    write(tmp_path, opening())
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
