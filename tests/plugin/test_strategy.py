"""The strategy as its caller sees it: arguments, what `fit` gives back, and what it leaves behind."""

import gc
import os
import signal
import subprocess
import sys
import threading
from datetime import timedelta

import psutil
import pytest
import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader

from lightning_ft import ConfigurationError, Fault, FaultInjector, FaultTolerantStrategy, Snapshot
from tests.faults.supervised import Gate, exit_code, is_gone, replica_pids, supervised
from tests.harness import (
    AwaitReplacements,
    Net,
    Points,
    WithoutNoise,
    assert_bit_equal,
    fit,
    make_trainer,
    read_events,
    wait_until,
)


@pytest.mark.parametrize(("devices", "reduction"), [(2, "ordered"), (3, "ordered"), (3, "native")])
def test_the_weights_match_ddp_in_float64(tmp_path, devices, reduction):
    options = {"devices": devices, "precision": "64-true"}
    saver = ModelCheckpoint(tmp_path, filename="ddp")
    ddp = fit(tmp_path, WithoutNoise, strategy="ddp_fork", enable_checkpointing=True, callbacks=[saver], **options)
    ours = fit(tmp_path, WithoutNoise, strategy={"reduction": reduction}, **options)
    expected = torch.load(tmp_path / "ddp.ckpt")["state_dict"]
    assert expected["layers.0.weight"].dtype == torch.float64
    torch.testing.assert_close(ours.model.state_dict(), expected, rtol=0, atol=1e-9)
    assert ours.metrics["val_loss"] == pytest.approx(ddp.metrics["val_loss"], abs=1e-6)


def test_fit_gives_back_all_that_a_checkpoint_needs(tmp_path):
    class Remembers(Callback):
        def __init__(self):
            self.epochs, self._batches = [], 0

        def on_train_batch_end(self, *args):
            self._batches += 1

        def on_train_epoch_end(self, trainer, module):
            self.epochs.append(trainer.current_epoch)

        def state_dict(self):
            return {"batches": self._batches}

        def load_state_dict(self, state_dict):
            self._batches = state_dict["batches"]

    remembers = Remembers()
    first = fit(tmp_path, max_epochs=2, callbacks=[remembers, FaultInjector([Fault(1, 1)]), AwaitReplacements(2)])
    trainer = first.trainer
    assert (trainer.global_step, trainer.current_epoch, trainer.state.finished) == (8, 2, True)
    assert trainer.is_global_zero
    assert (remembers.epochs, remembers._batches) == ([0, 1], 16)
    assert trainer.optimizers[0].param_groups[0]["params"][0] is first.model.ledger
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    assert_bit_equal(fit(tmp_path, ckpt_path=tmp_path / "after.ckpt"), fit(tmp_path))


def test_a_callbacks_state_is_healed(tmp_path):
    class Counts(Callback):
        batches = 0

        def on_train_batch_start(self, *args):
            self.batches += 1

        def state_dict(self):
            return {"batches": self.batches}

        def load_state_dict(self, state_dict):
            self.batches = state_dict["batches"]

    counts, faults = Counts(), FaultInjector([Fault(2, 1), Fault(0, 6), Fault(1, 6)])
    run = fit(tmp_path, callbacks=[counts, faults, AwaitReplacements(2)])
    assert run.events("finished")[0]["replica"] == 2
    assert counts.batches == 24


def test_layers_that_are_made_in_setup_come_back(tmp_path):
    class Late(Net):
        def setup(self, stage):
            self.layers.append(nn.Linear(2, 2))

    saver = ModelCheckpoint(tmp_path, filename="leader")
    run = fit(tmp_path, Late, enable_checkpointing=True, callbacks=[saver])
    assert "layers.5.weight" in run.model.state_dict()
    torch.testing.assert_close(run.model.state_dict(), torch.load(tmp_path / "leader.ckpt")["state_dict"])
    assert run.trainer.optimizers[0].param_groups[0]["params"][-1] is run.model.layers[5].bias


