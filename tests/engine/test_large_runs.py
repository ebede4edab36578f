"""Whole runs down the paths that the shared tiny model and three replicas do not take."""

import math
import os

import torch
from lightning.pytorch import Callback

from lightning_ft import Fault, FaultInjector
from lightning_ft.transport.channel import Channel
from tests.harness import AwaitReplacements, Net, assert_bit_equal, fit


class RankDependent(Net):
    def setup(self, stage):
        with torch.no_grad():
            self.layers[0].weight += int(os.environ["RANK"]) % 2


class ComparesWeights(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        weights = module.all_gather(module.layers[0].weight.detach())
        assert weights.eq(weights[0]).all()


def test_with_the_native_reduction_no_replica_has_many_peers(tmp_path, monkeypatch):
    """In the pre-barrier, the initial sync, the steps, or a heal. Slot 7 is three hops from the leader."""
    size, all_gather, log = 12, Channel.all_gather, tmp_path / "peers"

    def counted(channel, payload):
        payloads = all_gather(channel, payload)
        with log.open("a") as file:
            file.write(f"{len(channel.awaited)}\n")
        return payloads

    monkeypatch.setattr(Channel, "all_gather", counted)
    callbacks = [ComparesWeights(), FaultInjector([Fault(7, 1)]), AwaitReplacements(2)]
    options = {"devices": size, "max_epochs": 2, "accumulate_grad_batches": 1, "val": False}
    run = fit(tmp_path, RankDependent, strategy={"reduction": "native"}, callbacks=callbacks, **options)
    assert run.events("init_sync")[0]["to"] == [1, 3, 5, 7, 9, 11]
    assert [event["replica"] for event in run.events("healed")] == [7]
    assert 3 <= max(map(int, log.read_text().split())) <= math.log2(size) + 3


def test_gradients_that_travel_uncopied_survive_a_kill_bit_for_bit(tmp_path):
    def wide():
        return Net(width=50_000)  # the first layer's weights are over 1 MB

    options = {"max_epochs": 1, "val": False}
    run = fit(tmp_path / "faults", wide, callbacks=[FaultInjector([Fault(1, 1)]), AwaitReplacements(2)], **options)
    assert len(run.events("healed")) == 1
    assert_bit_equal(run, fit(tmp_path / "reference", wide, **options))
