"""Turns objects into bytes for other replicas, and back.

Gloo trusts whoever reaches its ports, and opening a pickle runs code. So a message is a pickle only if it is signed
with a key that the run's own processes alone hold. Without such a key it is plain data, which covers fewer types.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from lightning_ft.codec import plain, signed
from lightning_ft.codec.raw import SetAside, bytes_of, is_plain_tensor
from lightning_ft.errors import FaultToleranceError

__all__ = ["Codec", "bytes_of", "is_plain_tensor"]


class Codec:
    """Writes and opens the messages between replicas: signed pickles if it has a key, and plain data if not.

    Tensors inside a message arrive detached and contiguous: on the CPU, or from a GPU on the receiver's own.
    Writing a message waits for the GPU once, and opening one not at all.
    """

    def __init__(self, key: bytes | None) -> None:
        self._key = key

    @property
    def runs_no_code(self) -> bool:
        """Whether messages are limited to plain data."""
        return self._key is None

    def dumps(self, value: object, set_aside: SetAside | None = None, *, name: str = "value") -> bytes:
        """`set_aside` is handed each plain tensor, and returns its index among the `tensors` that `loads` will get.

        `name` is what an error calls the value.
        """
        if self._key is None:
            return plain.dumps(value, set_aside, name)
        return signed.dumps(value, set_aside, self._key)

    def loads(self, message: bytes, tensors: Sequence[Tensor] = ()) -> Any:
        if self._key is not None:
            return signed.loads(message, tensors, self._key)
        if message.startswith(signed.MARK):
            raise FaultToleranceError(
                "A message from another replica is signed, and was not opened, since this replica has no key. Set "
                "LIGHTNING_FT_TOKEN to the same secret on every machine."
            )
        return plain.loads(message, tensors)

    def check(self, value: object, *, name: str = "value") -> None:
        """Raises what `dumps` would, without reading any tensor."""
        if self._key is None:
            plain.tree_of(value, lambda tensor: 0, name)
        else:
            signed.dumps(value, lambda tensor: 0, self._key)