def test_a_layer_that_could_not_come_back_is_refused_before_training(tmp_path):
    class Late(Net):
        def setup(self, stage):
            self.extra = nn.Identity()
            self.extra.lock = threading.Lock()

    with pytest.raises(ConfigurationError, match="cannot be sent back"):
        fit(tmp_path, Late)


def test_fit_leaves_the_callers_process_as_it_was(tmp_path):
    def surroundings():
        handlers = [signal.getsignal(signum) for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)]
        return dict(os.environ), handlers, threading.active_count(), psutil.Process().num_fds()

    gc.collect()  # Earlier runs under ddp have left pipes to it.
    fit(tmp_path, max_epochs=1)  # Lightning's seeding sets variables, and libraries open files on first use.
    before = surroundings()
    fit(tmp_path, callbacks=[FaultInjector([Fault(0, 2)]), AwaitReplacements(3)])
    assert surroundings() == before


def test_a_run_listens_on_loopback_only(tmp_path):
    gate = Gate(tmp_path, 2)
    with supervised(tmp_path, callbacks=[gate]) as supervisor:
        gate.wait()
        processes = map(psutil.Process, [supervisor.pid, *replica_pids(tmp_path)])
        listeners = [c.laddr for process in processes for c in process.net_connections() if c.status == "LISTEN"]
    assert len(set(listeners)) >= 4
    assert {address.ip for address in listeners} == {"127.0.0.1"}


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGKILL"])
def test_ending_the_supervisor_leaves_no_process(tmp_path, how):
    gate, train = Gate(tmp_path, 2), DataLoader(Points(), batch_size=4, num_workers=1)
    with supervised(tmp_path, train=train, callbacks=[gate]) as supervisor:
        gate.wait()
        family = wait_until(lambda: len(kin := psutil.Process(supervisor.pid).children(recursive=True)) == 6 and kin)
        os.kill(replica_pids(tmp_path)[1], signal.SIGSTOP)
        os.killpg(supervisor.pid, signal.SIGINT) if how == "Ctrl-C" else os.kill(supervisor.pid, signal.SIGKILL)
        assert exit_code(supervisor) != 0
        wait_until(lambda: all(is_gone(process.pid) for process in family), timeout=10)


SCRIPT = """
import sys
import lightning as L
import torch
from torch.utils.data import DataLoader
import lightning_ft

class Head(torch.nn.Linear):
    pass

class Model(L.LightningModule):
    def __init__(self, loss):
        super().__init__()
        self.body, self.loss = torch.nn.Linear(1, 64), loss

    def setup(self, stage):
        self.head = Head(64, 1)

    def training_step(self, batch):
        if sys.argv[2] == "bug" and self.global_step == 3:
            return self.a_bug
        return self.loss(self.head(self.body(batch)), 3 * batch)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.01)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: 0.9**epoch)]

L.seed_everything(0)
(torch.rand(512, 512) @ torch.rand(512, 512)).exp().sum()  # starts OpenMP's threads, which a fork does not copy
model = Model(lambda output, target: (output - target).square().mean() + 0 * torch.rand(512, 512).exp().sum())
loader = DataLoader([torch.randn(1) for _ in range(64)], batch_size=4, collate_fn=lambda items: torch.stack(items))
strategy = "fault_tolerant" if sys.argv[1] == "auto" else lightning_ft.FaultTolerantStrategy(start_method=sys.argv[1])
faults = lightning_ft.FaultInjector([lightning_ft.Fault(0, 5)])
print("before fit")
L.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=3, callbacks=[faults]).fit(model, loader)
print(f"\\nslope {(model.head(model.body(torch.ones(1))) - model.head(model.body(torch.zeros(1)))).item():.1f}")
print("own class:", type(model.head) is Head)
"""


def run_script(tmp_path, *arguments):
    (tmp_path / "script.py").write_text(SCRIPT)
    environment = os.environ | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"}
    command = [sys.executable, "script.py", *arguments]
    return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240)


