"""Checksums that tell whether two replicas hold the same bits. They guard against accidents, not attackers."""

from collections.abc import Iterable

import xxhash
from torch import Tensor

from lightning_ft.codec import bytes_of


def digest(tensors: Iterable[Tensor]) -> str:
    checksum = xxhash.xxh3_128()
    for tensor in tensors:
        checksum.update(f"{tensor.dtype}{tuple(tensor.shape)}".encode())
        checksum.update(bytes_of(tensor.to_dense()).numpy().data)
    return checksum.hexdigest()
