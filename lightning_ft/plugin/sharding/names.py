"""The names under which a sharded checkpoint knows a module's weights."""

from torch import Tensor, nn

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")
"""What `torch.compile` and activation checkpointing put into names. Lightning's sharded checkpoints leave them out."""

_MOST_NAMED = 5


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def weights_by_name(module: nn.Module) -> dict[str, Tensor]:
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return {plain_name(name): weight for name, weight in named}


def some_of(names: set[str]) -> str:
    """For a message."""
    return ", ".join(sorted(names)[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
