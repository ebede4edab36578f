"""Gives each parameter its own state of an optimizer, which torch would match by position.

The order may change with the program, and even between two starts of one that takes its parameters from a set.
"""

from typing import Any

from lightning.pytorch import Trainer

from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.sharding.names import plain_name, some_of, weights_by_name
from lightning_ft.plugin.sharding.sizes import shards_its_model
from lightning_ft.snapshots.parts_reader import LAYOUT


def in_own_order(trainer: Trainer, checkpoint: Checkpoint, *, insists: bool) -> list[Any]:
    """The optimizers' states, with each group listing its parameters as this program does.

    Other names are an error only with `insists`, and only from a sharded checkpoint. Lightning matches any other by
    position, which lets a program rename its layers.
    """
    states = list(checkpoint.get("optimizer_states", ()))
    weights = weights_by_name(trainer.lightning_module)
    own_names = {id(weight): name for name, weight in reversed(weights.items())}
    for number, (optimizer, saved) in enumerate(zip(trainer.optimizers, states, strict=False)):
        if not (names := _names_by_key(checkpoint, number)):
            continue
        groups = list(saved["param_groups"])
        is_by_name = LAYOUT in checkpoint or (shards_its_model(trainer) and isinstance(next(iter(names)), str))
        for index, (own, group) in enumerate(zip(optimizer.param_groups, groups, strict=False)):
            # A tied weight has several names.
            theirs = [own_names.get(id(weights.get(names[key])), names[key]) for key in group["params"]]
            ours = [own_names.get(id(parameter), "") for parameter in own["params"]]
            if theirs == ours:
                continue
            if sorted(theirs) == sorted(ours):
                places = {name: place for place, name in enumerate(theirs)}
                lists = group.keys() & {"params", "param_names"}
                groups[index] = group | {key: [group[key][places[name]] for name in ours] for key in lists}
            elif insists and is_by_name and saved.get("state"):
                raise SnapshotError(
                    f"{trainer.ckpt_path or 'The saved state'} has other parameters in group {index} of optimizer "
                    f"{number}. Only there: {some_of({*theirs} - {*ours}) or 'none'}. Only in this program: "
                    f"{some_of({*ours} - {*theirs}) or 'none'}. Give the optimizer the same groups as the program "
                    "that wrote it, or load only the weights and start a new run."
                )
        states[number] = saved | {"param_groups": groups}
    return states


def _names_by_key(checkpoint: Checkpoint, number: int) -> dict[Any, str]:
    """Empty if the checkpoint does not tell them all."""
    keys = [key for group in checkpoint["optimizer_states"][number].get("param_groups", ()) for key in group["params"]]
    laid_out = checkpoint.get(LAYOUT, {}).get("optimizers", [])
    described = checkpoint.get(SECTION, {}).get("optimizers", [])
    names: dict[Any, str] = {}
    if all(isinstance(key, str) for key in keys):
        names = {key: key for key in keys}
    elif number < len(laid_out):
        names = laid_out[number]
    elif number < len(described):
        names = dict(enumerate(name for group in described[number][1] for name in group))
    is_known = names.keys() == set(keys) and all(names.values())
    return {key: plain_name(name) for key, name in names.items()} if is_known else {}
