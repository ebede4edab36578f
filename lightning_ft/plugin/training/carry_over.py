"""Finds out whether a batch that is computed apart from its shard's earlier ones would have depended on them.

They leave two things behind that `StepWatch` does not follow: gradients and buffers.
"""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lightning_ft.engine.early_flats import EarlyFlats
from lightning_ft.plugin.patches import Patch
from lightning_ft.transport import memory


def running_statistics(module: nn.Module) -> dict[str, Tensor]:
    """The buffers of the BatchNorm layers in training mode, whose outputs do not depend on them."""
    layers = ((path, each) for path, each in module.named_modules() if isinstance(each, _BatchNorm) and each.training)
    return {name: buffer for path, layer in layers for name, buffer in layer.named_buffers(path, recurse=False)}


def blind_spot_in(module: nn.Module) -> str | None:
    """What `CarryOver` could not see, or not without changing the result."""
    for name, parameter in module.named_parameters():
        has_own_dtype = getattr(parameter, "grad_dtype", parameter.dtype) == parameter.dtype
        if nn.Parameter not in type(parameter).__mro__ or not has_own_dtype:
            return f"{name} is no plain parameter"
    # Any graph counts, however old: Dynamo's cache may run it on this model without compiling anything.
    dynamo = sys.modules.get("torch._dynamo.utils")
    if dynamo and dynamo.counters["stats"]["unique_graphs"] and running_statistics(module):
        return "the model has BatchNorm layers and the program has used torch.compile"
    return None


class CarryOver:
    """What one batch has done with the gradients and the running statistics that it found."""

    def __init__(self) -> None:
        self.doubt: str | None = None
        """Why adding its gradients to those of earlier batches may not give what autograd would have."""
        self.unread: set[str] = set()
        """The buffers on which it has certainly not depended."""

    @contextmanager
    def watching(self, module: nn.Module) -> Iterator[None]:
        with ExitStack() as stack:
            self._watch_gradients(stack, dict(module.named_parameters()))
            self._watch_statistics(stack, running_statistics(module))
            yield

    def _watch_gradients(self, stack: ExitStack, parameters: Mapping[str, Tensor]) -> None:
        names, reached = {id(parameter): name for name, parameter in parameters.items()}, set()
        stock: Any = Tensor.grad

        def accumulated(parameter: Tensor) -> None:
            if id(parameter) in reached:  # (earlier + a) + b is not earlier + (a + b).
                self.doubt = f"a batch adds to the gradient of {names[id(parameter)]} more than once"
            reached.add(id(parameter))

        def noted(access: Callable[..., Any]) -> Callable[..., Any]:
            def noting(parameter: Tensor, *value: object) -> Any:
                if id(parameter) in names and not EarlyFlats.is_moving:
                    self.doubt = f"a batch or its hooks use the gradient of {names[id(parameter)]}"
                return access(parameter, *value)

            return noting

        for parameter in parameters.values():
            if parameter.requires_grad:
                stack.callback(parameter.register_post_accumulate_grad_hook(accumulated).remove)
        accesses = map(noted, (stock.__get__, stock.__set__, stock.__delete__))
        stack.enter_context(Patch.GRADIENT.replaced(property(*accesses)))  # type: ignore[arg-type]

    def _watch_statistics(self, stack: ExitStack, buffers: Mapping[str, Tensor]) -> None:
        for name, buffer in buffers.items():
            # Reads through a view, or under a second name, would go unseen.
            if type(buffer) is Tensor and memory.references(buffer) == memory.UNSHARED:
                self.unread.add(name)
                stack.callback(_release, buffer)
                Patch.STATISTICS.change_class(buffer, _Watched, _on_read=lambda name=name: self.unread.discard(name))


class _Watched(Tensor):
    """Tells of every use other than the updates that a BatchNorm layer makes in training."""

    _on_read: Callable[[], None]

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        updated: Sequence[Any] = ()
        if set(types) <= {cls, Tensor}:
            if func is nn.functional.batch_norm and kwargs.get("training"):
                updated = args[1:3]
            elif func is Tensor.add_:
                updated = args[:1]
        for value in torch.utils._pytree.tree_leaves((args, kwargs)):
            if isinstance(value, cls) and not any(value is each for each in updated):
                value._on_read()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)


def _release(buffer: Tensor) -> None:
    Patch.STATISTICS.change_class(buffer, Tensor)
    del vars(buffer)["_on_read"]
