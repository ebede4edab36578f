"""Brings `fully_shard`'s modules to rest, so that a veteran and a joiner make the same collectives from there on."""

import sys
from typing import Any

import torch
from lightning.pytorch import Trainer

from lightning_ft.plugin.sharding.sizes import shards_its_model


def reshard(trainer: Trainer) -> None:
    """After a forward pass alone, the outermost layers still have their whole weights in place of the sharded ones."""
    for layer in _sharded_layers(trainer):
        layer.reshard()


def reset(trainer: Trainer) -> None:
    """Forgets a pass that was abandoned, or that had no backward pass. The sharded gradients stay."""
    layers = _sharded_layers(trainer)
    if layers and (device := trainer.strategy.root_device).type == "cuda":
        torch.cuda.synchronize(device)  # Its own streams may still use what is freed below.
    for layer in layers:
        state = layer._get_fsdp_state()
        if state._is_root:
            layer.reset_iter_state() if hasattr(layer, "reset_iter_state") else _reset_by_hand(state)
    for layer in layers:
        for group in _groups_of(layer._get_fsdp_state()):
            for parameter in group.fsdp_params:
                # Torch leaves these, and would add them to the next pass's.
                parameter.unsharded_accumulated_grad = None
                if hasattr(parameter, "_unsharded_param"):
                    parameter._unsharded_param.grad = None
        layer.reshard()


def _sharded_layers(trainer: Trainer) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not shards_its_model(trainer):
        return []
    return [layer for layer in trainer.lightning_module.modules() if isinstance(layer, fsdp.FSDPModule)]


def _groups_of(state: Any) -> list[Any]:
    """Older releases of torch have one at most."""
    return (
        state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [*filter(None, [state._fsdp_param_group])]
    )


def _reset_by_hand(root: Any) -> None:
    """For the releases of torch that lack `reset_iter_state`."""
    idle, shared = type(root._training_state).IDLE, root._comm_ctx
    shared.all_gather_state = shared.reduce_scatter_state = None
    shared.reduce_scatter_states, shared.post_forward_order = [], []
    root._state_ctx.iter_forward_root, root._state_ctx.post_backward_final_callback_queued = None, False
    for state in root._state_ctx.all_states:
        state._training_state = idle
        state._modules_to_run_forward.clear()
        for group in _groups_of(state):
            group._training_state, group._post_forward_indices = idle, []
            group._all_gather_result = group._partial_reduce_output = None
