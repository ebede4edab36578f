"""What ranks tell each other before the data of a collective: gloo aborts a process that is sent too much."""

from collections.abc import Sequence

import msgspec
import torch
from torch import Tensor

from lightning_ft.errors import CollectiveMismatch

_MARK = b"\xc1FTC"  # No message of the codec begins so: MessagePack never uses the first byte.

INLINE_BYTES = 1088
"""What fits into a channel's frame beside a usual header."""

EVERYONE = -1


class Header(msgspec.Struct, array_like=True):
    name: str
    arguments: str
    """All that has to be the same on every rank, in words."""
    sends: list[tuple[int, str]] = []
    """Where the ranks' sizes may differ: each tensor's peer or tag, and its description."""
    receives: list[tuple[int, str]] = []
    inline: dict[int, bytes] = {}
    """Data too small for a transfer of its own: by the rank that it is for, for `EVERYONE`, or by index in `sends`."""

    def __str__(self) -> str:
        return f"torch.distributed's {self.name} {self.arguments}".rstrip()

    def encode(self) -> bytes:
        return _MARK + _ENCODER.encode(self)


_ENCODER, _DECODER = msgspec.msgpack.Encoder(), msgspec.msgpack.Decoder(Header)


def decode(message: bytes) -> Header | None:
    try:
        return _DECODER.decode(memoryview(message)[len(_MARK) :]) if message.startswith(_MARK) else None
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def describe_header(message: bytes) -> str | None:
    """The name of the operation that the sender of `message` is in, or `None` if it is no operation's header."""
    header = decode(message)
    return None if header is None else header.name


def mismatch(rank: int, call: object, peer: int, peers_call: object) -> CollectiveMismatch:
    return CollectiveMismatch(
        f"Rank {rank} is at {call}, but rank {peer} is at {peers_call}. Every rank has to make the same collective "
        "calls in the same order, with tensors of matching types and sizes: look for code that depends on the rank or "
        "on a rank's own data."
    )


def describe_tensor(dtype: torch.dtype, *counts: int) -> str:
    """Several counts are those of each rank's part."""
    sizes = counts[0] if len(set(counts)) == 1 else " | ".join(map(str, counts))
    return f"{str(dtype).removeprefix('torch.')}[{sizes}]"


def describe_ranks(ranks: Sequence[int]) -> str:
    is_range = len(ranks) > 2 and tuple(ranks) == tuple(range(ranks[0], ranks[0] + len(ranks)))
    return f"ranks {ranks[0]}-{ranks[-1]}" if is_range else f"ranks {', '.join(map(str, ranks))}"


def to_bytes(flat: Tensor) -> bytes:
    return flat.view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def copy_bytes(flat: Tensor, data: bytes) -> None:
    if flat.numel():
        flat.view(torch.uint8).numpy().data[:] = data
