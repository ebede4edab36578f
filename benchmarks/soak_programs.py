"""What the soak trains: a program whose steps can be taken over, one that waits for replacements, and a sharded one."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from examples.mingpt.data import TextData
from examples.mingpt.model import GPT

_FEATURES, _WIDTH, _BATCH_SIZE = 16, 32, 8
_BATCHES_IN_AN_EPOCH = 70
"""No multiple of the steps between validations, so that those fall in mid-epoch too."""

Program = tuple[LightningModule, LightningDataModule]


def mingpt(text: str | None) -> Program:
    data = TextData(text, block_size=16, max_val_chars=1024)
    shape: dict[str, Any] = {"block_size": 16, "n_layer": 1, "n_head": 2, "n_embd": 32, "dropout": 0.05}
    return GPT(len(data.alphabet), learning_rate=5e-3, weight_decay=0.1, warmup_steps=10, **shape), data


def contrastive(text: str | None) -> Program:
    return _Contrastive(), _Streamed()


def sharded(text: str | None) -> Program:
    return _Sharded(), _Labelled()


PROGRAMS: dict[str, Callable[[str | None], Program]] = {"mingpt": mingpt, "contrastive": contrastive}
"""Those whose replicas are single processes."""


class _Stream(IterableDataset[Tensor]):
    """Shards itself by rank, and has neither a length nor a state."""

    def __iter__(self) -> Iterator[Tensor]:
        generator = torch.Generator().manual_seed(distributed.get_rank())
        for _ in range(_BATCHES_IN_AN_EPOCH * _BATCH_SIZE):
            yield torch.randn(_FEATURES, generator=generator)


class _Streamed(LightningDataModule):
    def train_dataloader(self) -> DataLoader[Tensor]:
        return DataLoader(_Stream(), batch_size=_BATCH_SIZE)

    def val_dataloader(self) -> DataLoader[Tensor]:
        samples: Any = torch.randn(8 * _BATCH_SIZE, _FEATURES, generator=torch.Generator().manual_seed(100))
        return DataLoader(samples, batch_size=_BATCH_SIZE)


class _Contrastive(LightningModule):
    """Each rank matches its momentum teacher's views with the student's from all ranks."""

    def __init__(self) -> None:
        super().__init__()
        self.student = nn.Sequential(nn.Linear(_FEATURES, _WIDTH), nn.Tanh(), nn.Linear(_WIDTH, _WIDTH))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def training_step(self, batch: Tensor) -> Tensor:
        with torch.no_grad():
            for teachers, students in zip(self.teacher.parameters(), self.student.parameters(), strict=True):
                teachers.lerp_(students, 0.05)
        own = functional.normalize(self.student(batch + 0.3 * torch.randn_like(batch)))
        everyones = torch.cat(all_gather(own))
        matches = torch.arange(len(batch)) + distributed.get_rank() * len(batch)
        return functional.cross_entropy(functional.normalize(self.teacher(batch)) @ everyones.T / 0.2, matches)

    def validation_step(self, batch: Tensor) -> None:
        self.log("distance", functional.mse_loss(self.student(batch), self.teacher(batch)), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.student.parameters(), lr=3e-3)


class _Labelled(LightningDataModule):
    def train_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self._samples(4 * _BATCHES_IN_AN_EPOCH * _BATCH_SIZE), batch_size=_BATCH_SIZE, shuffle=True)

    def val_dataloader(self) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(self._samples(8 * _BATCH_SIZE), batch_size=_BATCH_SIZE)

    @staticmethod
    def _samples(count: int) -> TensorDataset:
        features = torch.randn(count, _FEATURES, generator=torch.Generator().manual_seed(count))
        return TensorDataset(features, features.argmax(1))


class _Sharded(LightningModule):
    """Under FSDP2. An odd width makes the shards uneven."""

    def __init__(self) -> None:
        super().__init__()
        width = _WIDTH + 1
        self.layers = nn.Sequential(
            nn.Linear(_FEATURES, width), nn.Tanh(), nn.Dropout(0.1), nn.Linear(width, _FEATURES)
        )

    def configure_model(self) -> None:
        mesh: Any = self.device_mesh
        for part in (self.layers[0], self.layers):
            fully_shard(part, mesh=mesh["data_parallel"])

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return functional.cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch: list[Tensor]) -> None:
        self.log("loss", self.training_step(batch), sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=3e-3)
