"""What cannot work is refused before the first step, with the reason."""

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint, OnExceptionCheckpoint, StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, DistributedSampler

from lightning_ft import ConfigurationError, FaultTolerantModelParallelStrategy, InitMismatch
from tests.harness import Net, Points, read_events
from tests.sharding.programs import FSDP, TENSOR, Sharded, fit
from tests.sharding.test_kills import Stream


class OverTheWorld(Sharded):
    def configure_model(self):
        fully_shard(self.layers, mesh=init_device_mesh("cpu", (self.trainer.world_size,)))


class HalfSharded(Sharded):
    def configure_model(self):
        fully_shard(self.layers.blocks[0], mesh=self.device_mesh["data_parallel"])


class SeededByRank(Sharded):
    def configure_model(self):
        torch.manual_seed(self.global_rank)
        self.layers.head.reset_parameters()
        super().configure_model()


class SampledByTheMesh(Sharded):
    def train_dataloader(self):
        mesh = self.device_mesh["data_parallel"]
        return DataLoader(Points(), 4, sampler=DistributedSampler(Points(), mesh.size(), mesh.get_local_rank()))


class StreamedByTheMesh(Sharded):
    def train_dataloader(self):
        mesh = self.device_mesh["data_parallel"]
        return DataLoader(Stream(mesh.get_local_rank(), mesh.size()), 4)


REFUSED = {
    r"replicas of 2 workers, which does not divide devices \* num_nodes = 3": {"devices": 3},
    "Pass both: 'auto' stands": {"strategy": FaultTolerantModelParallelStrategy(2)},
    "min_replicas=3 is more than the run's 2 replicas": {"strategy": {"min_replicas": 3}},
    "initial_replicas=3 is more than the run's 2 replicas": {"strategy": {"initial_replicas": 3}},
    "verify_every does not work": {"strategy": {"verify_every": 5}},
    "needs a configure_model hook": {"make_model": Net},
    "16-mixed": {"plugins": [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))]},
    "needs the whole model": {"callbacks": [StochasticWeightAveraging(0.1)]},
    "not at memory://": {"callbacks": [ModelCheckpoint("memory://run")], "enable_checkpointing": True},
    "would save on an exception": {"callbacks": [OnExceptionCheckpoint(".")], "enable_checkpointing": True},
    "beyond its own replica": {"make_model": OverTheWorld},
    r"'layers\.first\.weight' is not sharded over": {"make_model": HalfSharded},
    "together read 4 shards": {"make_model": SampledByTheMesh, "data": tuple},
    "same batch.*distributed_sampler_kwargs": {"make_model": StreamedByTheMesh, "data": tuple},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_before_the_first_step(tmp_path, reason):
    with pytest.raises(ConfigurationError, match=reason):
        fit(tmp_path, FSDP, **REFUSED[reason])
    assert not any(event["step"] for event in read_events(tmp_path))


def test_plain_weights_that_differ_between_siblings(tmp_path):
    with pytest.raises(InitMismatch, match=r"not sharded differ between the workers of a replica: layers\.head"):
        fit(tmp_path, TENSOR, make_model=SeededByRank)


@pytest.mark.parametrize("arguments", [{"data_parallel_size": 0}, {"tensor_parallel_size": "2"}, {"min_replicas": 0}])
def test_bad_arguments(arguments):
    with pytest.raises(ConfigurationError, match=next(iter(arguments))):
        FaultTolerantModelParallelStrategy(**arguments)
