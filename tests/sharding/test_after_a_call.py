"""What later calls and `save_checkpoint` make of the weights that a call has left, as the caller changes its module."""

import copy
import gc
import multiprocessing
import os
import signal
import warnings

import pytest
import torch
from lightning.pytorch import Callback, seed_everything
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

from lightning_ft import ConfigurationError, FaultTolerantStrategy, SnapshotError
from lightning_ft.plugin.sharding import saving
from tests.harness import make_trainer
from tests.sharding.programs import FSDP, TENSOR, Sharded, fit, loaders, sharded_trainer, state_in


def fit_briefly(root, make_model, sizes=FSDP, **options):
    return fit(root, sizes, 1, make_model, max_epochs=1, limit_train_batches=2, **options)


def score(trainer, model, **options):
    return trainer.test(model, loaders()[1], verbose=False, **options)[0]["test_loss"]


def folders(root):
    gc.collect()
    return len(list(root.glob("ft_state/*")))


class Remembering(Callback):
    head = None

    def on_train_end(self, trainer, module):
        self.head = module.layers.head.weight.detach().clone()

    def state_dict(self):
        return {"layers.head.weight": self.head}


@pytest.mark.filterwarnings("ignore:Cannot send back")
def test_the_fits_optimizer_outlasts_an_evaluation_of_a_checkpoint_and_no_more_folders_do(tmp_path):
    callbacks = [ModelCheckpoint(tmp_path / "saved"), Remembering()]
    run = fit_briefly(tmp_path, Sharded, callbacks=callbacks, enable_checkpointing=True)
    before, trainer = run.state, run.trainer
    for _ in range(2):
        score(trainer, run.model, ckpt_path="best")
    trainer.save_checkpoint(tmp_path / "after.ckpt")
    torch.testing.assert_close(state_in(tmp_path / "after.ckpt"), before, rtol=0, atol=0)
    reader = saving.open_own(tmp_path / "after.ckpt")
    assert reader.checkpoint()["lr_schedulers"][0]["last_epoch"] == trainer.global_step > 0
    remembered = reader.read_whole(reader.checkpoint()["callbacks"]["Remembering"]["layers.head.weight"]["key"])
    assert torch.equal(remembered, before["model"]["layers.head.weight"])
    assert folders(tmp_path) == 2

    score(trainer, Sharded(), ckpt_path="best")
    trainer.save_checkpoint(tmp_path / "without.ckpt")
    with pytest.raises(SnapshotError, match="state of 0 optimizers"):
        fit(tmp_path, FSDP, 1, ckpt_path=tmp_path / "without.ckpt", limit_train_batches=2)


class Adapted(Sharded):
    """It keeps a layer out of its `state_dict`, makes one in `setup`, and counts its steps."""

    def __init__(self):
        super().__init__(built="meta")
        self.edit, self.heads, self.options, self.steps = None, 8, {"heads": 8}, None

    def setup(self, stage):
        self.scale = nn.Linear(2, 2)
        if stage == "fit":
            self.steps = 0

    def configure_model(self):
        super().configure_model()
        torch.distributed.fsdp.fully_shard(self.scale, mesh=self.device_mesh["data_parallel"])
        self.heads //= 2
        self.options["heads"] //= 2

    def loss_of(self, batch):
        assert self.heads == self.options["heads"] == 4
        return nn.functional.cross_entropy(self.scale(self.layers(batch[0])), batch[1])

    def on_train_batch_end(self, *_):
        self.steps += 1
        self.options["steps"] = self.steps

    def state_dict(self, *args, **kwargs):
        return {name: each for name, each in super().state_dict(*args, **kwargs).items() if "first" not in name}

    def on_save_checkpoint(self, checkpoint):
        if self.edit:
            checkpoint["state_dict"] = self.edit(self, checkpoint["state_dict"])


