"""A character-level GPT, as a plain LightningModule.

Shapes in the comments: B sequences, T positions, C channels, H heads, V characters in the alphabet.
"""

import math

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.text import Perplexity
from typing_extensions import override

INIT_STD = 0.02


class CausalAttention(nn.Module):
    """Lets each position read from itself and those before it."""

    def __init__(self, n_embd: int, n_head: int) -> None:
        super().__init__()
        self.n_head = n_head
        self.qkv = nn.Linear(n_embd, 3 * n_embd)
        self.out = nn.Linear(n_embd, n_embd)

    @override
    def forward(self, x: Tensor) -> Tensor:  # (B, T, C) -> (B, T, C)
        qkv = self.qkv(x).unflatten(-1, (3, self.n_head, -1))  # (B, T, 3, H, C/H)
        query, key, value = qkv.permute(2, 0, 3, 1, 4)  # each (B, H, T, C/H)
        heads = F.scaled_dot_product_attention(query, key, value, is_causal=True)  # (B, H, T, C/H)
        return self.out(heads.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Attention, then a feed-forward network. Each reads a normalised copy of the stream and adds to it."""

    def __init__(self, n_embd: int, n_head: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(n_embd)
        self.attention = CausalAttention(n_embd, n_head)
        self.feed_norm = nn.LayerNorm(n_embd)
        self.widen = nn.Linear(n_embd, 4 * n_embd)
        self.narrow = nn.Linear(4 * n_embd, n_embd)
        self.dropout = nn.Dropout(dropout)

    @override
    def forward(self, x: Tensor) -> Tensor:  # (B, T, C) -> (B, T, C)
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        hidden = F.gelu(self.widen(self.feed_norm(x)))  # (B, T, 4C)
        return x + self.dropout(self.narrow(hidden))


class GPT(LightningModule):
    """Predicts the next character. A batch is `(inputs, targets)`, both (B, T); the defaults give 0.82 M parameters."""

    def __init__(
        self,
        vocab_size: int = 65,
        *,
        block_size: int = 64,
        n_layer: int = 4,
        n_head: int = 4,
        n_embd: int = 128,
        dropout: float = 0.05,
        learning_rate: float = 2e-3,
        weight_decay: float = 0.1,
        warmup_steps: int = 30,
    ) -> None:
        super().__init__()
        self.save_hyperparameters()
        for name in ("block_size", "n_layer", "n_head", "n_embd", "warmup_steps"):
            if type(self.hparams[name]) is not int or self.hparams[name] < 1:
                raise ValueError(f"{name}={self.hparams[name]!r}: expected a whole number, 1 or more.")
        for name in ("dropout", "learning_rate", "weight_decay"):
            if not isinstance(self.hparams[name], int | float) or not 0 <= self.hparams[name] < math.inf:
                raise ValueError(f"{name}={self.hparams[name]!r}: expected a finite number, 0 or more.")
        if n_embd % n_head:
            raise ValueError(f"n_embd={n_embd} cannot be split among n_head={n_head} heads: choose a multiple.")

        self.block_size = block_size
        self.characters = nn.Embedding(vocab_size, n_embd)
        self.positions = nn.Embedding(block_size, n_embd)
        self.dropout = nn.Dropout(dropout)
        self.layers = nn.Sequential(*(Layer(n_embd, n_head, dropout) for _ in range(n_layer)))
        self.norm = nn.LayerNorm(n_embd)
        self.head = nn.Linear(n_embd, vocab_size, bias=False)
        self._initialise(n_layer)

        self.perplexity = Perplexity()
        self.accuracy = MulticlassAccuracy(vocab_size, average="micro")

    def _initialise(self, n_layer: int) -> None:
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear | nn.Embedding):
                # 2 * n_layer branches add to the stream; smaller weights keep its variance the same at any depth.
                adds_to_stream = name.endswith((".out", ".narrow"))
                nn.init.normal_(module.weight, std=INIT_STD / math.sqrt(2 * n_layer) if adds_to_stream else INIT_STD)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)

    @override
    def forward(self, tokens: Tensor) -> Tensor:  # (B, T) -> (B, T, V)
        x = self.characters(tokens) + self.positions.weight[: tokens.shape[1]]  # (B, T, C)
        return self.head(self.norm(self.layers(self.dropout(x))))

    @override
    def training_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> Tensor:
        inputs, targets = batch
        loss = F.cross_entropy(self(inputs).flatten(0, 1), targets.flatten())
        self.log("train/loss", loss)
        return loss

    @override
    def validation_step(self, batch: tuple[Tensor, Tensor], batch_idx: int) -> None:
        inputs, targets = batch
        logits = self(inputs)  # (B, T, V)
        self.perplexity.update(logits, targets)
        self.accuracy.update(logits.argmax(-1).flatten(), targets.flatten())
        self.log("val/loss", F.cross_entropy(logits.flatten(0, 1), targets.flatten()), sync_dist=True)
        self.log("val/perplexity", self.perplexity)
        self.log("val/accuracy", self.accuracy)

    @override
    def configure_optimizers(self) -> OptimizerLRScheduler:
        groups = [
            {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.hparams["weight_decay"]},
            {"params": [p for p in self.parameters() if p.ndim == 1], "weight_decay": 0.0},  # biases and norm gains
        ]
        optimizer = torch.optim.AdamW(groups, lr=self.hparams["learning_rate"], betas=(0.9, 0.95))
        # Not a function of max_steps, so that a run that is extended equals one that was long from the start.
        warmup_steps = self.hparams["warmup_steps"]
        warmup = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1.0, (step + 1) / warmup_steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": warmup, "interval": "step"}}

    @torch.no_grad()
    def generate(self, prompt: Tensor, length: int, *, temperature: float = 0.8, seed: int = 0) -> Tensor:
        """Draws the `length` tokens that follow `prompt`, (T,) -> (length,). Call `eval()` first."""
        generator = torch.Generator(prompt.device).manual_seed(seed)
        tokens = prompt
        for _ in range(length):
            logits = self(tokens[None, -self.block_size :])[0, -1]  # (V,)
            drawn = torch.multinomial((logits / temperature).softmax(-1), 1, generator=generator)
            tokens = torch.cat([tokens, drawn])
        return tokens[len(prompt) :]
