"""Freezes, stalls, and things that only look like them."""

import ctypes
import os
import shutil
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, QuorumTimeout, ReplicaFailed, Snapshot, latest_snapshot
from lightning_ft.supervisor import step_limit
from lightning_ft.transport.channel import Channel
from tests.cluster.hosts import PROGRAM, Hosts
from tests.faults.supervised import Gate, assert_weights, exit_code, is_gone, replica_pids, supervised
from tests.harness import AwaitReplacements, KillIn, Net, Once, Points, assert_bit_equal, fit, read_events, wait_until

QUICK = {"heartbeat_timeout": 0.5}
FLOOR_S = 2
PAUSE_S = 3


@pytest.mark.parametrize("victim", [0, 1])
def test_a_frozen_replica_is_dropped_and_replaced(tmp_path, reference, victim):
    callbacks = [FaultInjector([Fault(victim, 5, "freeze")]), AwaitReplacements(7)]
    run = fit(tmp_path, strategy=QUICK, callbacks=callbacks)
    (lost,) = run.events("lost")
    assert (lost["replica"], lost["step"]) == (victim, 5)
    assert lost["cause"].startswith("frozen")
    assert len(run.events("healed")) == 1
    assert_bit_equal(run, reference)


def test_a_freeze_in_the_middle_of_the_reduction(tmp_path, reference, monkeypatch):
    once, transfer, calls = Once(tmp_path), Channel.transfer, []

    def freeze(channel, *args, **kwargs):
        calls.append(None)
        if os.environ["RANK"] == "1" and len(calls) == 12:
            once.kill(signal.SIGSTOP)
        transfer(channel, *args, **kwargs)

    monkeypatch.setattr(Channel, "transfer", freeze)
    run = fit(tmp_path, strategy=QUICK)
    assert [event["replica"] for event in run.events("lost")] == [1]
    assert_bit_equal(run, reference)


def test_a_leader_that_is_woken_after_its_eviction_does_nothing(tmp_path, reference):
    """It froze between a step and the snapshot that was due after it."""
    folder, woken = tmp_path / "snapshots", Once(tmp_path)

    class Wakes(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_step == 9 and woken():
                old_leader = replica_pids(tmp_path)[0]
                with suppress(ProcessLookupError):
                    os.kill(old_leader, signal.SIGCONT)
                wait_until(lambda: is_gone(old_leader))

    freeze = KillIn(tmp_path, 0, 6, "on_train_batch_end", signal.SIGSTOP)
    run = fit(tmp_path, strategy=QUICK, callbacks=[Snapshot(folder, every_n_steps=3, keep=9), freeze, Wakes()])
    assert woken.fired
    assert [(event["step"], event["replica"]) for event in run.events("snapshot")] == [(3, 0), (6, 1), (9, 1), (12, 1)]
    assert len(list(folder.iterdir())) == 4
    assert_bit_equal(run, reference)


def test_holding_the_gil_for_10_seconds_evicts_nobody(tmp_path, reference):
    once = Once(tmp_path)

    class HoldsTheGil(Callback):
        def on_train_batch_start(self, trainer, *args):
            if trainer.global_rank == 1 and trainer.global_step == 5 and once():
                vitals = trainer.strategy._replica.member.vitals
                beat = vitals.beat
                ctypes.PyDLL(None).sleep(10)
                assert vitals.beat - beat <= 2, "the heartbeat was not held up"

    run = fit(tmp_path, callbacks=[HoldsTheGil()])
    assert once.fired
    assert not run.events("lost")
    assert_bit_equal(run, reference)


def test_freezing_the_supervisor_for_10_seconds_evicts_nobody_and_stops_no_step(tmp_path, reference):
    gate, trained = Gate(tmp_path, 3), Once(tmp_path)

    class Trained(Callback):
        def on_train_end(self, *args):
            trained()

    with supervised(tmp_path, callbacks=[gate, Trained()]) as supervisor:
        gate.wait()
        os.kill(supervisor.pid, signal.SIGSTOP)
        frozen_at = time.monotonic()
        gate.opened()
        wait_until(lambda: trained.fired)
        time.sleep(max(0.0, frozen_at + 10 - time.monotonic()))  # The fault's length, not a wait for anything.
        os.kill(supervisor.pid, signal.SIGCONT)
        assert exit_code(supervisor) == 0
    assert not read_events(tmp_path, "lost")
    assert_weights(tmp_path, reference)


@pytest.mark.parametrize("with_supervisor", [False, True])
def test_suspending_every_replica_evicts_nobody(tmp_path, reference, with_supervisor):
    gate = Gate(tmp_path, 3)
    with supervised(tmp_path, strategy={"heartbeat_timeout": 1}, callbacks=[gate]) as supervisor:
        gate.wait()
        pids = replica_pids(tmp_path) + [supervisor.pid] * with_supervisor
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2.5)  # The fault's length.
        for pid in reversed(pids):
            os.kill(pid, signal.SIGCONT)
        gate.opened()
        assert exit_code(supervisor) == 0
    assert not read_events(tmp_path, "lost")
    assert_weights(tmp_path, reference)


