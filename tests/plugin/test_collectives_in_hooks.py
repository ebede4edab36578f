"""`all_gather`, `broadcast`, `reduce` and `barrier` among the live members."""

import os

import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, FaultToleranceError
from tests.harness import AwaitReplacements, KillIn, Net, Points, fit, make_trainer, read_events


class Talks(Net):
    def setup(self, stage):
        self.founder = self.trainer.strategy.broadcast(os.getpid())

    def on_train_epoch_start(self):
        self.token = self.trainer.strategy.broadcast(os.getpid())

    def on_train_batch_end(self, *args):
        self.trainer.strategy.barrier()
        for value in (self.founder, self.token):
            assert self.all_gather(value).unique().tolist() == [value]

    def on_train_epoch_end(self):
        strategy, rank = self.trainer.strategy, torch.tensor(float(self.global_rank))
        gathered = self.all_gather({"rank": rank, "rows": [rank.expand(2), 1], "name": "text"})
        assert gathered["name"] == "text"
        values = {
            "ranks": gathered["rank"] @ torch.arange(len(gathered["rank"])).float(),
            "rows": gathered["rows"][0].shape[0] * 10 + gathered["rows"][0].shape[1],
            "ones": gathered["rows"][1].sum(),
            "by_leader": strategy.broadcast(4 if self.trainer.is_global_zero else None),
            "by_rank": strategy.broadcast(5 if self.global_rank == 0 else None) or -1,
            **{op: strategy.reduce(rank.clone(), reduce_op=op) for op in ("sum", "mean", "max")},
        }
        self.log_dict({f"said_{key}": float(value) for key, value in values.items()})


def said(run):
    return {key: value for key, value in run.metrics.items() if key.startswith("said_")}


def test_collectives_equal_ddps_and_joiners_hear_earlier_broadcasts(tmp_path):
    expected = said(fit(tmp_path / "ddp", Talks, val=False, strategy="ddp_fork"))
    assert said(fit(tmp_path / "healthy", Talks, val=False)) == expected
    callbacks = [FaultInjector([Fault(0, 1), Fault(2, 5)]), AwaitReplacements(2, 6)]
    run = fit(tmp_path, Talks, val=False, callbacks=callbacks)
    assert said(run) == expected
    assert len(run.events("healed")) == 2


def test_collectives_cover_the_live_members(tmp_path):
    callbacks = [KillIn(tmp_path, 0, 4, "on_train_epoch_end")]
    run = fit(
        tmp_path, Talks, val=False, callbacks=callbacks, strategy={"max_respawns": 0, "replacement_timeout": 0.01}
    )
    assert [said(run)[f"said_{key}"] for key in ("rows", "sum", "mean", "by_leader")] == [22, 3, 1.5, 4]
    assert len(run.events("lost")) == 1
    assert "in on_train_epoch_end lacks the part of rank 0" in run.events("verdict")[0]["cause"]


def test_a_collective_of_one_rank_is_an_error(tmp_path):
    class Lonely(Callback):
        def on_train_epoch_end(self, trainer, module):
            if trainer.is_global_zero:
                module.all_gather(1)

    with pytest.raises(FaultToleranceError, match="all_gather in on_train_epoch_end"):
        fit(tmp_path, val=False, callbacks=[Lonely()])


def test_a_gather_too_late_to_repeat_says_what_it_lacks(tmp_path, capfd):
    class Late(Net):
        def on_validation_end(self):
            self.all_gather(1)

    trainer = make_trainer(tmp_path, callbacks=[KillIn(tmp_path, 1, hook="on_validation_end")])
    trainer.validate(Late(), DataLoader(Points(6)), verbose=False)
    assert "all_gather in on_validation_end lacks what the lost replicas [1] had collected" in capfd.readouterr().err
    assert len(read_events(tmp_path, "lost")) == 1
