import torch

from lightning_ft.transport.digests import digest


def test_a_sparse_tensor_is_not_made_dense():
    def huge(column, value):
        return torch.sparse_coo_tensor([[0], [column]], [value], (10**6, 10**6))

    assert digest([huge(0, 1.0)]) == digest([huge(0, 1.0)])
    assert len({digest([each]) for each in (huge(0, 1.0), huge(1, 1.0), huge(0, 2.0))}) == 3