def test_hooks_and_attributes_of_a_module_that_the_caller_has_only_in_part(tmp_path):
    with pytest.warns(UserWarning, match=r"model\.options \(setup or configure_model changes it in place"):
        run = fit_briefly(tmp_path, Adapted)
    model, trainer, weights = run.model, run.trainer, run.state["model"]
    assert "scale.weight" in weights
    assert "layers.first.weight" not in weights
    loss = run.metrics["val_loss"]
    assert score(trainer, model) == loss
    assert (model.steps, model.heads) == (2, 8)

    model.edit = lambda _, own: {f"my.{name}": each.cpu() for name, each in own.items() if "head" not in name}
    trainer.save_checkpoint(tmp_path / "renamed.ckpt")
    expected = {f"my.{name}": each for name, each in weights.items() if "head" not in name}
    torch.testing.assert_close(state_in(tmp_path / "renamed.ckpt")["model"], expected, rtol=0, atol=0)
    edits = {
        "leaves out scale.weight": lambda self, own: {n: own[n] for n, _ in self.named_parameters() if n in own},
        "calls bfloat16": lambda _, own: {name: each.bfloat16() for name, each in own.items()},
        "without values": lambda self, own: own | {"first": self.layers.first.weight},
    }
    for reason, edit in edits.items():
        model.edit = edit
        with pytest.raises(ConfigurationError, match=reason):
            trainer.save_checkpoint(tmp_path / "refused.ckpt")


class Ones(nn.Linear):
    def reset_parameters(self):
        nn.init.ones_(self.weight)
        nn.init.ones_(self.bias)


def test_weights_on_the_meta_device_go_with_their_layers(tmp_path):
    run = fit_briefly(tmp_path, lambda: Sharded(built="meta"))
    model, trainer, weights = run.model, run.trainer, run.state["model"]
    loss, other = run.metrics["val_loss"], Sharded(built="meta")
    moved, duplicate = copy.deepcopy(model), copy.deepcopy(model)
    other.layers.first = model.layers.first
    moved.layers.blocks = moved.layers.blocks[::-1]
    whole = make_trainer(tmp_path, strategy=FaultTolerantStrategy())
    for refusing, module in ((whole, model), (trainer, other), (trainer, moved)):
        with pytest.raises(ConfigurationError, match="does not have its values"):
            score(refusing, module)

    with torch.device("meta"):
        model.layers.head, model.layers.first = nn.Linear(7, 5), Ones(6, 7)
    trainer.strategy.connect(model)
    with pytest.raises(ConfigurationError, match=r"layers\.first\.bias was changed"):
        trainer.save_checkpoint(tmp_path / "stale.ckpt")
    (tmp_path / "second").mkdir()
    after = fit_briefly(tmp_path / "second", lambda: model).state["model"]
    distance = {name: (after[name] - weights[name]).abs().max() for name in weights if "head" not in name}
    assert {name for name in distance if distance[name] > 0.05} == {"layers.first.weight", "layers.first.bias"}
    assert score(trainer, duplicate) == loss


def test_the_folder_is_probed_at_the_start_and_cleared_of_what_ended_programs_have_left(tmp_path):
    (tmp_path / "ft_state").touch()
    with pytest.raises(ConfigurationError, match="cannot write there"):
        fit_briefly(tmp_path, Sharded)
    (tmp_path / "ft_state").unlink()

    def program(is_killed):
        run = fit_briefly(tmp_path, Sharded)
        if is_killed:
            os.kill(os.getpid(), signal.SIGKILL)
        return run

    for is_killed in (True, False):
        child = multiprocessing.get_context("fork").Process(target=program, args=(is_killed,))
        child.start()
        child.join()
        assert (child.exitcode, folders(tmp_path)) == ((-signal.SIGKILL, 1) if is_killed else (0, 0))


def test_without_a_seed_tensor_parallel_parts_start_apart(tmp_path, monkeypatch):
    seed_everything(0, verbose=False)
    monkeypatch.delenv("PL_GLOBAL_SEED")
    torch.seed()
    trainer = sharded_trainer(tmp_path, TENSOR, 1, max_steps=1, limit_val_batches=0)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        with trainer.init_module(empty_init=True):
            model = Sharded(dropout=0.0)
    trainer.fit(model, loaders()[0])
    trainer.save_checkpoint(tmp_path / "result.ckpt")
    first, second = state_in(tmp_path / "result.ckpt")["model"]["layers.blocks.0.up.weight"].chunk(2)
    assert (first - second).abs().max() > 0.1
