"""Runs the start hooks of past epochs again, for what they set up, and without rank zero's side effects."""

import functools
from contextlib import suppress
from typing import Any

from lightning.pytorch import Callback, LightningModule
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_ft.attributes.undo import Undo
from lightning_ft.codec import Codec
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.collectives.live_members import Collectives, NeedsRankZero
from lightning_ft.plugin.sharding.sizes import sizes_in

_HOOK = "on_train_epoch_start"
_MOST_BYTES = 8 << 20


def export_outcomes(collectives: Collectives) -> bytes | None:
    """Of the collectives in those hooks, so that a resume need not make them again. None unless they are plain data."""
    keys = [key for key in collectives.transcript if key[0].startswith("epoch ")]
    if sum(len(part) for key in keys for part in collectives.transcript[key].values()) > 2 * _MOST_BYTES:
        return None  # Opening them might fill a GPU.
    outcomes = {key: collectives.recall(key) for key in keys}
    with suppress(ConfigurationError):
        return encoded if len(encoded := Codec(None).dumps(outcomes)) <= _MOST_BYTES else None
    return None


def adopt_outcomes(collectives: Collectives, section: dict[str, Any]) -> bool:
    """Returns whether the snapshot has them."""
    if section.get("epoch_outcomes") is None:
        return False
    outcomes = Codec(None).loads(section["epoch_outcomes"])
    layout = section["world_size"], sizes_in(section)
    if outcomes and layout != (collectives.member.size, collectives.sizes):
        return False
    for key, outcome in outcomes.items():
        collectives.keep(key, outcome)
    return True


def replay_start_hooks(collectives: Collectives, *, together: bool) -> None:
    """`together`: no outcomes are known, so a hook that turns out to broadcast is undone, and run with rank zero."""
    trainer, module = collectives.trainer, collectives.trainer.lightning_module
    outer, module._current_fx_name = module._current_fx_name, _HOOK
    for owner in (*callbacks_of(trainer), module):
        if (hook := getattr(owner, _HOOK)) is None:
            continue
        hook = hook if owner is module else functools.partial(hook, trainer, module)
        may_broadcast = together and is_overridden(_HOOK, owner, LightningModule if owner is module else Callback)
        owners = [owner, module, *({"groups": each.param_groups} for each in trainer.optimizers)]
        undo = Undo(owners if may_broadcast else [], besides=module.parameters())
        try:
            with collectives.without_rank_zero():
                hook()
        except NeedsRankZero:
            undo()
            hook()
    module._current_fx_name = outer
