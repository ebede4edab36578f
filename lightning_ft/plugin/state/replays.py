"""Runs the start hooks of past epochs again, for what they set up, and without rank zero's side effects."""

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lightning_ft.codec import Codec
from lightning_ft.errors import ConfigurationError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.collectives.live_members import Collectives, NeedsRankZero

_HOOK = "on_train_epoch_start"
_MOST_BYTES = 8 << 20


def export_outcomes(collectives: Collectives) -> bytes | None:
    """Of the collectives in those hooks, so that a resume need not make them again. None unless they are plain data."""
    outcomes = {key: outcome for key, outcome in collectives.transcript.items() if key[0].startswith("epoch ")}
    with suppress(ConfigurationError):
        return encoded if len(encoded := Codec(None).dumps(outcomes)) <= _MOST_BYTES else None
    return None


def adopt_outcomes(collectives: Collectives, section: dict[str, Any]) -> bool:
    """Returns whether the snapshot has them."""
    if section.get("epoch_outcomes") is None or section["world_size"] != collectives.member.size:
        return False
    collectives.transcript.update(Codec(None).loads(section["epoch_outcomes"]))
    return True


def replay_start_hooks(collectives: Collectives) -> None:
    trainer, module = collectives.trainer, collectives.trainer.lightning_module
    hooks: list[Callable[[], object]] = [
        functools.partial(hook, trainer, module) for each in callbacks_of(trainer) if (hook := getattr(each, _HOOK))
    ]
    outer, module._current_fx_name = module._current_fx_name, _HOOK
    for hook in filter(None, [*hooks, getattr(module, _HOOK)]):
        try:
            with collectives.without_rank_zero():
                hook()
        except NeedsRankZero:
            hook()
    module._current_fx_name = outer
