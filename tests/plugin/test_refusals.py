"""What cannot be run correctly is refused before the first update, with the way round."""

from contextlib import nullcontext

import pytest
import torch
from lightning.pytorch import Callback, callbacks
from torch import nn

from lightning_ft import FaultTolerantStrategy
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.launch.refusals import check_devices
from tests.plugin.oracles import Plain, loader, run


def with_layer(layer):
    def make_model():
        model = Plain()
        model.extra = layer()
        return model

    return {"make_model": make_model}


def with_optimizer(optimizer):
    return {"make_model": type("Model", (Plain,), {"configure_optimizers": optimizer})}


def zero_redundancy(module):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    return ZeroRedundancyOptimizer(module.parameters(), torch.optim.Adam)


class CallsTwice(torch.optim.SGD):
    def step(self, closure):
        closure()
        return super().step(closure)


class TakesTheIterator(Plain):
    def training_step(self, dataloader_iter):
        return super().training_step(*next(dataloader_iter)[:2])


class NoUpdate(Callback):
    def on_train_batch_end(self, trainer, *args):
        assert trainer.global_step == 0


CASES = {
    "sparse": (with_layer(lambda: nn.Embedding(2, 2, sparse=True)), "sparse=False"),
    "lazy": (with_layer(lambda: nn.LazyLinear(2)), "Run one forward pass before fit"),
    "LBFGS": (with_optimizer(lambda m: torch.optim.LBFGS(m.parameters())), "needs only the gradient"),
    "ZeroRedundancyOptimizer": (with_optimizer(zero_redundancy), "Use the optimizer that it wraps"),
    "CallsTwice": (with_optimizer(lambda m: CallsTwice(m.parameters())), "Use manual optimisation"),
    "not a parameter": (with_optimizer(lambda m: torch.optim.SGD([nn.Parameter(torch.ones(1))])), "Register it"),
    "dataloader_iter": ({"make_model": TakesTheIterator}, "Take `batch`"),
    "is None": ({"train": loader(collate_fn=lambda samples: None)}, "have the loader yield a batch"),
    "BatchSizeFinder": ({"callbacks": [callbacks.BatchSizeFinder()]}, "on one device beforehand"),
    "LearningRateFinder": ({"callbacks": [callbacks.LearningRateFinder()]}, "on one device beforehand"),
}


@pytest.mark.parametrize("subject", CASES)
def test_it_is_refused_with_the_way_round(tmp_path, monkeypatch, subject):
    monkeypatch.chdir(tmp_path)
    options, way_round = CASES[subject]
    with pytest.raises(ConfigurationError, match=f"{subject}.*{way_round}"):
        run(tmp_path, lambda: {"make_model": Plain, "enable_checkpointing": True} | options, NoUpdate())


@pytest.mark.parametrize(
    ("devices", "backend", "complaint"),
    [
        (["mps"], None, "does not run on mps"),
        (["cpu", "cpu"], "nccl", "needs CUDA devices"),
        (["cuda:0", "cuda:0"], None, "a GPU for each replica"),
        (["cuda:0", "cuda:0"], "gloo", None),
    ],
)
def test_devices_and_backends_that_do_not_go_together(devices, backend, complaint):
    arguments = list(map(torch.device, devices)), FaultTolerantStrategy(process_group_backend=backend)._settings
    with pytest.raises(ConfigurationError, match=complaint) if complaint else nullcontext():
        check_devices(*arguments)
