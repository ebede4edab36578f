"""Whether a run that had stopped early stays stopped when it is resumed."""

import math
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.state.checkpoint import section_of

Stoppers = dict[str, dict[str, float | None]]
"""The settings of the callbacks that end a run, by their state keys."""

_LIMITS = ("patience", "min_delta", "check_finite", "stopping_threshold", "divergence_threshold")


def stoppers_of(trainer: Trainer) -> Stoppers:
    """Call it before a checkpoint is loaded, which overwrites `patience`."""
    stoppers = {}
    for callback in callbacks_of(trainer):
        if isinstance(callback, EarlyStopping | Timer):
            names = _LIMITS if isinstance(callback, EarlyStopping) else ("_duration",)
            values = {name: getattr(callback, name, None) for name in names}
            stoppers[callback.state_key] = {name: None if v is None else float(v) for name, v in values.items()}
    return stoppers


def settle_stop(trainer: Trainer, checkpoint: Checkpoint, own: Stoppers, *, after_losing_all: bool) -> str | None:
    """Edits a snapshot before it is loaded, so that it goes by this program's limits. Returns what to say."""
    if not (section := section_of(checkpoint)):
        return None
    states, saved = checkpoint.get("callbacks", {}), section.get("stoppers")
    callbacks = [c for c in callbacks_of(trainer) if isinstance(c, EarlyStopping) and states.get(c.state_key)]
    is_same = saved in (None, own)
    for callback in callbacks:
        state = states[callback.state_key]
        if callback.patience != (saved or {}).get(callback.state_key, state).get("patience"):
            state["patience"], is_same = callback.patience, False
    if not section["should_stop"]:
        return None

    reasons = [_reason(c, states[c.state_key], section["callback_metrics"].get(c.monitor)) for c in callbacks]
    reasons += [_time_is_up(c, states.get(c.state_key, {})) for c in callbacks_of(trainer) if isinstance(c, Timer)]
    if is_same and saved:  # Under `min_epochs` a run trains on after the verdict, and its scores may recover.
        fired = (c for c in callbacks if any(map(states[c.state_key].get, ("stopped_epoch", "stopping_reason"))))
        reasons += [f"EarlyStopping on {callback.monitor} has stopped it" for callback in fired]
    if reason := next(filter(None, reasons), None):
        line = f"the run has stopped early, and stays stopped: {reason}. To train on, raise that limit or remove it"
        return line if section["final"] else None
    if is_same and (after_losing_all or not section["final"]):
        return None  # It was interrupted on its way to the end.
    section["should_stop"] = False
    for state in (states[callback.state_key] for callback in callbacks):
        state.update(stopped_epoch=0, stopping_reason=0, stopping_reason_message=None)
    return "the run had stopped early, and goes on, since no limit of an EarlyStopping or a Timer is reached now"


def _reason(callback: EarlyStopping, state: dict[str, Any], metric: Any) -> str | None:
    if state["wait_count"] >= max(state["patience"], 1):
        return f"{callback.monitor} has not improved in {state['wait_count']} checks (patience={state['patience']})"
    if metric is None:
        return None
    score, sign = float(metric), 1 if callback.mode == "max" else -1
    if callback.check_finite and not math.isfinite(score):
        return f"{callback.monitor} is {score} (check_finite=True)"
    for name, side in (("stopping_threshold", sign), ("divergence_threshold", -sign)):
        if (limit := getattr(callback, name)) is not None and side * score > side * limit:
            return f"{callback.monitor} is {score:g} ({name}={limit})"
    return None


def _time_is_up(timer: Timer, state: dict[str, Any]) -> str | None:
    elapsed = state.get("time_elapsed", {}).get("train", 0)
    if timer._duration is None or elapsed < timer._duration:
        return None
    return f"it has trained for {elapsed:.0f} s (max_time is {timer._duration:g} s)"
