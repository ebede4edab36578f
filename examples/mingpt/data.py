"""Cuts a text into training and validation windows."""

import hashlib

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from typing_extensions import override

from examples.mingpt.corpus import builtin_text, read_text
from examples.mingpt.errors import BadInput

Pair = tuple[Tensor, Tensor]


class Alphabet:
    """Numbers the characters of a text, in code point order."""

    def __init__(self, text: str) -> None:
        self.characters = "".join(sorted(set(text)))
        self._tokens = {character: token for token, character in enumerate(self.characters)}

    def __len__(self) -> int:
        return len(self.characters)

    def encode(self, text: str) -> Tensor:
        return torch.tensor([self._tokens[character] for character in text], dtype=torch.long)

    def decode(self, tokens: Tensor) -> str:
        return "".join(self.characters[token] for token in tokens.tolist())


class Windows(Dataset[Pair]):
    """Consecutive windows of a text, each paired with the same window moved on by one character."""

    def __init__(self, text: str, alphabet: Alphabet, block_size: int) -> None:
        self.text = text  # encoded on demand: as int64 tokens it would take eight times the memory
        self.alphabet = alphabet
        self.block_size = block_size

    def __len__(self) -> int:
        return (len(self.text) - 1) // self.block_size

    @override
    def __getitem__(self, index: int) -> Pair:
        start = range(len(self))[index] * self.block_size
        tokens = self.alphabet.encode(self.text[start : start + self.block_size + 1])
        return tokens[:-1], tokens[1:]


class TextData(LightningDataModule):
    """Trains on the start of a text and validates on its end: a tenth of it, up to `max_val_chars`.

    The text is read here and not in `setup`, because the model's size depends on the alphabet.
    """

    def __init__(
        self,
        path: str | None = None,
        *,
        encoding: str = "utf-8",
        block_size: int = 64,
        batch_size: int = 8,
        max_val_chars: int = 32768,
        num_workers: int = 0,
    ) -> None:
        super().__init__()
        for name, value, least in (
            ("block_size", block_size, 1),
            ("batch_size", batch_size, 1),
            ("max_val_chars", max_val_chars, 1),
            ("num_workers", num_workers, 0),
        ):
            if type(value) is not int or value < least:
                raise BadInput(f"{name}={value!r}: expected a whole number, {least} or more.")
        self.batch_size = batch_size
        self.max_val_chars = max_val_chars
        self.num_workers = num_workers

        # str(), because Hydra reads the name in `data.path=1984` as a number.
        text = builtin_text() if path is None else read_text(str(path), encoding)
        self.source = "Python's language reference" if path is None else repr(str(path))
        self.sha256 = hashlib.sha256(text.encode()).hexdigest()
        self.alphabet = Alphabet(text)
        if len(self.alphabet) < 2:
            raise BadInput(f"{self.source} only repeats one character, so there is nothing to learn. Use another text.")

        min_train_chars, min_val_chars = batch_size * block_size + 1, block_size + 1
        if len(text) < min_train_chars + min_val_chars:
            raise BadInput(
                f"{self.source} is too short: {len(text):,} characters, where one batch and one validation window need "
                f"{min_train_chars + min_val_chars:,}. Use a longer text, or lower model.block_size or data.batch_size."
            )
        val_chars = max(min_val_chars, min(len(text) // 10, max_val_chars, len(text) - min_train_chars))
        self.train_set = Windows(text[:-val_chars], self.alphabet, block_size)
        self.val_set = Windows(text[-val_chars:], self.alphabet, block_size)

    @override
    def train_dataloader(self) -> DataLoader[Pair]:
        return DataLoader(self.train_set, self.batch_size, shuffle=True, num_workers=self.num_workers)

    @override
    def val_dataloader(self) -> DataLoader[Pair]:
        return DataLoader(self.val_set, self.batch_size, num_workers=self.num_workers)
