"""Whatever ends a run, the last committed step is saved first, or else the error says that it is not."""

import errno
import os
import signal

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from torch.utils.data import DataLoader

from lightning_ft import ReplicaFailed, ReplicasDiverged, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.snapshots import SnapshotFolder, last_write
from lightning_ft.snapshots.local import LocalStore
from tests.faults.test_bugs import Drifts, bug, failing, segfault
from tests.harness import Net, Once, Points, Run, assert_bit_equal, fit, read_events, wait_until
from tests.programs import run_on_machines


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "snapshots"


@pytest.fixture
def _no_pauses(monkeypatch):
    monkeypatch.setattr(last_write, "PAUSES_S", (0, 0))


def saved_step(folder):
    return SnapshotFolder(folder).latest().step


def resumed(root, folder, *callbacks, **options):
    return fit(root / "again", ckpt_path=latest_snapshot(folder), callbacks=[Snapshot(folder), *callbacks], **options)


class Strikes(Callback):
    """In `hook`, from `step` on."""

    def __init__(self, hook, step, failure=bug, leaders=False):
        self.step, self.failure, self.leaders = step, failure, leaders
        setattr(self, hook, self._strike)

    def _strike(self, trainer, *args):
        if trainer.global_step >= self.step and (trainer.is_global_zero or not self.leaders):
            self.failure()


@pytest.mark.parametrize(
    ("hook", "step", "saved", "claims"),
    [
        ("on_before_backward", 5, 5, True),
        ("on_train_batch_start", 7, 7, False),
        ("on_before_optimizer_step", 6, 6, False),
        ("on_train_batch_end", 8, 8, False),
        ("on_validation_batch_end", 8, 8, True),
        ("on_train_epoch_start", 4, 4, True),
        ("on_train_end", 0, 12, True),
    ],
)
def test_a_bug_in_any_hook_costs_no_step(tmp_path, folder, reference, hook, step, saved, claims, capfd):
    with pytest.raises(ReplicaFailed, match="the user's bug"):
        fit(tmp_path, callbacks=[Snapshot(folder), Strikes(hook, step)])
    assert [event["step"] for event in read_events(tmp_path, "snapshot")] == [saved]
    assert f"step {saved}: the run ends early, and a snapshot holds this step" in capfd.readouterr().err
    run = resumed(tmp_path, folder)
    assert_bit_equal(run, reference)
    assert run.metrics["val_loss"] == reference.metrics["val_loss"]
    assert run.events("verdict")[-1]["exact"] == claims


def test_a_bug_in_the_middle_of_an_update_names_the_newest_good_snapshot(tmp_path, folder):
    class Tears(Net):
        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.global_step == 6 and bug())

    with pytest.raises(ReplicaFailed, match=r"(?s)the user's bug.*Step 7 is NOT saved.*good snapshot is .*step-0+4-"):
        fit(tmp_path, Tears, callbacks=[Snapshot(folder, every_n_steps=4), AwaitsFirstSnapshot(folder)])
    assert saved_step(folder) == 4


class StepsOnItsOwn(Net):
    def optimizer_step(self, epoch, batch_idx, optimizer, closure):
        closure()
        self.trainer.optimizers[0].step()


def test_an_update_that_goes_round_lightnings_optimizer_is_not_made_twice(tmp_path, folder):
    options = {"make_model": StepsOnItsOwn, "devices": 2, "max_steps": 10}
    with pytest.raises(ReplicaFailed):
        fit(tmp_path, callbacks=[Snapshot(folder), Strikes("on_train_batch_end", 8)], **options)
    assert saved_step(folder) == 8
    assert_bit_equal(resumed(tmp_path, folder, **options), fit(tmp_path / "unharmed", **options))


@pytest.mark.parametrize("fused", [False, True])
def test_such_an_update_is_not_saved_if_it_may_be_half_made(tmp_path, folder, fused):
    class Tears(StepsOnItsOwn):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), fused=fused)

        def on_train_start(self):
            self.trainer.optimizers[0].register_step_post_hook(lambda *_: self.global_step == 7 and bug())

    with pytest.raises(ReplicaFailed, match=r"(?s)Step 8 is NOT saved.*middle of an update"):
        fit(tmp_path, Tears, devices=2, callbacks=[Snapshot(folder)])
    assert latest_snapshot(folder) is None


