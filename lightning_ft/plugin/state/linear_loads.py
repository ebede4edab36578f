"""Torch loads a module in time that grows with layers times keys, and an optimizer with its parameters squared.

All members wait for a joiner's load, so these get the same result in linear time.
"""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_ft.codec import is_plain_tensor
from lightning_ft.plugin.patches import Patch

_SAVING = ("state_dict", "_save_to_state_dict", "get_extra_state")
_METHODS = (*_SAVING, "load_state_dict", "_load_from_state_dict", "set_extra_state")


def converts_its_state(module: nn.Module) -> bool:
    """Whether saving or loading it runs any code but torch's own."""
    kinds = set()
    for part in module.modules():
        saving = part._state_dict_pre_hooks or part._state_dict_hooks
        loading = part._load_state_dict_pre_hooks or part._load_state_dict_post_hooks
        if saving or loading or not vars(part).keys().isdisjoint(_METHODS):
            return True
        kinds.add(type(part))
    homes = (getattr(getattr(kind, name), "__module__", None) or "" for kind in kinds for name in _METHODS)
    return not all(home.startswith("torch.nn.modules.") for home in homes)


@torch.no_grad()
def copy_into(module: nn.Module, state: Mapping[str, Any]) -> bool:
    """Does what `load_state_dict` would, if that is only to copy each tensor. Returns whether it has."""
    if converts_its_state(module) or torch.__future__.get_swap_module_params_on_conversion():
        return False
    own = module.state_dict(keep_vars=True)
    if own.keys() != state.keys() or not all(_fits(state[name], tensor) for name, tensor in own.items()):
        return False
    for name, tensor in own.items():
        tensor.copy_(state[name])
    return True


def groups_by_parameter() -> AbstractContextManager[None]:
    """Within it, an optimizer that is loaded does not search all groups for each tensor of its state."""
    stock = Patch.STATE_CAST.owner._process_value_according_to_param_policy
    searched: object = None
    homes: dict[object, list[dict[str, Any]]] = {}

    def cast(param: Tensor, value: Tensor, param_id: Any, param_groups: Any, *args: Any, **kwargs: Any) -> Tensor:
        nonlocal searched, homes
        if param_groups is not searched:
            searched = param_groups
            homes = {each: [{**group, "params": [each]}] for group in param_groups or () for each in group["params"]}
        return stock(param, value, param_id, homes.get(param_id, param_groups), *args, **kwargs)

    return Patch.STATE_CAST.replaced(staticmethod(cast))


def _fits(value: Any, own: Any) -> bool:
    return is_plain_tensor(value) and is_plain_tensor(own) and value.shape == own.shape
