"""`predict` returns what a single process would, and writers see every sample."""

import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from tests.harness import KillIn, Net, Points, fit, make_trainer, read_events


class Predictor(Net):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return {"logits": self(batch[0]), "indices": batch[2]}


class Whole(IterableDataset):
    def __iter__(self):
        return iter(Points(17))


def loaders():
    return [DataLoader(Points(25), batch_size=4), DataLoader(Points(1)), DataLoader(Whole(), batch_size=3)]


def kills(root):
    return [KillIn(root, 0, hook="on_predict_batch_end"), KillIn(root, 2, hook="on_predict_epoch_end")]


def lost(root):
    return sorted(event["replica"] for event in read_events(root, "lost"))


@pytest.mark.parametrize(("faulty", "limit"), [(False, None), (True, None), (True, 4)])
def test_predict_after_fit_equals_a_single_process(tmp_path, faulty, limit):
    callbacks = kills(tmp_path) if faulty else []
    run = fit(tmp_path, Predictor, val=False, max_epochs=1, callbacks=callbacks, limit_predict_batches=limit)
    predictions = run.trainer.predict(run.model, loaders())
    single = make_trainer(tmp_path, strategy="auto", devices=1, limit_predict_batches=limit)
    torch.testing.assert_close(predictions, single.predict(run.model, loaders()), rtol=0, atol=0)
    assert lost(tmp_path) == ([0, 2] if faulty else [])


@pytest.mark.parametrize("order", ["own sampler", "own generator"])
def test_predict_with_an_order_of_the_users(tmp_path, order):
    options = {"shuffle": True, "generator": torch.Generator().manual_seed(0)}
    if order == "own sampler":
        options = {"sampler": DistributedSampler(range(25), num_replicas=3, rank=0)}
    trainer = make_trainer(tmp_path, callbacks=kills(tmp_path))
    predictions = trainer.predict(Predictor(), DataLoader(Points(25), batch_size=4, **options))
    assert sorted(torch.cat([batch["indices"] for batch in predictions]).tolist()) == list(range(25))
    assert lost(tmp_path) == [0, 2]


class Writer(BasePredictionWriter):
    def write_on_batch_end(self, trainer, module, prediction, batch_indices, batch, batch_idx, dataloader_idx):
        torch.save((prediction["indices"].tolist(), batch_indices), f"{trainer.default_root_dir}/batch{batch_idx}.pt")

    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        predicted = torch.cat([prediction["indices"] for prediction in predictions]).tolist()
        announced = [index for batch in batch_indices[0] for index in batch]
        torch.save((predicted, announced), f"{trainer.default_root_dir}/rank{module.global_rank}.pt")


@pytest.mark.parametrize("faulty", [False, True])
def test_prediction_writer(tmp_path, faulty):
    trainer = make_trainer(tmp_path, callbacks=[*(kills(tmp_path) if faulty else []), Writer("batch_and_epoch")])
    assert trainer.predict(Predictor(), loaders()[0], return_predictions=False) is None
    for pattern in ("batch*.pt", "rank*.pt"):
        files = [torch.load(file) for file in tmp_path.glob(pattern)]
        assert all(predicted == announced for predicted, announced in files)
        assert sorted(index for predicted, _ in files for index in predicted) == list(range(25))
    assert lost(tmp_path) == ([0, 2] if faulty else [])