def test_a_last_replica_that_stays_frozen_is_given_up_after_the_quorum_timeout(tmp_path):
    reference = fit(tmp_path / "reference", devices=1, max_epochs=1)
    callbacks = [Snapshot(tmp_path / "snapshots", every_n_steps=2), FaultInjector([Fault(0, 5, "freeze")])]
    run = fit(tmp_path, devices=1, max_epochs=1, strategy=QUICK | {"quorum_timeout": 2}, callbacks=callbacks)
    assert float(run.events("lost")[0]["cause"].split()[-2]) >= 2
    assert_bit_equal(run, reference)


def test_replicas_do_not_wait_for_a_frozen_supervisor_for_ever(tmp_path):
    gate = Gate(tmp_path, 3)
    with supervised(tmp_path, strategy={"quorum_timeout": 1}, callbacks=[gate]) as supervisor:
        gate.wait()
        os.kill(supervisor.pid, signal.SIGSTOP)
        first, *others = replica_pids(tmp_path)
        os.kill(first, signal.SIGKILL)
        gate.opened()
        wait_until(lambda: all(map(is_gone, others)))
        os.kill(supervisor.pid, signal.SIGCONT)
        assert exit_code(supervisor) != 0
    assert any("supervisor" in event["cause"] for event in read_events(tmp_path, "lost"))


def test_a_stalled_replica_is_dropped(tmp_path, reference):
    once = Once(tmp_path)

    class Hangs(Net):
        def training_step(self, batch, batch_idx):
            if self.global_rank == 2 and self.global_step == 5 and once():
                threading.Event().wait()
            return super().training_step(batch, batch_idx)

    run = fit(tmp_path, Hangs, strategy={"stall_timeout": 3})
    assert [(event["replica"], event["cause"].split()[0]) for event in run.events("lost")] == [(2, "stalled")]
    assert_bit_equal(run, reference)


@pytest.fixture
def low_floor(monkeypatch):
    monkeypatch.setattr(step_limit, "FLOOR_S", FLOOR_S)


class HangIn(KillIn):
    def _strike(self, trainer, *args, **kwargs):
        if trainer.global_rank == self.slot and trainer.global_step >= self.step and self.once():
            (ctypes.PyDLL if self.slot else ctypes.CDLL)(None).pause()  # With the GIL, or without.


@pytest.mark.parametrize(("victim", "hook"), [(1, "on_before_backward"), (0, "on_train_batch_end")])
def test_a_hung_replica_is_dropped_after_a_learnt_time(tmp_path, reference, low_floor, victim, hook):
    run = fit(tmp_path, callbacks=[HangIn(tmp_path, victim, 5, hook)])
    (lost,) = run.events("lost")
    assert lost["replica"] == victim
    assert "was learnt from steps of" in lost["cause"]
    assert "_strike" in lost["stacks"]
    assert_bit_equal(run, reference)


def test_a_machine_drops_its_only_replica_once_another_waits_for_it(tmp_path, low_floor):
    reference = fit(tmp_path / "reference", devices=2, **PROGRAM | {"max_epochs": 1})
    with Hosts(tmp_path, 2, 1) as hosts:
        hosts.start(max_epochs=1, callbacks=[HangIn(tmp_path, 0, 5, "on_before_optimizer_step")])
        hosts.assert_finished(reference)
        assert [(event["replica"], event["cause"].split()[0]) for event in hosts.events(0, "lost")] == [(0, "hung")]


def test_a_lone_replica_is_reported_and_dropped_only_by_a_given_limit(tmp_path, low_floor):
    class WaitsToBeNoticed(Callback):
        def on_train_batch_start(self, trainer, *args):
            while trainer.global_step == 5 and not read_events(tmp_path, "overdue"):
                time.sleep(PAUSE_S)

    kept = fit(tmp_path, devices=1, max_epochs=1, callbacks=[WaitsToBeNoticed()])
    assert [event["step"] for event in kept.events("overdue")] == [5]
    assert not kept.events("lost")
    callbacks = [Snapshot(tmp_path / "snapshots", every_n_steps=2), HangIn(tmp_path, 0, 5)]
    run = fit(tmp_path / "given", devices=1, max_epochs=1, strategy={"step_timeout": FLOOR_S}, callbacks=callbacks)
    assert [event["cause"].split()[0] for event in run.events("lost")] == ["hung"]
    assert_bit_equal(run, kept)


