"""Copies of batches, for a step that may edit its batch and then has to be done again."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


class _Clones(TorchFunctionMode):
    """A deep copy of a tensor takes its whole storage, and a batch may be a view of the whole dataset."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and type(args[0]) is Tensor:
            return args[0].detach().clone().requires_grad_(args[0].requires_grad)
        return func(*args, **kwargs or {})


def copy_of(batch: Any) -> Any:
    """The batch itself, if it cannot be copied."""
    try:
        with _Clones():
            return copy.deepcopy(batch)
    except Exception:
        return batch
