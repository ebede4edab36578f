"""Evaluation loaders that are not dealt out by a sampler of ours, and evaluations that are tiny or long."""

import os
import time

import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import LambdaCallback, RichProgressBar
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft import ConfigurationError, Fault, FaultInjector
from lightning_ft.attributes import copy_on_write, tensors, undo
from tests.harness import KillIn, Net, Once, Points, assert_bit_equal, fit, make_trainer, read_events
from tests.plugin.oracles import Plain, exact_through_kills, like_ddp, loader, policies, run, verdict


class Graph:
    """It refers to itself, as torch_geometric's do."""

    def __init__(self, ids):
        self.ids, self.parent = torch.as_tensor(ids), self


class Opaque(Graph):
    def __reduce__(self):
        raise TypeError("it cannot be compared")


class Prefetching(DataLoader):
    def __iter__(self):
        return super().__iter__()


class Slices(DataLoader):
    """It makes no use of the sampler that Lightning gives it."""

    def __iter__(self):
        return (Graph([number]) for number in self.dataset)

    def __len__(self):
        return len(self.dataset)


class Numbers(IterableDataset):
    def __init__(self, numbers):
        self.numbers = numbers

    def __iter__(self):
        return iter(self.numbers(int(os.environ.get("GLOBAL_RANK", 0))))


class SizedNumbers(Numbers):
    def __len__(self):
        return len(list(iter(self)))