def test_what_is_merely_slow_is_no_hang(tmp_path, reference, low_floor):
    """Two replicas are slow at a time, each in its own way, while the third waits."""
    ways = {name: Once(tmp_path) for name in ("forward", "backward", "loader", "checkpoint", "validation", "epoch")}

    def pause(way, rank):
        if os.environ["RANK"] == str(rank) and ways[way]():
            time.sleep(PAUSE_S)

    def compiler(way, rank):
        return lambda graph, inputs: pause(way, rank) or make_boxed_func(graph.forward)

    class SlowPoints(Points):
        is_slow = False

        def __getitem__(self, index):
            if SlowPoints.is_slow:
                pause("loader", 2)
            return super().__getitem__(index)

    class Slow(Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            if (trainer.global_step, batch_idx) == (5, 2):
                backend = aot_autograd(fw_compiler=compiler("forward", 1), bw_compiler=compiler("backward", 2))
                with torch.random.fork_rng():
                    torch.compile(lambda x: x.sin().sum(), backend=backend)(
                        torch.ones(2, requires_grad=True)
                    ).backward()
            if (trainer.global_step, batch_idx) == (6, 4):
                SlowPoints.is_slow = True
                for _ in range(PAUSE_S * 2 if trainer.global_rank == 1 else 0):
                    time.sleep(0.25)
                    time.sleep(0.25)
            if (trainer.global_step, batch_idx) == (7, 6):
                trainer.save_checkpoint(tmp_path / "slow.ckpt")

        def on_save_checkpoint(self, trainer, *args):
            if trainer.global_step == 7:
                pause("checkpoint", 0)

        def on_validation_batch_start(self, trainer, *args):
            if trainer.global_step == 8:
                pause("validation", 1)

        def on_train_epoch_start(self, trainer, *args):
            if trainer.global_step == 8:
                pause("epoch", 2)

    run = fit(tmp_path, train=DataLoader(SlowPoints(), batch_size=4, shuffle=True), callbacks=[Slow()])
    assert all(once.fired for once in ways.values())
    assert not run.events("lost") + run.events("overdue")
    assert_bit_equal(run, reference)


def test_a_replacement_that_is_slow_at_the_same_place_gets_more_time(tmp_path, reference, low_floor):
    class SlowOnOneRank(Callback):
        def on_before_backward(self, trainer, *args):
            if trainer.global_rank == 1 and trainer.global_step == 5 and trainer.fit_loop.batch_idx == 2:
                time.sleep(PAUSE_S + 1)

    run = fit(tmp_path, strategy={"batch_policy": "wait"}, callbacks=[SlowOnOneRank()])
    assert [event["replica"] for event in run.events("lost")] == [1]
    assert_bit_equal(run, reference)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_slow_driver_call_during_set_up_is_no_freeze(tmp_path, reference):
    """The parent of a vfork waits as it would for a driver: with the GIL, and deaf to signals."""
    source = b"#include <unistd.h>\nvoid call(void) { if (!vfork()) { usleep(1500000); _exit(0); } }"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "driver.so"], input=source, check=True)

    class CallsTheDriver(Callback):
        def setup(self, trainer, *args, **kwargs):
            if trainer.global_rank == 1:
                ctypes.PyDLL(str(tmp_path / "driver.so")).call()

    callbacks = [CallsTheDriver(), FaultInjector([Fault(1, 2)])]
    run = fit(tmp_path, strategy=QUICK | {"min_replicas": 3}, callbacks=callbacks)
    assert [event["cause"] for event in run.events("lost")] == ["killed by SIGKILL"]
    assert_bit_equal(run, reference)


def test_a_batch_that_hangs_whoever_takes_it_ends_the_run(tmp_path):
    class Hangs(Net):
        def training_step(self, batch, batch_idx):
            if self.current_epoch == 1 and 17 in batch[2]:
                threading.Event().wait()
            return super().training_step(batch, batch_idx)

    with pytest.raises(ReplicaFailed, match=r"3 replicas crashed or stalled at step \d+ \(training batch \d of shard"):
        fit(tmp_path, Hangs, strategy={"stall_timeout": 2})


def test_a_slow_replacement_holds_nobody_up(tmp_path, reference):
    class NeverReady(Callback):
        def setup(self, trainer, *args, **kwargs):
            if read_events(tmp_path, "lost"):
                threading.Event().wait()

    run = fit(tmp_path, callbacks=[FaultInjector([Fault(1, 2)]), NeverReady()])
    assert not run.events("healed")
    assert_bit_equal(run, reference)
    assert not psutil.Process().children()


def test_below_min_replicas_the_run_waits_for_the_replacement(tmp_path, reference):
    run = fit(tmp_path, strategy={"min_replicas": 3}, callbacks=[FaultInjector([Fault(1, 2)])])
    assert [event["step"] for event in run.events("healed")] == [3]
    assert_bit_equal(run, reference)


@pytest.mark.parametrize("why", [{"max_respawns": 0}, {"quorum_timeout": 2}])
def test_below_min_replicas_for_good_the_run_snapshots_and_fails(tmp_path, reference, why):
    class NeverReady(Callback):
        def setup(self, trainer, *args, **kwargs):
            if read_events(tmp_path, "lost"):
                threading.Event().wait()

    folder = tmp_path / "snapshots"
    callbacks = [Snapshot(folder), FaultInjector([Fault(1, 5)]), NeverReady()]
    with pytest.raises(QuorumTimeout, match=r"min_replicas=3 .* replicas \[1\]") as caught:
        fit(tmp_path, strategy={"min_replicas": 3, **why}, callbacks=callbacks)
    assert caught.value.code == 75
    assert [event["step"] for event in read_events(tmp_path, "snapshot")] == [6]
    resumed = fit(tmp_path / "again", callbacks=[Snapshot(folder)], ckpt_path=latest_snapshot(folder))
    assert_bit_equal(resumed, reference)
