"""SIGKILL at each point of a step and of a heal. Forked replicas inherit what a test has patched."""

import os

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ft import Fault, FaultInjector
from lightning_ft.engine import state_transfer
from lightning_ft.engine.member import Member
from lightning_ft.plugin.state.checkpointer import Checkpointer
from lightning_ft.transport import packing
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.device_group import DeviceGroup
from tests.gpu import simulated
from tests.harness import (
    SAMPLES,
    AwaitReplacements,
    KillIn,
    Net,
    Once,
    Points,
    WithoutNoise,
    assert_bit_equal,
    fit,
    wait_until,
)

STEP_5 = "the step of epoch 1, batch 3"


def slot():
    return int(os.environ["RANK"])


def assert_survived(run, reference, lost):
    assert sorted(event["replica"] for event in run.events("lost")) == sorted(lost)
    assert {event["cause"] for event in run.events("lost")} == {"killed by SIGKILL"}
    started = [event["replica"] for event in run.events("started")]
    assert all(started.count(survivor) == 1 for survivor in {0, 1, 2} - set(lost)), "a survivor's pid changed"
    assert not run.events("generation")
    assert_bit_equal(run, reference)
    assert run.metrics == reference.metrics


def test_the_oracle_commits_each_of_the_samplers_batches_once(reference):
    expected = torch.zeros(SAMPLES, dtype=torch.long)
    for epoch in range(3):
        for shard in range(3):
            sampler = DistributedSampler(range(SAMPLES), 3, shard)
            sampler.set_epoch(epoch)
            expected += torch.bincount(torch.tensor(list(sampler)), minlength=SAMPLES)
    assert torch.equal(reference.model.commits, expected)
    assert reference.trainer.global_step == 12
    assert not reference.events("lost")


def test_another_seed_gives_another_model(tmp_path, reference):
    with pytest.raises(AssertionError):
        assert_bit_equal(fit(tmp_path, seed=1), reference)


def test_each_slot_in_turn(tmp_path, reference, capfd):
    faults = FaultInjector([Fault(0, 1), Fault(1, 5), Fault(2, 8)])
    run = fit(tmp_path, callbacks=[faults, AwaitReplacements(2, 6, 9)])
    assert_survived(run, reference, lost=[0, 1, 2])
    assert [event["replica"] for event in run.events("healed")] == [0, 1, 2]
    # Leadership moves only when its holder is lost.
    assert list(dict.fromkeys((view["leader"], view["incarnation"]) for view in run.events("view"))) == [
        (0, 0),
        (1, 0),
        (0, 1),
    ]
    console = capfd.readouterr().err
    assert "step 5: replica 1 lost (killed by SIGKILL); going on with 2 of 3 after" in console
    assert "replica 1 healed from replica 0" in console
    assert "Traceback" not in console


@pytest.mark.parametrize("victim", [0, 2])
@pytest.mark.parametrize("place", ["forward", "backward"])
@pytest.mark.parametrize("batch", [2, 3], ids=["accumulating", "stepping"])
def test_in_the_model(tmp_path, reference, victim, place, batch):
    once = Once(tmp_path)

    class Dies(Net):
        def forward(self, inputs):
            hidden = self.layers[:2](inputs)
            if self.training and (self.global_rank, self.current_epoch, self.trainer.fit_loop.batch_idx) == (
                victim,
                1,
                batch,
            ):
                once.kill() if place == "forward" else hidden.register_hook(lambda _: once.kill())
            return self.layers[2:](hidden)

    assert_survived(fit(tmp_path, Dies, callbacks=[AwaitReplacements(7)]), reference, lost=[victim])


