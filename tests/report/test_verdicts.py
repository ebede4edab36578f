import json
from typing import get_args

import pytest

from lightning_ft.cli import status
from lightning_ft.cli.main import main
from lightning_ft.report.model import LaunchState, Verdict
from lightning_ft.report.page import render_page
from tests.harness import fit
from tests.report.logs import event, opening, read, write

CLAIM = ("policy", {"step": 1, "policy": "wait", "reason": "a stream", "exact": True, "cause": None})
NO_CLAIM = ("policy", {"step": 1, "policy": "elastic", "reason": None, "exact": False, "cause": "it moves batches"})
INEXACT = ("inexact", {"step": 4, "cause": "a batch was dropped"})
YES = ("verdict", {"step": 9, "exact": True, "cause": None, "since": None})
NO = ("verdict", {"step": 9, "exact": False, "cause": "a batch was dropped", "since": 4})
SAVED = ("snapshot", {"step": 5, "path": "/runs/first.ckpt"})
EXACT, DROPPED = Verdict(True), Verdict(False, "a batch was dropped", 4)


def launch(root, number, *happenings, **start):
    at = 100 * number
    first, *others = opening(at=at, lineage=f"lineage {number}")
    events = [event(at + 2 + index, name, **fields) for index, (name, fields) in enumerate(happenings)]
    write(root, [first | start, *others, event(at + 1.5, "init_sync"), *events], name=str(number))


@pytest.mark.parametrize(
    ("happenings", "verdict"),
    [
        ([CLAIM, YES], EXACT),
        ([CLAIM, NO], DROPPED),
        ([CLAIM], None),
        ([NO_CLAIM], None),
        ([CLAIM, INEXACT], DROPPED),
        ([CLAIM, INEXACT, YES], DROPPED),
        ([CLAIM, NO, YES], DROPPED),
        ([CLAIM, YES, ("progress", {"step": 12})], None),
        ([CLAIM, YES, ("generation", {"step": 5})], None),
        ([CLAIM, ("verdict", {})], None),
    ],
)
def test_one_launch(tmp_path, happenings, verdict):
    launch(tmp_path, 0, *happenings)
    assert read(tmp_path).current_fit.verdict == verdict


@pytest.mark.parametrize(
    ("first", "second", "start", "verdict"),
    [
        ([CLAIM, INEXACT], [CLAIM, YES], {"resumes": True}, DROPPED),
        ([CLAIM, NO], [CLAIM], {"resumes": True}, DROPPED),
        ([CLAIM, NO], [CLAIM, YES], {}, DROPPED),
        ([CLAIM, NO], [CLAIM, YES], {"resumes": False}, EXACT),
        ([CLAIM, NO], [], {"resumes": False, "function": "test"}, DROPPED),
        ([CLAIM, YES], [CLAIM], {"resumes": True}, None),
        ([CLAIM, SAVED], [CLAIM, YES], {"resumes": True}, EXACT),
        ([NO_CLAIM, SAVED], [CLAIM, YES], {"resumes": True}, None),
        ([SAVED], [CLAIM, YES], {"resumes": True}, None),
    ],
)
def test_a_launch_is_no_better_than_the_one_that_it_continues(tmp_path, first, second, start, verdict):
    launch(tmp_path, 0, *first, resumes=False)
    launch(tmp_path, 1, *second, **start)
    assert read(tmp_path).current_fit.verdict == verdict


@pytest.mark.parametrize(("name", "verdict"), [("first", DROPPED), ("second", EXACT), ("unknown", DROPPED)])
def test_the_snapshot_tells_which_of_a_folders_runs_is_resumed(tmp_path, name, verdict):
    launch(tmp_path, 0, CLAIM, INEXACT, SAVED, resumes=False)
    launch(tmp_path, 1, CLAIM, ("snapshot", {"step": 5, "path": "/runs/second.ckpt"}), resumes=False)
    launch(tmp_path, 2, CLAIM, YES, resumes=True, checkpoint=f"moved/{name}.ckpt")
    assert read(tmp_path).current_fit.verdict == verdict


def test_a_real_launch_says_where_it_starts(tmp_path):
    fit(tmp_path, devices=2, max_steps=1, val=False).trainer.save_checkpoint(path := tmp_path / "one.ckpt")
    fit(tmp_path, devices=2, max_steps=2, val=False, ckpt_path=path)
    starts = [(each.starts_afresh, each.checkpoints) for each in read(tmp_path).launches]
    assert starts == [(True, []), (False, [str(path)])]


def test_every_form_shows_it_and_escapes_the_users_text(tmp_path, capsys):
    text = "<script>\x1b[2J"
    miscomputed = {"culprit": 2, "host": text, "device": "cuda:1", "shard": 0}
    changed = ("policy", NO_CLAIM[1] | {"reason": text, "cause": text})
    happenings = [("abandoned", {"place": text}), ("miscomputed", miscomputed), ("inexact", {"step": 4, "cause": text})]
    launch(tmp_path, 0, CLAIM, changed, *happenings)

    main(["status", str(tmp_path)])
    shown = capsys.readouterr().out
    assert r"bit-exact  no, since step 4: <script>\x1b[2J" in shown and "\x1b" not in shown
    assert all(words in shown for words in ("is now elastic", "abandoned <script>", "cuda:1) computed shard 0 wrongly"))
    for command in ("status", "report"):
        main([command, str(tmp_path), "--json"])
        data = json.loads(capsys.readouterr().out)
        assert (data["verdict"], data["policy"]["name"]) == ({"exact": False, "cause": text, "since": 4}, "elastic")
    page = render_page(read(tmp_path), "run")
    assert "Bit-exact: no, since step 4: &lt;script&gt;" in page and "<script>" not in page


def test_an_older_log_has_no_verdict(tmp_path, capsys):
    write(tmp_path, [*opening(), event(9, "finished", step=9, outcome="completed")])
    main(["status", str(tmp_path)])
    assert "exact" not in capsys.readouterr().out
    assert "Bit-exact" not in render_page(read(tmp_path), "run")
    main(["status", str(tmp_path), "--json"])
    assert json.loads(capsys.readouterr().out)["verdict"] is None


def test_every_state_has_an_exit_status():
    assert status._EXIT_STATUS.keys() == set(get_args(LaunchState))