def test_a_hooks_write_to_a_weight_is_not_taken_for_an_update(tmp_path, folder):
    class Clamps(Net):
        def optimizer_step(self, epoch, batch_idx, optimizer, closure):
            optimizer.step(closure=closure)

        def on_before_optimizer_step(self, optimizer):
            self.layers[0].weight.detach().clamp_(-5, 5)
            if self.global_step == 7:
                bug()

    with pytest.raises(ReplicaFailed):
        fit(tmp_path, Clamps, devices=2, callbacks=[Snapshot(folder)])
    assert saved_step(folder) == 7


class AwaitsFirstSnapshot(Callback):
    def __init__(self, folder):
        self.folder = folder

    def on_before_backward(self, trainer, *args):
        wait_until(lambda: trainer.global_step < 5 or latest_snapshot(self.folder))


def test_the_datas_settings_go_back_with_an_epochs_last_hooks(tmp_path, folder):
    class Curriculum(Net):
        def on_train_epoch_end(self):
            self.trainer.train_dataloader.dataset.noise += 0.5

    class AfterTheModules(EarlyStopping):
        def on_train_epoch_end(self, *args):
            bug()

    def options():
        return {"make_model": Curriculum, "train": DataLoader(Points(), batch_size=4), "devices": 2, "max_epochs": 2}

    with pytest.raises(ReplicaFailed):
        fit(tmp_path, callbacks=[Snapshot(folder), AfterTheModules("val_loss")], **options())
    assert_bit_equal(resumed(tmp_path, folder, **options()), fit(tmp_path / "unharmed", **options()))


def test_every_ranks_own_attributes_go_back_with_an_epochs_last_hooks(tmp_path, folder):
    class Anneals(Net):
        scale = 1.0

        def training_step(self, batch, batch_idx):
            return super().training_step(batch, batch_idx) * self.scale

        def on_train_epoch_end(self):
            self.scale *= 0.5 + self.global_rank / 4

    class AfterTheModules(EarlyStopping):
        def on_train_epoch_end(self, trainer, module):
            if trainer.current_epoch == 1:
                bug()

    options = {"make_model": Anneals, "strategy": {"batch_policy": "wait"}, "devices": 2, "max_epochs": 3}
    with pytest.raises(ReplicaFailed):
        fit(tmp_path, callbacks=[Snapshot(folder), AfterTheModules("val_loss")], **options)
    run = resumed(tmp_path, folder, **options)
    assert_bit_equal(run, fit(tmp_path / "unharmed", **options))
    assert run.events("verdict")[-1]["exact"]


def test_a_step_that_has_changed_an_attribute_for_good_ends_the_claim(tmp_path, folder):
    class Counts(Net):
        count, fails = 0, True

        def training_step(self, batch, batch_idx):
            self.count += 1
            if self.fails and self.global_step == 5:
                bug()
            return super().training_step(batch, batch_idx)

    options = {"make_model": Counts, "strategy": {"batch_policy": "fixed"}, "devices": 2, "max_steps": 6}
    with pytest.raises(ReplicaFailed):
        fit(tmp_path, callbacks=[Snapshot(folder)], **options)
    Counts.fails = False
    assert not resumed(tmp_path, folder, **options).events("verdict")[-1]["exact"]


def test_a_bug_between_two_manual_updates_saves_the_first_and_no_toggled_flag(tmp_path, folder):
    class Alternates(Net):
        automatic_optimization = False

        def on_before_optimizer_step(self, optimizer):
            pass

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                if self.global_step == 11:
                    bug()
                self.manual_backward(self(batch[0]).square().mean())
                optimizer.step()
                optimizer.zero_grad()
                self.untoggle_optimizer(optimizer)

        def configure_optimizers(self):
            return [torch.optim.SGD(self.layers[index].parameters(), lr=0.1) for index in (0, 4)]

    manual = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "strategy": {"batch_policy": "elastic"}}
    with pytest.raises(ReplicaFailed, match="the user's bug"):
        fit(tmp_path, Alternates, devices=2, callbacks=[Snapshot(folder)], **manual)
    saved = torch.load(latest_snapshot(folder))
    assert (saved["global_step"], saved["lightning_ft"]["frozen"]) == (11, [])


def test_a_bug_before_a_manual_backward_pass_keeps_the_gradients_of_earlier_batches(tmp_path, folder):
    class Accumulates(Unledgered):
        automatic_optimization, fails = False, True

        def training_step(self, batch, batch_idx):
            if self.fails and batch_idx == 5:
                bug()
            self.manual_backward(self(batch[0]).square().mean())
            if batch_idx % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "strategy": {"batch_policy": "elastic"}}
    options |= {"make_model": Accumulates, "devices": 2, "max_epochs": 1}
    with pytest.raises(ReplicaFailed):
        fit(tmp_path, callbacks=[Snapshot(folder)], **options)
    Accumulates.fails = False
    assert_bit_equal(resumed(tmp_path, folder, **options), fit(tmp_path / "unharmed", **options))


