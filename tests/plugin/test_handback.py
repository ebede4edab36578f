"""After a call, the caller has what ddp's rank 0 would. The oracle is one device, whose caller trains itself."""

import copy
import signal
import threading
import time
import warnings
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint, OnExceptionCheckpoint, RichProgressBar, Timer
from lightning.pytorch.loggers import CSVLogger
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_ft import Fault, FaultInjector, ReplicaFailed
from lightning_ft.ipc import parcel
from lightning_ft.ipc.messages import Claim, Result
from lightning_ft.supervisor.worker_pool import WorkerPool
from tests.harness import Net, Once, Points, assert_bit_equal, fit, make_trainer
from tests.plugin.oracles import Plain, loader

SHORT = {"max_epochs": 1, "devices": 2}


class Scaler:
    def __init__(self):
        self.mean, self.history = None, []


class Data(LightningDataModule):
    def __init__(self):
        super().__init__()
        self.points, self.scaler = Points(), Scaler()
        self.counts, self.totals, self.generator = np.zeros(3), torch.zeros(2), np.random.default_rng(0)
        self.many, self.doomed, self.buffer = list(range(300_000)), 1, bytearray(2)

    def setup(self, stage):
        self.scaler.mean = self.points.inputs.mean(0)
        self.scaler.history.append(stage.value)
        self._split = Subset(self.points, range(48))
        self._alias = self.scaler.mean[:2]
        self.counts += 1
        self.totals.data[1] = self.generator.random()
        self.many[-1] = -1
        self.buffer[0] = 7
        del self.doomed

    def train_dataloader(self):
        return DataLoader(self._split, batch_size=4)

    val_dataloader = train_dataloader


def test_what_setup_has_done_arrives_in_the_callers_own_objects(tmp_path):
    ours, oracle = Data(), Data()
    held = ours.scaler, ours.scaler.history, ours.counts, ours.totals, ours.generator, ours.many
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Cannot send")
        run = fit(tmp_path, datamodule=ours, callbacks=[RichProgressBar(), Timer()], enable_progress_bar=True, **SHORT)
    fit(tmp_path, datamodule=oracle, strategy="auto", devices=1, max_epochs=1)
    scaler, history, counts, totals, generator, many = held
    assert scaler is ours.scaler and torch.equal(scaler.mean, oracle.scaler.mean) and history == ["fit"]
    assert counts.tolist() == [1] * 3 and torch.equal(totals, oracle.totals) and many == oracle.many
    assert generator.random() == oracle.generator.random() and ours.buffer == oracle.buffer
    assert ours._split.dataset is ours.points and ours._alias.data_ptr() == scaler.mean.data_ptr()
    assert run.trainer.train_dataloader.dataset is ours._split and not hasattr(ours, "doomed")


def test_the_trainers_public_attributes_are_those_of_one_device(tmp_path):
    class Full(Net):
        test_step = Net.validation_step

        def predict_step(self, batch):
            return self(batch[0])

        def on_train_epoch_end(self):
            self.trainer.limit_test_batches, self.trainer.fit_loop.max_epochs, self.trainer.note = 2, 1, "set"

    names = "val_check_batch num_training_batches num_val_batches num_test_batches num_predict_batches max_epochs "
    names += "limit_test_batches note is_last_batch current_epoch global_step estimated_stepping_batches state"
    loaders = "train_dataloader val_dataloaders test_dataloaders predict_dataloaders"

    def seen(strategy):
        run = fit(tmp_path, Full, strategy=strategy, devices=1)
        trainer = run.trainer
        for call in (lambda *_: None, trainer.test, trainer.predict):
            call(run.model, loader())
            lengths = [len(getattr(trainer, name) or ()) for name in loaders.split()]
            yield (
                {
                    name: getattr(trainer, name)
                    for name in names.split()
                    if call.__name__ == "<lambda>" or "estim" not in name
                },
                lengths,
            )

    for ours, oracle in zip(seen(None), seen("auto"), strict=True):
        assert ours == oracle


