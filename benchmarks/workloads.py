"""The models and the data. They are plain torch, so that a peer's restart does not pay for importing Lightning."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import Dataset

from benchmarks.device_like import DeviceLike

_VOCABULARY = 65
_DISTINCT_SAMPLES = 1024
_MOST_FOR_ADAMW = 10_000_000


class Gpt(nn.Module):
    def __init__(self, length: int, *, layers: int, width: int) -> None:
        super().__init__()
        self.characters = nn.Embedding(_VOCABULARY, width)
        self.positions = nn.Embedding(length, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, "gelu", batch_first=True, norm_first=True)
        self.layers = nn.TransformerEncoder(layer, layers, nn.LayerNorm(width), enable_nested_tensor=False)
        self.head = nn.Linear(width, _VOCABULARY, bias=False)
        self.mask = nn.Transformer.generate_square_subsequent_mask(length)

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, length + 1) -> the loss
        mask = self.mask.to(tokens.device, non_blocking=True)
        stream = self.layers(self.characters(tokens[:, :-1]) + self.positions.weight, mask, is_causal=True)
        return F.cross_entropy(self.head(stream).flatten(0, 1), tokens[:, 1:].flatten())


class Mlp(nn.Module):
    def __init__(self, length: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(length, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, tokens: Tensor) -> Tensor:  # (batch, length + 1) -> the loss
        values = tokens / _VOCABULARY
        return F.mse_loss(self.layers(values[:, :-1]), values[:, -1:])


class Sequences(Dataset[Tensor]):
    """Random tokens. Any number of samples takes the same memory, and a batch is loaded in one call."""

    def __init__(self, length: int, samples: int) -> None:
        generator = torch.Generator().manual_seed(0)
        self._table = torch.randint(_VOCABULARY, (_DISTINCT_SAMPLES, length + 1), generator=generator)
        self._samples = samples

    def __len__(self) -> int:
        return self._samples

    def __getitem__(self, index: int) -> Tensor:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> Tensor:
        return self._table[torch.tensor(indices) % _DISTINCT_SAMPLES]

    def random_batch(self, size: int) -> Tensor:
        return self._table[torch.randint(_DISTINCT_SAMPLES, (size,))]


@dataclass(frozen=True)
class Workload:
    architecture: Callable[[int], nn.Module]
    length: int
    batch_size: int

    def network(self) -> nn.Module:
        torch.manual_seed(0)
        return self.architecture(self.length)

    def dataset(self) -> Sequences:
        return Sequences(self.length, samples=100_000)

    def parameter_bytes(self) -> int:
        return sum(parameter.nbytes for parameter in self.network().parameters())

    def size(self) -> str:
        return f"{sum(parameter.numel() for parameter in self.network().parameters()) / 1e6:.2g} M parameters"


def optimizer_for(network: nn.Module) -> torch.optim.Optimizer:
    if not isinstance(network, DeviceLike):
        return torch.optim.AdamW(network.parameters(), lr=3e-4)
    # A device would do the update too, so it should take the processor as briefly as can be. AdamW's state is what
    # makes a heal realistic, but a large model's would keep the cores busy for a tenth of a second.
    if sum(parameter.numel() for parameter in network.parameters()) > _MOST_FOR_ADAMW:
        return torch.optim.SGD(network.parameters(), lr=3e-4)
    return torch.optim.AdamW(network.parameters(), lr=3e-4, fused=True)


MLP = Workload(Mlp, length=8, batch_size=8)
SMALL_GPT = Workload(partial(Gpt, layers=4, width=128), length=64, batch_size=8)
"""0.82 M parameters."""
LARGE_GPT = Workload(partial(Gpt, layers=8, width=512), length=32, batch_size=1)
"""25 M parameters: 100 MB of gradients, and 300 MB of state with AdamW's."""
SMALL_DEVICE = Workload(partial(DeviceLike, layers=12, width=256, seconds=0.2), length=8, batch_size=8)
"""0.79 M parameters, and 0.2 s a batch."""
LARGE_DEVICE = Workload(partial(DeviceLike, layers=24, width=1024, seconds=3.0), length=8, batch_size=8)
"""25 M parameters, and 3 s a batch."""