@pytest.mark.parametrize(
    "hook",
    [
        "on_before_optimizer_step",
        "on_train_batch_end",
        "on_validation_start",
        "on_validation_batch_end",
        "on_validation_epoch_end",
        "on_validation_end",
        "on_train_epoch_end",
        "on_train_epoch_start",
        "on_train_end",
        "on_fit_end",
        "teardown",
    ],
)
def test_of_the_leader_in_a_hook(tmp_path, reference, hook):
    run = fit(tmp_path, callbacks=[KillIn(tmp_path, 0, 4, hook), AwaitReplacements(9)])
    assert_survived(run, reference, lost=[0])


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_of_the_leader_before_the_first_step(tmp_path, reference, hook):
    run = fit(tmp_path, callbacks=[KillIn(tmp_path, 0, 0, hook), AwaitReplacements(2)])
    assert_survived(run, reference, lost=[0])
    assert run.events("healed")


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("transfers_done", [0, 1], ids=["before the slices", "before the sums"])
def test_in_the_reduction(tmp_path, reference, monkeypatch, victim, transfers_done):
    carrier = (DeviceGroup, "_complete") if simulated.IS_ON else (Channel, "transfer")
    once, exchange, transfer, countdown = Once(tmp_path), Member.exchange, getattr(*carrier), []

    def arm(member, purpose, contribution):
        outcome = exchange(member, purpose, contribution)
        if purpose == STEP_5 and slot() == victim:
            countdown[:] = [*[False] * transfers_done, True]
        return outcome

    def transfer_or_die(channel, *args, **kwargs):
        if countdown and countdown.pop(0):
            once.kill()
        transfer(channel, *args, **kwargs)

    monkeypatch.setattr(Member, "exchange", arm)
    monkeypatch.setattr(*carrier, transfer_or_die)
    assert_survived(fit(tmp_path, callbacks=[AwaitReplacements(7)]), reference, lost=[victim])


class CountsForwards(Net):
    def training_step(self, batch, batch_idx):
        with open(os.path.join(self.trainer.default_root_dir, "forwards"), "a") as file:
            file.write(".")
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize("victim", [0, 1])
def test_between_reduction_and_commit(tmp_path, reference, monkeypatch, victim):
    """All hold the gradient, so nothing is computed again."""
    once, all_gather, reduced = Once(tmp_path), Member._all_gather, [Once(tmp_path) for _ in range(3)]

    def agree_or_die(member, purpose, contribution):
        if purpose == f"the agreement on {STEP_5}":
            reduced[slot()]()
            if slot() == victim:
                wait_until(lambda: all(marker.fired for marker in reduced))
                once.kill()
        return all_gather(member, purpose, contribution)

    monkeypatch.setattr(Member, "_all_gather", agree_or_die)
    assert_survived(fit(tmp_path, CountsForwards, callbacks=[AwaitReplacements(7)]), reference, lost=[victim])
    assert len((tmp_path / "forwards").read_text()) == 3 * 3 * 8


@pytest.mark.parametrize(
    "round_", [f"the agreement on {STEP_5}", "the end of evaluation loader 0", "the end of the run"]
)
def test_that_leaves_the_survivors_one_round_apart(tmp_path, reference, monkeypatch, round_):
    """Replica 0 dies just after a round that replica 1 completes, and whose last message replica 2 never gets."""
    dies, misses, passed, all_gather = Once(tmp_path), Once(tmp_path), Once(tmp_path), Member._all_gather

    def split(member, purpose, contribution):
        outcome = all_gather(member, purpose, contribution)
        if purpose == round_ and member._link.vitals.step >= 4 and not (dies.fired and misses.fired):
            if slot() == 1:
                passed()
            elif slot() == 0:
                wait_until(lambda: passed.fired and misses.fired)
                dies.kill()
            elif misses():
                wait_until(lambda: dies.fired)
                raise GroupBroken("the peer died")
        return outcome

    monkeypatch.setattr(Member, "_all_gather", split)
    assert_survived(fit(tmp_path), reference, lost=[0])


@pytest.mark.parametrize("victim", [0, 2])
def test_in_the_last_step(tmp_path, reference, victim):
    assert_survived(fit(tmp_path, callbacks=[FaultInjector([Fault(victim, 11)])]), reference, lost=[victim])


@pytest.mark.parametrize("victims", [(0, 1), (1, 2)])
def test_two_at_once(tmp_path, reference, victims):
    faults = FaultInjector([Fault(victim, 3) for victim in victims])
    run = fit(tmp_path, callbacks=[faults, AwaitReplacements(5, 7)])
    assert_survived(run, reference, lost=victims)
    assert len(run.events("healed")) == 2


