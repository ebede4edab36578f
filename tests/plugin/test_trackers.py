"""W&B and MLflow keep one run through every leader. Both stay offline."""

import json

import psutil
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from lightning_ft import Fault, FaultInjector
from tests.harness import AwaitReplacements, KillIn, Net, fit, is_the_users
from tests.plugin.trackers import wandb_records, wandb_settings


class Tuned(Net):
    def __init__(self, dropout=0.0):
        super().__init__(dropout)
        self.save_hyperparameters()


def faults(root):
    """The leader in set-up, a follower, and the second leader."""
    return [KillIn(root, 0, 0, "setup"), KillIn(root, 2, 3), KillIn(root, 1, 7), AwaitReplacements(1, 4)]


def test_wandb_keeps_one_run(tmp_path, wandb):
    def logged(root, **options):
        root.mkdir()
        logger = WandbLogger(save_dir=root, settings=wandb_settings())
        run = fit(root, Tuned, logger=logger, log_every_n_steps=1, **options)
        logger.log_metrics({"after_fit": 1.0}, step=12)
        run_id = logger.version
        wandb.finish()
        (file,) = root.glob("wandb/offline-run-*/*.wandb")
        assert file.name == f"run-{run_id}.wandb"
        records = list(wandb_records(file))
        rows = [{i.key or i.nested_key[0]: json.loads(i.value_json) for i in r.history.item} for r in records]
        assert "dropout" in {item.key for record in records for item in record.config.update}
        keys = {(row["trainer/global_step"], key) for row in rows for key in row if not key.startswith("_")}
        return run, {(step, key) for step, key in keys if is_the_users(key)}

    _, expected = logged(tmp_path / "alone", strategy="auto", devices=1, accumulate_grad_batches=6)
    assert (11, "val_loss") in expected
    assert logged(tmp_path / "unharmed")[1] == expected
    run, rows = logged(tmp_path / "harmed", callbacks=faults(tmp_path))
    assert len(run.events("lost")) == 3
    assert rows == expected
    helpers = psutil.Process().children(recursive=True)
    assert sum("wandb" in helper.name() for helper in helpers) == 1
    wandb.teardown()
    assert not [helper for helper in helpers if helper.is_running() and "wandb" in helper.name()]


def test_mlflow_keeps_one_run(tmp_path, mlflow):
    def logged(root, **options):
        logger = MLFlowLogger(tracking_uri=f"file:{root}/store", log_model=True)
        run = fit(root, Tuned, logger=logger, log_every_n_steps=1, enable_checkpointing=True, **options)
        logger.log_metrics({"after_fit": 1.0}, step=12)
        client = logger.experiment
        (stored,) = client.search_runs([logger.experiment_id])
        assert (stored.info.run_id, stored.info.status) == (logger.run_id, "FINISHED")
        assert stored.data.params == {"dropout": "0.0"}
        assert [path.name for path in (root / "store").glob("**/artifacts/**/*.ckpt")] == ["epoch=2-step=12.ckpt"]
        history = [point for key in stored.data.metrics for point in client.get_metric_history(logger.run_id, key)]
        return run, {(point.step, point.key) for point in history if is_the_users(point.key)}

    _, expected = logged(tmp_path / "alone", strategy="auto", devices=1, accumulate_grad_batches=6)
    assert logged(tmp_path / "unharmed")[1] == expected
    # The last leader has saved no checkpoint itself, and still uploads the one that there is.
    killer = KillIn(tmp_path, 1, 12, "teardown")
    callbacks = [FaultInjector([Fault(0, 1, "leave"), Fault(2, 4)]), AwaitReplacements(3, 6), killer]
    run, rows = logged(tmp_path / "harmed", callbacks=callbacks)
    assert killer.once.fired
    assert len({(view["leader"], view["incarnation"]) for view in run.events("view")}) == 3
    assert rows == expected