class Sums(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def test_step(self, batch):
        self.log("sum", batch.ids.sum().double(), reduce_fx="sum", sync_dist=True, batch_size=1)

    def predict_step(self, batch):
        return batch.ids


def graphs(data, kind=DataLoader, batch=Graph):
    return kind(data, batch_size=2, collate_fn=batch)


EACH_ONCE = {
    "a subclass": lambda: graphs(range(23), Prefetching),
    "a subclass with opaque batches": lambda: graphs(range(23), Prefetching, Opaque),
    "a subclass that slices": lambda: graphs(range(23), Slices),
    "a whole stream": lambda: graphs(Numbers(lambda rank: range(23))),
    "a split stream": lambda: graphs(Numbers(lambda rank: range(rank, 23, 3))),
    "a split stream with a length": lambda: graphs(SizedNumbers(lambda rank: range(rank, 23, 3))),
    "a split stream of opaque batches": lambda: graphs(Numbers(lambda rank: range(rank, 23, 3)), batch=Opaque),
    "a split stream that begins alike": lambda: graphs(Numbers(lambda rank: [0, 0, *range(rank, 23, 3)])),
    "a stream that is empty on two ranks": lambda: graphs(Numbers(lambda rank: range(23 * (rank == 1)))),
}


@pytest.mark.parametrize("name", EACH_ONCE)
def test_each_sample_is_scored_once_although_a_replica_is_lost(tmp_path, name):
    trainer = make_trainer(tmp_path, callbacks=[KillIn(tmp_path, 1, hook="on_test_batch_end")])
    assert trainer.test(Sums(), EACH_ONCE[name](), verbose=False) == [{"sum": sum(range(23))}]
    assert read_events(tmp_path, "lost")


@pytest.mark.parametrize("name", ["a subclass", "a subclass with opaque batches", "a split stream with a length"])
def test_each_sample_is_predicted_once(tmp_path, name):
    predictions = make_trainer(tmp_path).predict(Sums(), EACH_ONCE[name](), return_predictions=True)
    assert sorted(torch.cat(predictions).tolist()) == list(range(23))


class ByRank(IterableDataset):
    def __iter__(self):
        points = Points(24, seed=1)
        return (points[index] for index in range(torch.distributed.get_rank(), 24, 2))


class Plateaus(Plain):
    def validation_step(self, batch):
        self.log("score", self(batch[0]).square().mean(), sync_dist=True, batch_size=len(batch[0]))

    def on_validation_end(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = float(self.trainer.callback_metrics["score"]) / 10


def test_a_split_validation_that_steers_training_follows_ddp_and_keeps_its_bits(tmp_path):
    def program():
        return {"make_model": Plateaus, "val": [DataLoader(ByRank(), batch_size=4)], "num_sanity_val_steps": 0}

    faulty = exact_through_kills(tmp_path, program, like_ddp(tmp_path, program, atol=1e-6), follower=3, leader=7)
    assert verdict(faulty) is None and policies(faulty)[-1] == "wait"


def test_a_whole_stream_needs_no_waiting_and_no_peer(tmp_path):
    def program():
        return {"make_model": Plateaus, "val": [loader(Numbers(lambda rank: Points(24)))], "num_sanity_val_steps": 0}

    alone = run(tmp_path / "alone", program, FaultInjector([Fault(1, 0)]), strategy={"max_respawns": 0})
    assert_bit_equal(alone, run(tmp_path, program))
    assert verdict(alone) is None and "wait" not in policies(alone)


def test_a_hook_that_counts_on_a_batch_gets_ddps_padding(tmp_path):
    class Gathers(Plain):
        def on_validation_epoch_start(self):
            self.outputs = []

        def validation_step(self, batch):
            self.outputs.append(self(batch[0]))

        def on_validation_epoch_end(self):
            self.log("score", self.all_gather(torch.cat(self.outputs)).square().mean())

    def program():
        return {"make_model": Gathers, "val": loader(Points(2)), "devices": 3, "max_epochs": 2}

    ours, oracle = run(tmp_path, program), run(tmp_path / "ddp", program, strategy="ddp_fork")
    assert not ours.events("lost") and ours.metrics == pytest.approx(oracle.metrics)


def test_a_step_that_is_none_is_switched_off(tmp_path):
    class Off(Net):
        validation_step = test_step = None

    assert fit(tmp_path, Off, val=False, max_steps=1).trainer.global_step == 1


def test_an_iterator_is_refused_before_the_first_update(tmp_path):
    updates = LambdaCallback(on_before_optimizer_step=lambda *_: (tmp_path / "updated").touch())
    with pytest.raises(ConfigurationError, match="is an iterator"):
        fit(tmp_path, val=iter(loader()), num_sanity_val_steps=0, check_val_every_n_epoch=2, callbacks=[updates])
    assert not (tmp_path / "updated").exists()


def test_a_long_shard_is_no_stall(tmp_path):
    slow = LambdaCallback(on_test_batch_end=lambda *_: time.sleep(0.1))
    trainer = make_trainer(tmp_path, devices=2, strategy={"stall_timeout": 1.0}, callbacks=[slow])
    trainer.test(Sums(), graphs(Numbers(lambda rank: range(2 + 30 * rank))), verbose=False)
    assert not read_events(tmp_path, "lost")


@pytest.mark.parametrize("policy", ["fixed", "wait"])
def test_validation_copies_only_the_weights_that_a_hook_writes_to(tmp_path, monkeypatch, policy):
    remember, models = undo.remember_tensor, []

    def spy(tensor, *args, **kwargs):
        names = {id(weight): name for name, weight in models[0].named_parameters()}
        if models[0].trainer.validating and id(tensor) in names:
            (tmp_path / f"{names[id(tensor)]}.copied").touch()
        return remember(tensor, *args, **kwargs)

    def hook(trainer, module):
        module.layers[0].bias.data[:2].mul_(0.5)
        module.log("norm", module.layers[0].weight.norm())

    for module in (undo, tensors, copy_on_write):
        monkeypatch.setattr(module, "remember_tensor", spy)
    callbacks = [RichProgressBar(), LambdaCallback(on_validation_epoch_end=hook)]
    options = {"enable_progress_bar": True, "strategy": {"batch_policy": policy}, "max_epochs": 1, "devices": 2}
    fit(tmp_path, callbacks=callbacks, before=lambda _, model: models.append(model), **options)
    assert [path.stem for path in tmp_path.glob("*.copied")] == ["layers.0.bias"]


WRITES = {
    "through data": lambda weight: weight.data.view(-1).mul_(0.5),
    "through numpy": lambda weight: weight.detach().numpy().__imul__(0.5),
    "into out": lambda weight: torch.mul(weight.data, 0.5, out=weight.data),
    "for each": lambda weight: torch._foreach_mul_([weight], 0.5),
    "of other memory": lambda weight: setattr(weight, "data", weight.data * 0.5),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_write_in_an_end_hook_that_runs_again_is_made_once(tmp_path, name):
    def train(folder, once):
        def hook(trainer, module):
            WRITES[name](module.layers[0].weight)
            if trainer.global_rank == 1 and once:
                once.kill()

        options = {"max_epochs": 1, "devices": 2, "num_sanity_val_steps": 0, "inference_mode": False}
        return fit(tmp_path / folder, callbacks=[LambdaCallback(on_validation_epoch_end=hook)], **options)

    faulty = train("faulty", Once(tmp_path))
    assert faulty.events("lost") and verdict(faulty) is None
    assert_bit_equal(faulty, train("healthy", None))


def test_an_end_hook_may_call_a_compiled_function(tmp_path):
    def hook(trainer, module):
        module.log(
            "compiled", torch.compile(lambda x: (x @ x.T).relu_().sum(), backend="eager", fullgraph=True)(torch.eye(2))
        )

    ours = fit(tmp_path, callbacks=[LambdaCallback(on_validation_epoch_end=hook)], max_epochs=1, devices=1)
    assert ours.metrics["compiled"] == 2
