"""Goodput is the committed steps, over those that the healthy pace would have given in the same time."""

import json
import multiprocessing
import time
from types import SimpleNamespace

import pytest

from lightning_ft import Fault, FaultInjector
from lightning_ft.cli.main import main
from lightning_ft.engine.health import Health
from tests.harness import Net, fit
from tests.report.logs import START, event, opening, read, view, write


@pytest.mark.parametrize("killed_at", [4, 12], ids=["early", "once the log shows the pace"])
def test_a_real_run_on_a_clock_that_counts_batches(tmp_path, monkeypatch, capsys, killed_at):
    clock = multiprocessing.RawValue("d", START)
    monkeypatch.setattr("lightning_ft.events.time", SimpleNamespace(**vars(time) | {"time": lambda: clock.value}))
    build = Health.__init__
    monkeypatch.setattr(Health, "__init__", lambda self, member, log, _: build(self, member, log, lambda: clock.value))

    class Ticks(Net):
        def training_step(self, batch, batch_idx):
            if multiprocessing.current_process() is self.ticker:
                clock.value += 1
            return super().training_step(batch, batch_idx)

        def on_train_start(self):
            type(self).ticker = multiprocessing.current_process() if self.global_rank == 0 else None

    options = {"max_epochs": 2, "accumulate_grad_batches": 1, "callbacks": [FaultInjector([Fault(1, killed_at)])]}
    run = fit(tmp_path, Ticks, devices=2, val=False, strategy={"max_respawns": 0}, **options)

    steps, seconds = 24, killed_at + 2 * (24 - killed_at)
    assert (run.trainer.global_step, clock.value - START) == (steps, seconds)
    capsys.readouterr()
    assert main(["status", str(tmp_path), "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["goodput"], shown["wasted_seconds"]) == pytest.approx((steps / seconds, seconds - steps))
    assert run.trainer.progress_bar_metrics["ft/goodput"] == pytest.approx(steps / seconds, abs=1 / seconds)


def away_from(at, step):
    """The steps take 1 s, by the leader's own count."""
    recovered = event(at + 2, "recovered", step=step + 1, stall_seconds=1.0, step_seconds=1.0)
    return [event(at + 0.5, "lost", 2, step=step, cause="killed"), view(at + 0.6, 1, [0, 1], step=step), recovered]


def test_the_healthy_pace_includes_validations(tmp_path):
    healthy = [event(2.5, "policy", step=1), *away_from(31, 20)]  # 1.5 s a step
    write(tmp_path, [*opening(), *healthy, event(63, "finished", step=31, outcome="completed")])
    assert read(tmp_path).current.wasted_seconds == pytest.approx(1 + 10 * 1.5)


def test_one_long_pause_among_few_healthy_steps_hides_no_slow_ones(tmp_path):
    healthy = [event(2, "policy", step=1), *away_from(81, 20)]  # with a pause of 60 s
    write(tmp_path, [*opening(), *healthy, event(2083, "finished", step=1021, outcome="completed")])
    assert read(tmp_path).current.wasted_seconds == pytest.approx(1 + 1000)


def test_slower_steps_that_are_redone_count_once(tmp_path):
    saved = event(33, "snapshot", step=26, seconds=0.0)
    losses = [event(43, "lost", slot, step=31, cause="killed") for slot in (0, 1)]
    restart = [event(44, "generation", step=26, lost_steps=5), view(45, 2, [0, 1, 2], step=26)]
    end = [event(46, "policy", step=27), event(49, "finished", step=30, outcome="completed")]
    write(tmp_path, [*opening(), event(2, "policy", step=1), *away_from(21, 20), saved, *losses, *restart, *end])
    assert read(tmp_path).current.goodput == pytest.approx(30 / 48)


@pytest.mark.parametrize(
    "events",
    [[*opening()[:-1], view(1, 0, [0, 1]), event(2, "policy", step=1)], [*opening(), *away_from(2, 1)]],
    ids=["it began without a replica", "its only healthy step was the first"],
)
def test_a_run_that_never_showed_its_pace_has_no_goodput(tmp_path, capsys, events):
    write(tmp_path, [*events, event(50, "finished", step=20, outcome="completed")])
    assert main(["status", str(tmp_path)]) == 0
    assert "goodput unknown" in capsys.readouterr().out