def test_a_private_list_of_predictions_and_a_parametrized_layer_come_back(tmp_path):
    class Collects(Callback):
        def __init__(self):
            self._result, self._sizes = [], Counter()

        def setup(self, trainer, module, stage):
            nn.utils.parametrizations.weight_norm(module.head)
            module.middle = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8).double())

        def on_predict_batch_end(self, trainer, module, outputs, *args):
            self._result.append(outputs)
            self._sizes[len(outputs)] += 1

    model, collects, inputs = Plain(), Collects(), Points(8).inputs.double()
    trainer = make_trainer(tmp_path, devices=1, callbacks=[collects])
    trainer.predict(model, DataLoader(inputs, batch_size=4), return_predictions=False)
    torch.testing.assert_close(torch.cat(collects._result), model.eval()(inputs))
    assert collects._sizes == {4: 2} and nn.utils.parametrize.is_parametrized(model.head)


def test_a_memory_map_comes_back_as_one(tmp_path):
    np.arange(100.0).tofile(tmp_path / "numbers")

    def open_map(trainer, module, stage):
        module.numbers = np.memmap(tmp_path / "numbers", dtype=float, mode="r", offset=80)[10::2]

    numbers = fit(tmp_path, callbacks=[LambdaCallback(setup=open_map)], max_steps=1, **SHORT).model.numbers
    assert numbers.filename == tmp_path / "numbers" and numbers.tolist() == list(range(20, 100, 2))


class BreaksOnArrival:
    def __setstate__(self, state):
        raise OSError("its server is gone")


def test_what_cannot_come_back_is_named_and_costs_nothing_else(tmp_path):
    class Guarded(Net):
        _is_ready = False

        def setup(self, stage):
            if not self._is_ready:
                self._lock, self.client, self._is_ready, self._stage = threading.Lock(), BreaksOnArrival(), True, stage
                self.client.port = 1

        def on_train_batch_end(self, *_):
            assert not self._lock.locked()

    with pytest.warns(UserWarning, match=r"model\._lock \(cannot pickle.*model\.client .*is gone"):
        run = fit(tmp_path, Guarded, **SHORT)
    assert run.model._is_ready and run.model._stage == "fit" and not hasattr(run.model, "_lock")
    assert_bit_equal(run, fit(tmp_path, **SHORT))
    with pytest.warns(UserWarning, match="Cannot send"):
        assert fit(tmp_path, lambda: run.model, **SHORT).trainer.global_step == 6


def test_a_shallow_copy_of_a_layer_costs_no_parameter(tmp_path):
    def with_a_view():
        model = Net()
        model.views = [copy.copy(model.layers[0])]
        return model

    assert_bit_equal(fit(tmp_path, with_a_view, **SHORT), fit(tmp_path, **SHORT))


class SlowToPickle:
    def __reduce__(self):
        time.sleep(0.1)
        return bytes, (bytes(100_000),)


def test_a_long_hand_back_is_no_stall_and_a_huge_attribute_is_named(tmp_path, monkeypatch):
    def load(trainer, module):
        module.slow, module.huge = [SlowToPickle() for _ in range(15)], bytes(3_000_000)

    monkeypatch.setattr(parcel, "_MOST_PICKLED_BYTES", 2 << 20)
    with pytest.warns(UserWarning, match=r"trainer: model\.huge \(it has over 2 MB"):
        run = fit(tmp_path, callbacks=[LambdaCallback(on_train_end=load)], strategy={"stall_timeout": 1.0}, **SHORT)
    assert len(run.model.slow) == 15 and not run.events("lost")


@pytest.mark.parametrize("moment", ["in a step", "in the hand-back"])
def test_ctrl_c_leaves_a_checkpoint_of_the_last_step(tmp_path, monkeypatch, moment):
    once, handle = Once(tmp_path), WorkerPool._handle

    def press(pool, slot, process, message):
        if isinstance(message, Result if moment == "in the hand-back" else Claim) and once():
            raise KeyboardInterrupt
        handle(pool, slot, process, message)

    def ask(trainer, *_):
        if moment == "in a step" and (trainer.global_step, trainer.global_rank) == (3, 0):
            trainer.strategy._claim("Ctrl-C", 3)

    monkeypatch.setattr(WorkerPool, "_handle", press)
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Lightning would leave SIGINT ignored.
    callbacks = [OnExceptionCheckpoint(tmp_path / "saved"), LambdaCallback(on_train_batch_start=ask)]
    with pytest.raises(SystemExit):
        fit(tmp_path, callbacks=callbacks, enable_checkpointing=True, **SHORT)
    assert torch.load(tmp_path / "saved/on_exception.ckpt")["global_step"] == (3 if moment == "in a step" else 6)


