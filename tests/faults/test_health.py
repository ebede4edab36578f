"""What the user is shown of a run's health."""

import csv
import threading
import time

import pytest
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger

from lightning_ft import Fault, FaultInjector, ReplicaFailed
from tests.harness import AwaitReplacements, Net, Once, fit

NAMES = {"ft/live_replicas", "ft/faults", "ft/goodput", "ft/stall_seconds", "ft/heal_seconds"}
MANY_STEPS = {"max_epochs": 10, "accumulate_grad_batches": 1}


def logged_rows(root, **options):
    logger = CSVLogger(root)
    run = fit(root, logger=logger, log_every_n_steps=1, **options)
    with open(logger.experiment.metrics_file_path) as file:
        rows = [row for row in csv.DictReader(file) if row["ft/faults"]]
    return run, [{name: float(row[name]) for name in NAMES} for row in rows]


def test_a_healthy_run_logs_that_nothing_was_lost(tmp_path):
    run, rows = logged_rows(tmp_path)
    healthy = dict.fromkeys(NAMES, 0) | {"ft/live_replicas": 3, "ft/goodput": 1}
    assert rows == [healthy] * 12
    assert run.trainer.progress_bar_metrics == {"ft/live_replicas": 3}
    assert not NAMES & run.metrics.keys()


def test_the_figures_carry_on_under_a_leader_that_was_itself_healed(tmp_path):
    faults = FaultInjector([Fault(0, 2, "freeze"), Fault(1, 7)])
    strategy = {"heartbeat_timeout": 1}
    run, rows = logged_rows(tmp_path, strategy=strategy, callbacks=[faults, AwaitReplacements(3, 8)])
    assert run.events("view")[-1]["leader"] == 0
    assert [row["ft/faults"] for row in rows] == [0] * 2 + [1] * 5 + [2] * 5
    assert [rows[step]["ft/live_replicas"] for step in (1, 2, 6, 7, 11)] == [3, 2, 3, 2, 3]
    assert rows[-1]["ft/stall_seconds"] > 0.5, "the freeze cost about heartbeat_timeout"
    assert rows[-1]["ft/heal_seconds"] > 0
    assert 0 < rows[-1]["ft/goodput"] < 1
    assert run.trainer.progress_bar_metrics.keys() == NAMES
    assert [event["step"] for event in run.events("recovered")] == [3, 8]


def test_a_steadily_slow_replica_is_named_once(tmp_path, capfd):
    class Slow(Net):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 1 or (self.global_rank == 2 and self.global_step % 10 == 0):
                time.sleep(0.06)  # The fault itself.
            return super().training_step(batch, batch_idx)

    run = fit(tmp_path, Slow, **MANY_STEPS)
    assert [(event["replica"], event["step"]) for event in run.events("slow")] == [(1, 60)]
    assert "step 60: replica 1 on " in capfd.readouterr().err


def test_a_stalled_replica_leaves_its_stacks(tmp_path):
    once = Once(tmp_path)

    def the_place_where_it_hangs():
        threading.Event().wait()

    class Hangs(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_rank == 2 and trainer.global_step == 5 and once():
                the_place_where_it_hangs()

    (lost,) = fit(tmp_path, strategy={"stall_timeout": 3}, callbacks=[Hangs()]).events("lost")
    assert "in the_place_where_it_hangs" in lost["stacks"]


def test_a_bug_that_strikes_each_new_leader_ends_the_run(tmp_path):
    class LeadersBug(Callback):
        def on_train_batch_end(self, trainer, *args):
            if trainer.is_global_zero and trainer.global_step % 5 == 0:
                raise IndexError("only the leader gets here")

    with pytest.raises(ReplicaFailed, match=r"(?s)3 leaders.*only the leader gets here"):
        fit(tmp_path, devices=4, callbacks=[LeadersBug()], **MANY_STEPS)