@pytest.mark.parametrize("leaders", [True, False])
def test_an_error_in_the_leaders_last_hook_is_raised_and_the_caller_has_the_model(tmp_path, reference, leaders):
    held = []
    with pytest.raises(ReplicaFailed, match=r"(?s)after the last step.*the user's bug"):
        fit(tmp_path, callbacks=[Strikes("on_train_end", 0, leaders=leaders)], before=lambda *pair: held.extend(pair))
    assert_bit_equal(Run(*held, tmp_path), reference)


def test_a_survivor_saves_when_a_sample_has_crashed_three_replicas(tmp_path, folder):
    model = failing(lambda net, indices: net.current_epoch == 1 and 17 in indices, segfault)
    with pytest.raises(ReplicaFailed, match="3 replicas crashed") as caught:
        fit(tmp_path, model, devices=4, callbacks=[Snapshot(folder)])
    assert f"at step {saved_step(folder)} (training" in str(caught.value)


def test_a_full_disk_under_model_checkpoint_loses_neither_a_step_nor_that_checkpoint(tmp_path, folder, reference):
    class FullDisk(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, *args, **kwargs):
            if checkpoint["global_step"] == 8:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            super().save_checkpoint(checkpoint, *args, **kwargs)

    def saver():
        return ModelCheckpoint(tmp_path / "checkpoints", filename="{step}", save_top_k=-1)

    with pytest.raises(ReplicaFailed, match="No space left"):
        fit(tmp_path, callbacks=[Snapshot(folder), saver()], plugins=[FullDisk()], enable_checkpointing=True)
    assert saved_step(folder) == 8
    run = resumed(tmp_path, folder, saver(), enable_checkpointing=True)
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["step=12.ckpt", "step=4.ckpt", "step=8.ckpt"]
    assert_bit_equal(run, reference)
    assert run.events("verdict")[-1]["exact"]


def test_leaders_that_are_killed_at_one_step_lose_none_before_it(tmp_path, folder):
    class Starves(Net):
        def training_step(self, batch, batch_idx):
            if self.global_step == 6 and self.trainer.strategy._replica.member.leads:
                os.kill(os.getpid(), signal.SIGKILL)
            return super().training_step(batch, batch_idx)

    with pytest.raises(ReplicaFailed, match="has not got past step 6"):
        fit(tmp_path, Starves, devices=2, strategy={"max_respawns": 1}, callbacks=[Snapshot(folder)])
    assert saved_step(folder) == 6


def test_a_last_replica_that_raises_once_redoes_no_step(tmp_path, folder):
    once = Once(tmp_path)
    model = failing(lambda net, _: net.global_step == 5 and once(), bug)
    run = fit(tmp_path, model, devices=1, max_steps=7, callbacks=[Snapshot(folder)])
    assert [(event["step"], event["lost_steps"]) for event in run.events("generation")] == [(5, 0)]
    assert_bit_equal(run, fit(tmp_path / "unharmed", devices=1, max_steps=7))


def test_one_machine_saves_for_all_before_any_raises(tmp_path, folder):
    def program(node):
        with pytest.raises(ReplicaFailed, match="the user's bug"):
            fit(".", devices=1, num_nodes=3, callbacks=[Snapshot(folder), Strikes("on_before_backward", 5)])
        assert saved_step(folder) == 5

    machines = [tmp_path / f"machine {node}" for node in range(3)]
    assert run_on_machines(machines, program)[0] == [0, 0, 0]
    assert sum(len(read_events(machine, "snapshot")) for machine in machines) == 1


def test_replicas_that_disagree_save_nothing(tmp_path, folder):
    callbacks = [Snapshot(folder), Drifts(tmp_path, 1, "weights", step=3)]
    with pytest.raises(ReplicasDiverged):
        fit(tmp_path, devices=2, max_steps=3, callbacks=callbacks)
    assert latest_snapshot(folder) is None


def fails_to_write(monkeypatch, condition):
    publish = LocalStore.publish

    def flaky(self, checkpoint, label):
        if condition(label.step):
            raise OSError(errno.EIO, os.strerror(errno.EIO))
        return publish(self, checkpoint, label)

    monkeypatch.setattr(LocalStore, "publish", flaky)