@pytest.mark.parametrize("victim", [0, 1, 2], ids=["leader", "follower", "joiner"])
def test_during_the_transfer_of_a_heal(tmp_path, reference, monkeypatch, victim):
    once, transfer, multicast = Once(tmp_path), Channel.transfer, state_transfer.multicast

    def half_and_die(channel, sends=(), receives=()):
        transfer(channel, sends[: len(sends) // 2], receives[: len(receives) // 2])
        once.kill()

    def striking(*args, **options):
        if slot() == victim and not once.fired:
            monkeypatch.setattr(Channel, "transfer", half_and_die)
        multicast(*args, **options)

    monkeypatch.setattr(packing, "SMALL_BYTES", 16)  # or the follower would have nothing to send
    monkeypatch.setattr(state_transfer, "multicast", striking)
    run = fit(tmp_path, callbacks=[FaultInjector([Fault(2, 3)]), AwaitReplacements(4, 7)])
    assert_survived(run, reference, lost=[2, victim])
    assert run.events("healed")[0]["donors"] == [donor for donor in (0, 1) if donor != victim]


def test_of_the_joiner_while_it_loads(tmp_path, reference, monkeypatch):
    once, load = Once(tmp_path), Checkpointer.load
    monkeypatch.setattr(Checkpointer, "load", lambda *args, **options: (once.kill(), load(*args, **options))[1])
    run = fit(tmp_path, callbacks=[FaultInjector([Fault(2, 3)]), AwaitReplacements(4, 7)])
    assert_survived(run, reference, lost=[2, 2])


def test_of_every_founder_leaves_the_run_to_a_joiner(tmp_path, reference):
    faults = FaultInjector([Fault(2, 1), Fault(0, 6), Fault(1, 6)])
    assert_survived(fit(tmp_path, callbacks=[faults, AwaitReplacements(2)]), reference, lost=[0, 1, 2])


def test_without_respawns(tmp_path, reference, capfd):
    run = fit(tmp_path, strategy={"max_respawns": 0}, callbacks=[FaultInjector([Fault(0, 2), Fault(2, 7)])])
    assert_survived(run, reference, lost=[0, 2])
    assert len(run.events("started")) == 3
    assert "is not replaced" in capfd.readouterr().err


def test_with_fresh_interpreters(tmp_path, reference):
    faults = FaultInjector([Fault(0, 5)])
    run = fit(tmp_path, strategy={"start_method": "spawn"}, callbacks=[faults, AwaitReplacements(6)])
    assert_survived(run, reference, lost=[0])
    assert len(run.events("healed")) == 1


def noisy_loader(**options):
    return DataLoader(Points(noise=0.3), batch_size=4, shuffle=True, **options)


@pytest.fixture(scope="module")
def augmented(tmp_path_factory):
    return fit(tmp_path_factory.mktemp("augmented"), train=noisy_loader())


@pytest.mark.parametrize("persistent", [False, True])
def test_with_loader_workers_and_augmentation(tmp_path, augmented, persistent):
    callbacks = [FaultInjector([Fault(0, 5)]), AwaitReplacements(6)]
    loader = noisy_loader(num_workers=2, persistent_workers=persistent)
    loader.worker_init_fn = lambda _: None  # Only a forked worker can have it, and Python 3.14 prefers a fork server.
    run = fit(tmp_path, train=loader, callbacks=callbacks)
    assert_survived(run, augmented, lost=[0])


def test_with_the_native_reduction(tmp_path, capfd):
    options = {"make_model": WithoutNoise, "devices": 4, "precision": "64-true", "max_epochs": 4}
    reference = fit(tmp_path / "reference", **options)
    callbacks = [FaultInjector([Fault(0, 2), Fault(3, 7)]), AwaitReplacements(4, 8)]
    run = fit(tmp_path, strategy={"reduction": "native"}, callbacks=callbacks, **options)
    assert len(run.events("healed")) == 2
    torch.testing.assert_close(run.model.state_dict(), reference.model.state_dict(), rtol=0, atol=1e-9)
    assert "reduction: native; bit-exact: no, because" in capfd.readouterr().err


def test_at_random(tmp_path):
    options = {"devices": 5, "max_epochs": 20, "accumulate_grad_batches": 1}
    reference = fit(tmp_path / "reference", **options)
    run = fit(tmp_path, strategy={"min_replicas": 3}, callbacks=[FaultInjector.random(every=4, seed=1)], **options)
    assert len(run.events("lost")) >= 10
    assert_bit_equal(run, reference)