@pytest.mark.parametrize("start_method", ["auto", "spawn"])
def test_a_script_with_lambdas_and_no_main_guard(tmp_path, start_method):
    result = run_script(tmp_path, start_method, "fine")
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("before fit") == 1
    assert result.stdout.endswith("slope 3.0\nown class: True\n")
    assert "replica 0 lost (killed by SIGKILL)" in result.stderr


def test_a_bug_ends_the_script_within_seconds_and_is_shown_once(tmp_path):
    result = run_script(tmp_path, "auto", "bug")
    assert result.returncode == 1
    assert (result.stdout + result.stderr).count("return self.a_bug") == 1
    events = read_events(tmp_path)
    assert events[-1]["outcome"] == "failed"
    assert events[-1]["time"] - read_events(tmp_path, "lost")[0]["time"] < 5


def test_every_event_has_the_documented_fields(tmp_path):
    callbacks = [Snapshot(tmp_path / "snapshots"), FaultInjector([Fault(1, 2)]), AwaitReplacements(3)]
    events = fit(tmp_path, callbacks=callbacks).events()
    expected = {"launch", "started", "view", "init_sync", "lost", "recovered", "healed", "snapshot", "finished"}
    assert {e["event"] for e in events} - {"progress"} == expected | {"policy", "verdict"}
    for event in events:
        assert event["v"] == 1
        assert all(type(event[field]) is int for field in ("replica", "incarnation", "step"))
    (healed,) = (event for event in events if event["event"] == "healed")
    assert (healed["replica"], healed["incarnation"]) == (1, 1)
    assert (events[-1]["event"], events[-1]["step"], events[-1]["outcome"]) == ("finished", 12, "completed")


@pytest.mark.parametrize(
    "arguments",
    [
        {"min_replicas": 0},
        {"min_replicas": 1.5},
        {"max_respawns": -1},
        {"init_sync": "yes"},
        {"init_sync": 1},
        {"batch_policy": "Fixed"},
        {"reduction": None},
        {"start_method": "thread"},
        {"heartbeat_timeout": 0},
        {"stall_timeout": float("nan")},
        {"quorum_timeout": "600"},
        {"pre_barrier_timeout": timedelta(seconds=-1)},
        {"stop_signal": signal.SIGKILL},
        {"process_group_backend": "mpi"},
    ],
    ids=str,
)
def test_a_bad_argument_is_named(arguments):
    with pytest.raises(ConfigurationError, match=f"^{next(iter(arguments))}="):
        FaultTolerantStrategy(**arguments)


def test_min_replicas_above_the_world_size_is_refused_before_any_replica_starts(tmp_path):
    with pytest.raises(ConfigurationError, match="min_replicas=4 is more than the run's 3"):
        fit(tmp_path, strategy={"min_replicas": 4})
    assert not read_events(tmp_path)


def test_an_unwritable_root_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigurationError, match="Cannot write the event log"):
        fit(tmp_path / "file")


def test_what_cannot_be_sent_to_a_fresh_interpreter_is_refused(tmp_path):
    model = Net()
    model.lock = threading.Lock()
    with pytest.raises(ConfigurationError, match="start_method='fork'"):
        make_trainer(tmp_path, strategy={"start_method": "spawn"}).fit(model, DataLoader(Points()))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Fault(0, 1, "explode"), "kind='explode'"),
        (lambda: Fault(-1, 1), "replica=-1"),
        (lambda: FaultInjector([{"rank": 0}]), "expected a Fault"),
        (lambda: FaultInjector.random(0), "every=0"),
    ],
)
def test_a_bad_fault_is_refused(make, message):
    with pytest.raises(ConfigurationError, match=message):
        make()


def test_faults_that_could_not_be_survived_or_fired_are_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="replicas 0 to 2 only"):
        fit(tmp_path, callbacks=[FaultInjector([Fault(3, 1)])])
    trainer = Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path, callbacks=FaultInjector.random(5))
    with pytest.raises(ConfigurationError, match="needs FaultTolerantStrategy"):
        trainer.fit(Net(), DataLoader(Points()))