@pytest.mark.usefixtures("_no_pauses")
@pytest.mark.parametrize("strategy", [None, "auto"])
def test_the_last_snapshot_is_tried_again(tmp_path, folder, monkeypatch, strategy):
    first, second = Once(tmp_path), Once(tmp_path)
    fails_to_write(monkeypatch, lambda step: first() or second())
    fit(tmp_path, strategy=strategy, devices=1, max_steps=3, callbacks=[Snapshot(folder)])
    assert second.fired
    assert saved_step(folder) == 3


class StopsAt(Callback):
    def __init__(self, root, step):
        self.root, self.step = root, step

    def on_before_backward(self, trainer, *args):
        if trainer.global_step == self.step:
            wait_until(lambda: read_events(self.root, "snapshot_failed"))
            os.kill(os.getppid(), signal.SIGUSR1)
            wait_until(lambda: trainer.strategy._replica.member.vitals.stop)


@pytest.mark.usefixtures("_no_pauses")
def test_a_stop_whose_snapshot_fails_raises_and_leaves_the_state_with_the_caller(tmp_path, folder, monkeypatch):
    fails_to_write(monkeypatch, lambda step: step > 2)
    held = []
    with pytest.raises(SnapshotError, match=r"Step 5 is NOT saved.*Input/output error.*good snapshot is .*step-0+2-"):
        fit(
            tmp_path,
            callbacks=[Snapshot(folder, every_n_steps=2), StopsAt(tmp_path, 4)],
            before=lambda trainer, _: held.append(trainer),
        )
    assert held[0].global_step == 5


class Poisons(Callback):
    def __init__(self, slot, step, until=99):
        self.slot, self.steps = slot, range(step, until + 1)

    def on_train_start(self, trainer, module):
        slot = trainer.global_rank
        weight = module.layers[0].weight
        weight.register_hook(lambda g: g * torch.nan if slot == self.slot and trainer.global_step in self.steps else g)


def test_weights_that_are_not_finite_are_traced_and_never_saved(tmp_path, folder, capfd):
    with pytest.raises(SnapshotError, match=r"Step 12 is NOT saved.*not finite.*replica 1 at step 5.*step-0+4-"):
        fit(tmp_path, Unledgered, callbacks=[Snapshot(folder, every_n_steps=2, keep=1), Poisons(1, 5)])
    assert [(e["step"], e["since"], e["culprits"]) for e in read_events(tmp_path, "non_finite")] == [(6, 5, [1])]
    assert "step 6: the weights are not finite" in capfd.readouterr().err
    assert [finding.entry.step for finding in SnapshotFolder(folder).survey(verify=True)] == [4]


def test_under_another_strategy_they_are_never_saved_either(tmp_path, folder):
    callbacks = [Snapshot(folder, every_n_steps=2, keep=1), Poisons(0, 5)]
    with pytest.raises(SnapshotError, match=r"Step 9 is NOT saved.*not finite.*step-0+4-"):
        fit(tmp_path, Unledgered, strategy="auto", devices=1, max_steps=9, callbacks=callbacks)
    assert saved_step(folder) == 4


class Unledgered(Net):
    """Clipping spreads NaN to the ledger, which could then not be read."""

    def on_before_optimizer_step(self, optimizer):
        pass


def test_a_gradient_that_did_no_harm_is_not_blamed_for_spoilt_statistics(tmp_path):
    class Cleans(Unledgered):
        def on_after_backward(self):
            self.layers[0].weight.grad.nan_to_num_(0)

        def on_train_batch_end(self, *args):
            if self.global_step == 4:
                self.layers[1].running_var.fill_(torch.nan)

    run = fit(tmp_path, Cleans, devices=2, max_steps=4, val=False, callbacks=[Poisons(1, 1, until=1)])
    assert [(e["weight"], e["culprits"]) for e in run.events("non_finite")] == [("layers.1.running_var", [])]


def test_the_statistics_of_a_programs_own_layer_are_checked_too(tmp_path):
    class Centres(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("running_mean", torch.zeros(1))

        def on_train_batch_end(self, *args):
            self.running_mean.fill_(torch.nan)

    assert [e["weight"] for e in fit(tmp_path, Centres, devices=1, max_steps=2).events("non_finite")] == [
        "running_mean"
    ]


def test_a_mask_of_infinities_or_a_marker_is_no_accident(tmp_path, folder):
    def masked():
        net = Net()
        net.mask = torch.nn.Parameter(torch.full((2,), -torch.inf), requires_grad=False)
        net.register_buffer("running_mean", torch.tensor(torch.nan))
        return net

    run = fit(tmp_path, masked, devices=1, max_steps=2, callbacks=[Snapshot(folder)])
    assert saved_step(folder) == 2
    assert not run.events("non_finite")
