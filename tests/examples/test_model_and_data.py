from pathlib import Path

import pytest
import torch
from torch.utils.data import RandomSampler, SequentialSampler

from examples.mingpt.data import TextData
from examples.mingpt.errors import BadInput
from examples.mingpt.model import GPT
from examples.mingpt.report import weights_sha256
from tests.examples.conftest import TEXT


def test_the_default_model_is_the_small_gpt() -> None:
    assert round(sum(p.numel() for p in GPT().parameters()) / 1e6, 2) == 0.82


def test_no_position_sees_a_later_one() -> None:
    model = GPT(10, block_size=8, n_layer=2, n_head=2, n_embd=16).eval()
    first, second = model(torch.tensor([[1, 2, 3, 4, 5, 6], [1, 2, 3, 9, 9, 9]]))
    torch.testing.assert_close(first[:3], second[:3])
    assert not torch.allclose(first[3], second[3])


def test_the_hash_sees_one_bit() -> None:
    model = torch.nn.Linear(2, 2)
    before = weights_sha256(model)
    model.weight.data.view(torch.int32)[0, 0] ^= 1
    assert weights_sha256(model) != before


def test_the_splits_are_disjoint_and_only_training_is_shuffled(tmp_path: Path) -> None:
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    data = TextData(str(tmp_path / "text"), block_size=16)
    assert data.train_set.text + data.val_set.text == TEXT
    assert len(data.val_set.text) == len(TEXT) // 10
    assert [data.alphabet.decode(tokens) for tokens in data.train_set[1]] == [TEXT[16:32], TEXT[17:33]]
    assert isinstance(data.train_dataloader().sampler, RandomSampler)
    assert isinstance(data.val_dataloader().sampler, SequentialSampler)


def test_the_shortest_text_gives_one_batch_and_one_window(tmp_path: Path) -> None:
    file = tmp_path / "text"
    file.write_text(TEXT[:578], encoding="utf-8")
    data = TextData(str(file))
    assert (len(data.train_set), len(data.val_set)) == (8, 1)
    file.write_text(TEXT[:577], encoding="utf-8")
    with pytest.raises(BadInput, match=r"too short: 577 .* need 578"):
        TextData(str(file))