class Shard(IterableDataset):
    def __init__(self, rank):
        self.rank = rank

    def __iter__(self):
        return iter(torch.arange(self.rank, 16, 2.0))


def test_a_guarded_setup_makes_each_ranks_own_shard_again_in_a_later_call(tmp_path):
    class Sums(Net):
        shard = None

        def setup(self, stage):
            if self.shard is None:
                self.shard = Shard(self.global_rank)
            if stage == "fit":
                self.fitted_by = self.global_rank

        def test_dataloader(self):
            return DataLoader(self.shard)

        def test_step(self, batch):
            self.log("sum", batch.sum() + self.fitted_by, reduce_fx="sum", sync_dist=True)

    run = fit(tmp_path, Sums, max_steps=1, **SHORT)
    assert [run.trainer.test(run.model, verbose=False) for _ in range(2)] == [[{"sum": 120}]] * 2
    assert run.model.shard.rank == 0


SCALE = 1


def test_an_order_a_loggers_own_list_and_a_functions_globals_come_back(tmp_path, monkeypatch):
    class Keeps(CSVLogger):
        def log_metrics(self, metrics, step=None):
            self.steps = [*getattr(self, "steps", []), step]

    def hook(trainer, module):
        module.recent.move_to_end("a")
        module.scaled = lambda: SCALE

    def before(trainer, model):
        model.recent = OrderedDict(a=1, b=2)

    options = {"logger": Keeps(tmp_path), "log_every_n_steps": 1, "max_steps": 2, "val": False}
    run = fit(tmp_path, callbacks=[LambdaCallback(on_train_end=hook)], before=before, **options, **SHORT)
    monkeypatch.setitem(globals(), "SCALE", 5)
    assert list(run.model.recent) == ["b", "a"] and run.model.scaled() == 5 and run.trainer.logger.steps[:2] == [0, 1]


def test_a_timer_counts_its_time_once(tmp_path):
    timer = Timer()
    fit(tmp_path, callbacks=[timer], **SHORT)
    assert timer.time_elapsed() == timer.end_time() - timer.start_time() > 0


def raising(ranks, step=4):
    def hook(trainer, *_):
        if trainer.global_step == step and trainer.global_rank in ranks:
            raise ValueError("a bug")

    return LambdaCallback(on_train_batch_start=hook)


@pytest.mark.parametrize(("ranks", "policy"), [([0, 1], "auto"), ([1], "wait")], ids=["in all", "in a follower"])
@pytest.mark.parametrize(
    "saver", [OnExceptionCheckpoint, lambda folder: ModelCheckpoint(folder, save_on_exception=True)]
)
def test_a_checkpoint_on_an_exception_has_the_last_step(tmp_path, saver, ranks, policy):
    options = {"enable_checkpointing": True, "strategy": {"batch_policy": policy}}
    with pytest.raises(ReplicaFailed, match="a bug"):
        fit(tmp_path, callbacks=[saver(tmp_path / "saved"), raising(ranks)], val=False, **options, **SHORT)
    (checkpoint,) = (torch.load(path) for path in (tmp_path / "saved").iterdir())
    reference = fit(tmp_path / "reference", max_steps=4, val=False, **SHORT)
    assert checkpoint["global_step"] == 4
    assert all(torch.equal(checkpoint["state_dict"][name], p) for name, p in reference.model.named_parameters())
    states = checkpoint["optimizer_states"][0]["state"], reference.trainer.optimizers[0].state_dict()["state"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_an_exception_that_the_run_survives_calls_no_hook(tmp_path):
    callbacks = [OnExceptionCheckpoint(tmp_path / "saved"), FaultInjector([Fault(0, 2, "raise")])]
    assert fit(tmp_path, callbacks=callbacks, enable_checkpointing=True, **SHORT).events("lost")
    assert not (tmp_path / "saved").exists()


def test_no_checkpoint_of_the_first_weights_is_written_when_all_state_is_lost(tmp_path, capfd):
    once = Once(tmp_path)
    killer = LambdaCallback(on_train_batch_start=lambda trainer, *_: trainer.global_step == 2 and once.kill())
    with pytest.raises(ReplicaFailed, match="Every replica was lost"):
        fit(
            tmp_path,
            callbacks=[OnExceptionCheckpoint(tmp_path / "saved"), killer],
            enable_checkpointing=True,
            devices=1,
        )
    assert not (tmp_path / "saved").exists() and "lacks the replicas' state" in capfd.readouterr().err
