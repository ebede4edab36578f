"""Real kills of workers leave the bits of the same run without any."""

import csv
import functools
import os

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft import Fault, FaultInjector, QuorumTimeout, ReplicaFailed, Snapshot, latest_snapshot
from lightning_ft.engine import state_transfer
from lightning_ft.transport.channel import Channel
from tests.harness import AwaitReplacements, KillIn, Once, Points
from tests.sharding.programs import BOTH, FSDP, TENSOR, KillInCollective, Sharded, assert_same_bits, fit, loaders, lost

layouts = pytest.mark.parametrize("sizes", [FSDP, TENSOR, BOTH], ids=["FSDP", "tensor parallel", "both"])


def strike_heals(root, monkeypatch, slot):
    """That worker dies when it has moved half of the first heal that it takes part in."""
    once, transfer, multicast = Once(root), Channel.transfer, state_transfer.multicast

    def half_and_die(channel, sends=(), receives=()):
        transfer(channel, sends[: len(sends) // 2], receives[: len(receives) // 2])
        once.kill()

    def striking(*args, **options):
        if int(os.environ["RANK"]) == slot and not once.fired:
            monkeypatch.setattr(Channel, "transfer", half_and_die)
        multicast(*args, **options)

    monkeypatch.setattr(state_transfer, "multicast", striking)


@layouts
def test_in_steps_two_at_once_in_a_heal_in_validation_and_in_clipping(tmp_path, without_faults, monkeypatch, sizes):
    reference, last = without_faults(sizes), 2 * sizes[0] * sizes[1] - 1
    strike_heals(tmp_path, monkeypatch, 1)
    callbacks = [
        # The second leaves no replica whole.
        KillInCollective(tmp_path, monkeypatch, {1: ([1], 1), 3: ([0, last], 5)}),
        KillIn(tmp_path, 2, step=4, hook="on_validation_batch_end"),
        KillIn(tmp_path, 3, step=7, hook="on_before_optimizer_step"),
    ]
    run = fit(tmp_path, sizes, callbacks=callbacks)
    assert_same_bits(run, reference)
    assert lost(run) == sorted([1, 1, 0, last, 2, 3])
    assert not run.events("generation")
    assert all((e["donor"] - e["replica"]) % (sizes[0] * sizes[1]) == 0 for e in run.events("healed"))


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_with_low_precision_and_recomputation_all_through_a_backward_pass(tmp_path, monkeypatch, precision):
    make_model = functools.partial(Sharded, built="meta", recompute=True, low_precision=precision == "bf16-mixed")
    run = functools.partial(fit, make_model=make_model, precision=precision)
    plan = {step: ([step % 4], number) for step, number in {0: 0, 1: 4, 3: 6, 4: 7, 6: 13, 7: 15}.items()}
    struck = run(tmp_path / "struck", callbacks=[KillInCollective(tmp_path, monkeypatch, plan)])
    assert_same_bits(struck, run(tmp_path / "reference"))
    assert len(lost(struck)) == len(plan)


def test_of_a_donor_while_a_third_replica_has_the_part(tmp_path, without_faults, monkeypatch):
    reference = without_faults(FSDP, 3)
    strike_heals(tmp_path, monkeypatch, 1)
    run = fit(tmp_path, FSDP, 3, callbacks=[KillIn(tmp_path, 5, step=2)])
    assert_same_bits(run, reference)
    assert lost(run) == [1, 5]


def test_in_set_up_a_freeze_and_sigterm(tmp_path, reference):
    faults = FaultInjector([Fault(1, 3, "freeze"), Fault(0, 5, "leave"), Fault(3, 7, "raise")])
    run = fit(tmp_path, callbacks=[KillIn(tmp_path, 2, hook="setup"), faults], strategy={"heartbeat_timeout": 2})
    assert_same_bits(run, reference)
    assert sorted(event["replica"] for event in run.events("healed")) == [0, 1, 2, 3, 3]


@layouts
def test_without_a_replacement_the_intact_replica_takes_over(tmp_path, without_faults, sizes, capfd):
    reference, strategy = without_faults(sizes), {"max_respawns": 0, "replacement_timeout": 0.1}
    run = fit(tmp_path, sizes, callbacks=[KillIn(tmp_path, 1, step=2)], strategy=strategy)
    assert_same_bits(run, reference)
    workers = sizes[0] * sizes[1]
    assert run.events("view")[-1]["members"] == list(range(workers, 2 * workers))
    assert "no replacement has come for replicas [0]" in capfd.readouterr().err


def test_the_fixed_policy_takes_over_at_once_and_heals_the_whole_replica(tmp_path, reference):
    callbacks = [KillIn(tmp_path, 3, step=1), AwaitReplacements(3), KillIn(tmp_path, 0, step=6)]
    run = fit(tmp_path, callbacks=callbacks, strategy={"batch_policy": "fixed"})
    assert_same_bits(run, reference)
    assert [0, 1] in [view["members"] for view in run.events("view")]
    assert {2, 3} <= {event["replica"] for event in run.events("healed")}


class Counting(Sharded):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def training_step(self, batch, batch_idx):
        with open(self.root / "seen", "a") as file:
            print(*batch[2].tolist(), file=file)
        return super().training_step(batch, batch_idx)


def test_the_elastic_policy_makes_the_batches_up(tmp_path):
    strategy = {"batch_policy": "elastic", "max_respawns": 0}
    options = {"callbacks": [KillIn(tmp_path, 3, step=1)], "strategy": strategy, "max_epochs": 1}
    run = fit(tmp_path, make_model=functools.partial(Counting, tmp_path), **options)
    assert lost(run) == [3]
    # Only what the epoch's last step has missed cannot be: a batch of two samples for each of the replica's workers.
    assert [event["windows"] for event in run.events("dropped")] == [[[2, [4]], [3, [4]]]]
    assert len(set((tmp_path / "seen").read_text().split())) >= 70 - 4


def test_with_no_whole_replica_to_go_on_the_run_saves_and_stops(tmp_path, reference):
    def run(*faults):
        callbacks = [FaultInjector(faults), Snapshot(tmp_path / "snapshots")]
        options = {"strategy": {"max_respawns": 0, "quorum_timeout": 20}}
        return fit(tmp_path, callbacks=callbacks, ckpt_path=latest_snapshot(tmp_path / "snapshots"), **options)

    with pytest.raises(QuorumTimeout):
        run(Fault(0, 4), Fault(3, 4))
    assert "step-00000004" in latest_snapshot(tmp_path / "snapshots")
    assert_same_bits(run(), reference)


class Bug(Callback):
    def __init__(self, hook, ranks, step=5):
        def strike(trainer, *_):
            if trainer.global_step == step and trainer.global_rank in ranks:
                raise ZeroDivisionError("a bug")

        setattr(self, hook, strike)


@pytest.mark.parametrize(
    ("hook", "ranks", "replicas"),
    [("on_before_backward", range(4), 2), ("on_validation_batch_start", [1], 1)],
)
def test_a_run_that_a_bug_ends_saves_its_last_step(tmp_path, without_faults, hook, ranks, replicas):
    reference, folder = without_faults(FSDP, replicas), tmp_path / "snapshots"
    with pytest.raises(ReplicaFailed, match="a bug"):
        fit(tmp_path, FSDP, replicas, callbacks=[Snapshot(folder, every_n_steps=4), Bug(hook, ranks)])
    assert "step-00000005" in latest_snapshot(folder)
    assert_same_bits(fit(tmp_path / "resumed", FSDP, replicas, ckpt_path=latest_snapshot(folder)), reference)


def test_a_save_hook_that_needs_siblings_is_not_answered_with_one_part(tmp_path):
    class Gathers(Sharded):
        def on_save_checkpoint(self, checkpoint):
            checkpoint["head"] = self.layers.head.weight.full_tensor()

    callbacks = [Snapshot(folder := tmp_path / "snapshots", every_n_steps=4), Bug("on_before_backward", range(4))]
    with pytest.raises(ReplicaFailed, match=r"(?s)a bug.*needs the other workers"):
        fit(tmp_path, make_model=Gathers, callbacks=callbacks)
    assert "step-00000004" in latest_snapshot(folder)


def test_whoever_leads_gets_the_full_state_dict(tmp_path, reference):
    class Exports(Sharded):
        def on_train_end(self):
            state = get_model_state_dict(self, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
            if self.trainer.is_global_zero:
                torch.save((self.global_rank, state), tmp_path / "export.pt")

    options = {"logger": CSVLogger(tmp_path, version=0), "log_every_n_steps": 1}
    fit(tmp_path, make_model=Exports, callbacks=[KillIn(tmp_path, 0, step=2)], **options)
    rank, state = torch.load(tmp_path / "export.pt")
    assert rank != 0
    torch.testing.assert_close(state, reference.state["model"], rtol=0, atol=0)
    with (tmp_path / "lightning_logs/version_0/metrics.csv").open() as file:
        *_, last = (row for row in csv.DictReader(file) if row["ft/faults"])
    assert (float(last["ft/faults"]), float(last["ft/live_replicas"])) == (1, 2)


def test_twins_at_once_resume_from_the_snapshot(tmp_path, reference):
    callbacks = [FaultInjector([Fault(1, 5), Fault(3, 5)]), Snapshot(tmp_path / "snapshots", every_n_steps=2)]
    run = fit(tmp_path, callbacks=callbacks)
    assert_same_bits(run, reference)
    assert [event["step"] for event in run.events("generation")] in ([2], [4])


def test_a_single_replica_says_so_and_resumes_in_place(tmp_path, without_faults, capfd):
    reference = without_faults(BOTH, 1)
    callbacks = [FaultInjector([Fault(2, 7)]), Snapshot(tmp_path / "snapshots", every_n_steps=2)]
    run = fit(tmp_path, BOTH, 1, callbacks=callbacks)
    assert_same_bits(run, reference)
    assert [event["step"] for event in run.events("generation")] in ([4], [6])
    assert "no worker has a twin to be healed from, so after a loss the run resumes" in capfd.readouterr().err


def test_a_single_replica_without_snapshots_ends_with_the_reason(tmp_path):
    with pytest.raises(ReplicaFailed, match=r"held one part of the model was lost at step 2.*no Snapshot"):
        fit(tmp_path, FSDP, 1, callbacks=[FaultInjector([Fault(1, 2)])])


class Contrastive(Sharded):
    def loss_of(self, batch):
        own = self.layers(batch[0])
        return nn.functional.cross_entropy(own, batch[1]) + (own @ torch.cat(all_gather(own)).T).logsumexp(1).mean() / 9


class Manual(Sharded):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        optimizer = self.optimizers()
        self.manual_backward(super().training_step(batch, batch_idx))
        if batch_idx % 2:
            self.clip_gradients(optimizer, 0.3, "norm")
            optimizer.step()
            optimizer.zero_grad()


class Normed(Sharded):
    """BatchNorm's statistics differ between siblings. Hooks make collectives among them, one after the update."""

    def __init__(self):
        super().__init__()
        self.layers.first = nn.Sequential(nn.BatchNorm1d(6), self.layers.first)

    def on_train_epoch_start(self):
        with torch.no_grad():
            self.log("probe", self.layers(torch.eye(6)).sum())

    def on_train_batch_end(self, *args):
        self.log("size", self.layers.head.weight.full_tensor().norm())


class Average(Callback):
    """Its state is sharded as the model is."""

    def on_train_start(self, trainer, module):
        self.shadow = {name: p.detach().clone() for name, p in module.named_parameters()}

    def on_train_batch_end(self, trainer, module, *args):
        for name, parameter in module.named_parameters():
            self.shadow[name].lerp_(parameter.detach(), 0.3)

    def on_train_end(self, trainer, module):
        for name, parameter in module.named_parameters():
            parameter.detach().copy_(self.shadow[name])


class Stream(IterableDataset):
    def __init__(self, rank, num_replicas):
        self.indices = range(rank, 64, num_replicas)

    def __iter__(self):
        return map(Points().__getitem__, self.indices)


class Streamed(Sharded):
    def train_dataloader(self):
        return DataLoader(Stream(**self.trainer.distributed_sampler_kwargs), batch_size=4)


PROGRAMS = {
    "a loss over all ranks": {"make_model": Contrastive},
    "manual": {"make_model": Manual, "accumulate_grad_batches": 1, "gradient_clip_val": None},
    "buffers and a late collective": {"make_model": Normed},
    "a sharded average": {"callbacks": lambda: [Average()]},
    "a stream": {"make_model": Streamed, "data": lambda: (None, loaders()[1]), "sizes": TENSOR},
    "validation within a step": {"val_check_interval": 3},
    "one worker a replica": {"sizes": (1, 1), "replicas": 4},
}


@pytest.mark.filterwarnings("ignore:Cannot send back")
@pytest.mark.parametrize("name", PROGRAMS)
def test_other_kinds_of_program(tmp_path, name):
    options = dict(PROGRAMS[name])
    own = options.pop("callbacks", list)
    kills = [
        KillIn(tmp_path, 1, step=1, hook="on_before_backward"),
        KillIn(tmp_path, 3, step=2, hook="on_validation_batch_start"),
        KillIn(tmp_path, 0, step=5, hook="on_train_batch_end"),
    ]
    run = fit(tmp_path / "struck", callbacks=[*kills, *own()], **options)
    assert_same_bits(run, fit(tmp_path / "reference", callbacks=own(), **options))
    assert lost(run) == [0, 1, 3]
