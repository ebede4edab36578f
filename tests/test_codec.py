import pickle

import pytest
import torch

from lightning_ft import FaultToleranceError
from lightning_ft.codec import Codec

TENSORS = [
    torch.tensor(1.5),
    torch.empty(0, 3),
    torch.arange(12).reshape(3, 4).t(),
    torch.arange(10.0)[3::20],
    torch.ones(1).expand(4),
    torch.tensor([True, False]),
    torch.tensor([1 + 2j]).conj(),
    torch.randn(5).bfloat16(),
    torch.eye(3).to_sparse(),
]


@pytest.mark.parametrize("tensor", TENSORS)
def test_tensors_arrive_whole(tensor):
    codec = Codec(b"key")
    torch.testing.assert_close(codec.loads(codec.dumps({"value": [tensor]})), {"value": [tensor]}, rtol=0, atol=0)


def test_a_pickle_without_the_runs_signature_is_not_opened(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    for message in (Codec(b"another key").dumps(Touches()), bytes(32) + pickle.dumps(Touches()), b""):
        with pytest.raises(FaultToleranceError, match="not signed"):
            Codec(b"key").loads(message)
    assert not (tmp_path / "opened").exists()
