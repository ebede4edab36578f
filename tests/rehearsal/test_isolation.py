"""A rehearsal leaves all that is the user's alone, and computes what the real run would."""

import pickle
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger, Logger, MLFlowLogger, TensorBoardLogger, WandbLogger
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, Snapshot
from lightning_ft.plugin.rehearsal.loggers import StandIn
from tests.harness import Net, Points, fit
from tests.ports import reserve_port


class Diary(Logger):
    name, version = "diary", 0

    def __init__(self, path):
        self.experiment = open(path, "w")  # noqa: SIM115

    def log_metrics(self, metrics, step=None):
        print(metrics, file=self.experiment, flush=True)

    def log_hyperparams(self, params):
        pass


class Busybody(Callback):
    def __init__(self, root):
        self.root = root

    def on_train_epoch_end(self, trainer, module):
        trainer.save_checkpoint(self.root / "own.ckpt")
        Path(trainer.log_dir, "sample.txt").write_text("sample")
        if trainer.is_global_zero:
            _, board, wandb, mlflow, diary = trainer.loggers
            board.experiment.add_scalar("x", 1.0)
            wandb.experiment.log({"x": 1.0})
            mlflow.experiment.log_metric(mlflow.run_id, "x", 1.0)
            assert isinstance(diary, Diary) and diary.experiment.write("x")

    def on_train_start(self, trainer, module):
        assert (trainer.max_epochs, trainer.estimated_stepping_batches) == (3, 18)

    def on_train_end(self, trainer, module):
        (self.root / "uploaded").touch()


def contents(root):
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in [root, *root.rglob("*")]}


def test_a_resumed_run_with_everything(tmp_path, rehearse, monkeypatch):
    for name in ("wandb", "mlflow", "tensorboard", "torch.utils.tensorboard"):
        pytest.importorskip(name)
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    root, port = tmp_path / "run", reserve_port()

    def train(loggers, callbacks, **options):
        keepers = [Snapshot(root / "s", every_n_steps=2, keep=1), ModelCheckpoint(save_last=True)]
        options |= {"logger": [CSVLogger(root, version="v"), *loggers], "callbacks": keepers + callbacks}
        fit(root, devices=2, enable_checkpointing=True, log_every_n_steps=1, **options)

    def program():
        board, wandb = TensorBoardLogger(root), WandbLogger(save_dir=root, offline=True)
        loggers = [board, wandb, MLFlowLogger(save_dir=str(root / "mlruns")), Diary(root / "diary.txt")]
        for logger in loggers:
            logger.log_hyperparams({"before": "fit"})
        callbacks = [Busybody(root), FaultInjector([Fault(0, 7), Fault(1, 7)])]
        strategy = {"coordinator": f"tcp://127.0.0.1:{port}/nobody-serves-it"}
        train(loggers, callbacks, ckpt_path="last", strategy=strategy, min_epochs=3)
        (root / "after").touch()

    train([], [], max_epochs=1)
    monkeypatch.chdir(root)
    before = contents(root)
    status, said = rehearse(program, steps=30)
    assert status == 0 and "from 6 to 18" in said and said.count("killed by SIGKILL") == 2, said
    assert contents(root) == before


class TwoOptimizers(Net):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            optimizer.zero_grad()
            # The same on every replica, so that no policy has anything to lose.
            self.manual_backward(self.ledger.sub(1).square().sum())
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([self.ledger], lr=0.1, momentum=0.5) for _ in range(2)]

    on_before_optimizer_step = LightningModule.on_before_optimizer_step


def test_a_step_is_a_commit_and_workers_leave_nothing(tmp_path, rehearse):
    def program():
        loader = DataLoader(Points(), batch_size=4, num_workers=1)
        options = {"accumulate_grad_batches": 1, "gradient_clip_val": None}
        fit(tmp_path, lambda: TwoOptimizers().eval(), train=loader, val=False, devices=2, **options)

    status, said = rehearse(program)
    assert status == 0 and "from 0 to 16" in said, said


def test_a_stand_in_reaches_a_spawned_replica():
    logger = pickle.loads(pickle.dumps(StandIn(Diary, "folder")))
    assert type(logger) is StandIn and isinstance(logger, Diary) and logger.log_dir == "folder"
    with logger.experiment["loss"].context() as context:
        context.append(1)
