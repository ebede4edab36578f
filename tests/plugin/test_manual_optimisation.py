"""A GAN, and other programs that step their own optimizers."""

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from torch import nn
from torch.nn.functional import softplus

from lightning_ft import Fault, FaultInjector, Snapshot, latest_snapshot
from lightning_ft.errors import ConfigurationError, ReplicasDiverged
from tests.harness import Once, Points, assert_bit_equal
from tests.plugin.oracles import Outage, Plain, Recorded, assert_both_replaced, kills, like_ddp, loader, run

DATA = Points(96)


class Gan(Recorded):
    """`Plain` is the discriminator. Even updates are its own, and odd ones the generator's."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False
        self.generator = nn.Linear(6, 6, dtype=torch.float64)

    def loss(self, player, real):
        fake = self.generator(self.noise(real))
        return (
            softplus(-self(fake)).mean() if player else (softplus(self(fake.detach())) + softplus(-self(real))).mean()
        )

    def noise(self, real):
        return real.mul(100).sin()

    def training_step(self, batch, batch_idx):
        for player, optimizer in enumerate(self.optimizers()):
            self.toggle_optimizer(optimizer)
            optimizer.zero_grad()
            self.manual_backward(self.loss(player, batch[0]) + self.ledger[batch[2]].sum())
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            self.lr_schedulers()[player].step()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        discriminator = nn.ModuleList([self.backbone, self.middle, self.head])
        optimizers = [torch.optim.SGD(part.parameters(), 0.1, 0.9) for part in (discriminator, self.generator)]
        return optimizers, [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9) for optimizer in optimizers]


def program(model=Gan, policy="elastic"):
    """2 epochs of 8 batches."""
    manual = {"accumulate_grad_batches": 1, "gradient_clip_val": None, "strategy": {"batch_policy": policy}}
    return lambda: {"make_model": model, "train": loader(DATA), "max_epochs": 2} | manual


def assert_like_plain_torch(faulty):
    seed_everything(0, verbose=False)
    oracle = Gan()
    optimizers, schedulers = oracle.configure_optimizers()
    for update, samples in enumerate(faulty.model.updates):
        player = update % 2
        oracle.zero_grad()
        oracle.loss(player, DATA.inputs[samples].double()).backward()
        nn.utils.clip_grad_norm_(optimizers[player].param_groups[0]["params"], 0.3)
        optimizers[player].step()
        schedulers[player].step()
    torch.testing.assert_close(list(faulty.model.parameters()), list(oracle.parameters()), rtol=0, atol=1e-9)


def test_a_gan(tmp_path, capfd):
    like_ddp(tmp_path, program(), ddp="ddp_fork_find_unused_parameters_true")
    assert "batch policy: elastic" in capfd.readouterr().err
    faulty = run(tmp_path / "faulty", program(), Outage(tmp_path, 1, [2, 6]), Outage(tmp_path, 0, [14, 16]))
    assert_both_replaced(faulty)
    assert [len(samples) for samples in faulty.model.updates[::2]] == [12, 6, 6, 6, 12, 12, 12, 6, 6, *[12] * 7]
    dropped = [(event["epoch"], *event["windows"]) for event in faulty.events("dropped")]
    assert dropped == [(0, [1, [1]]), (0, [1, [2]]), (0, [1, [3]]), (0, [0, [7]]), (1, [0, [0]])]
    assert_like_plain_torch(faulty)


@pytest.mark.parametrize("slot", [0, 1], ids=["leader", "follower"])
def test_a_kill_between_a_gans_two_updates(tmp_path, slot):
    outage = Outage(tmp_path, slot, [None, 6])

    class Dies(Gan):
        def loss(self, player, real):
            if (self.global_rank, self.global_step) == (slot, 5):
                outage.kill.kill()
            return super().loss(player, real)

    faulty = run(tmp_path, program(Dies), outage)
    assert [len(samples) for samples in faulty.model.updates[3:7]] == [12, 12, 6, 6]
    assert faulty.events("dropped")[0]["windows"] == [[slot, [2]]]
    assert_like_plain_torch(faulty)


def test_by_default_a_gan_keeps_its_bits_through_kills_between_its_updates(tmp_path):
    deaths = {(1, 5): Once(tmp_path), (0, 21): Once(tmp_path)}

    class Dies(Gan):
        def loss(self, player, real):
            if once := deaths.get((self.global_rank, self.global_step)):
                once.kill()
            return super().loss(player, real)

    faulty = run(tmp_path / "faulty", program(Dies, "auto"), profiler="simple")
    assert_both_replaced(faulty)
    assert_bit_equal(faulty, run(tmp_path / "healthy", program()))
    assert faulty.events("verdict")[0]["exact"]


def test_a_gans_noise_differs_by_replica_and_a_resume_is_exact(tmp_path):
    class Draws(Gan):
        def noise(self, real):
            noise = torch.randn_like(real)
            assert len(self.all_gather(noise[0, 0]).unique()) == 2
            return noise

    whole = run(tmp_path, program(Draws), Snapshot(tmp_path / "snapshots", every_n_steps=6, keep=10))
    for later in sorted(tmp_path.glob("snapshots/*.ckpt"))[1:]:
        later.unlink()
    resumed = run(tmp_path / "resumed", program(Draws), ckpt_path=latest_snapshot(tmp_path / "snapshots"))
    assert_bit_equal(resumed, whole)


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False


class Accumulates(Manual):
    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


class AccumulatesLocally(Manual):
    def training_step(self, batch, batch_idx):
        with self.optimizers().toggle_model(sync_grad=batch_idx % 4 == 3):
            self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 4 == 3:
            self.optimizers().step()
            self.optimizers().zero_grad()


class WithClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(Plain.training_step(self, batch, batch_idx))

        self.optimizers().step(closure=closure)


class KillAtBatch(Callback):
    """The leader, when it has accumulated two batches."""

    def __init__(self, root):
        self.once = Once(root)

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        if (trainer.global_rank, batch_idx) == (0, 6):
            self.once.kill()


@pytest.mark.parametrize("model", [Accumulates, AccumulatesLocally, WithClosure])
def test_accumulation_and_closures(tmp_path, model):
    healthy = like_ddp(tmp_path, program(model))
    waiting = run(tmp_path / "waiting", program(model, "auto"), FaultInjector([Fault(1, 0)]), KillAtBatch(tmp_path))
    assert_both_replaced(waiting)
    assert_bit_equal(waiting, healthy)
    # Each fit ends with a comparison of the replicas' weights, which raises if they differ.
    faulty = run(tmp_path / "faulty", program(model), *kills(follower=0, leader=2))
    assert_both_replaced(faulty)


def test_batches_that_were_accumulated_locally_are_reported_with_their_replica(tmp_path):
    once = Once(tmp_path)

    class Dies(AccumulatesLocally):
        def on_train_batch_start(self, batch, batch_idx):
            if (self.global_rank, self.current_epoch, batch_idx) == (0, 1, 6):
                once.kill()

    faulty = run(tmp_path, program(Dies), strategy={"max_respawns": 0, "batch_policy": "elastic"})
    assert [event["windows"] for event in faulty.events("dropped")] == [[[0, [4, 5, 6]]], [[0, [7]]]]


def test_a_backward_pass_that_bypasses_lightning_is_caught(tmp_path):
    class Bypasses(Manual):
        def training_step(self, batch, batch_idx):
            super().training_step(batch, batch_idx).backward()
            self.optimizers().step()

    with pytest.raises(ReplicasDiverged):
        run(tmp_path, program(Bypasses))


def test_the_fixed_policy_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match=r"cannot with manual optimisation. Use batch_policy='elastic'"):
        run(tmp_path, program(), strategy={"batch_policy": "fixed"})
