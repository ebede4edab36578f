"""How the optimizers and schedulers of a program differ from those whose state it resumes."""

import inspect
import numbers
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.errors import SnapshotError

Configured = dict[str, dict[str, Any]]
"""Settings as `configure_optimizers` gave them, before a scheduler or a hook could move any, by whose they are."""

_CLASS = "class"
_NOT_SETTINGS = ("params", "param_names", "initial_lr", "base_lrs", "last_epoch", "best", "lr_lambdas")
_ADDED_ON_LOADING = {
    "amsgrad",
    "capturable",
    "decoupled_weight_decay",
    "differentiable",
    "foreach",
    "fused",
    "maximize",
}
_REQUIRED_BY_SCHEDULERS = {"_schedulers", "lr_lambdas", "_scale_fn_custom"}
_CURE = "Resume with the one that wrote it, or load only the weights with load_from_checkpoint and start a new run."


def configured_in(trainer: Trainer) -> Configured:
    configured: Configured = {}
    for index, optimizer in enumerate(trainer.optimizers):
        configured[f"optimizer {index}"] = {_CLASS: type(optimizer).__name__}
        configured |= _of_groups(index, optimizer.param_groups)
    for index, config in enumerate(trainer.lr_scheduler_configs):
        configured |= _of_scheduler(f"scheduler {index}", config.scheduler)
    return configured


def configured_for(checkpoint: Checkpoint, classes: list[str], *, is_steered: bool) -> Configured:
    """For a checkpoint that has no such record: what its state tells. `is_steered`: the rates may have moved."""
    configured: Configured = {f"optimizer {index}": {_CLASS: name} for index, name in enumerate(classes)}
    for index, state in enumerate(checkpoint["optimizer_states"]):
        groups = state.get("param_groups", [])
        if is_steered:
            groups = [{key: v for key, v in g.items() if key not in ("lr", "momentum", "betas")} for g in groups]
        configured |= _of_groups(index, groups)
    return configured


def changes(saved: Configured, own: Configured, now: Configured) -> Iterator[str]:
    """Updates `saved` to what is in force. `now`: with the checkpoint loaded, and the hooks' edits made."""
    for owner, settings in own.items():
        before = saved.setdefault(owner, dict(settings))
        if before.get(_CLASS) != settings.get(_CLASS):
            yield f"{owner} is {settings.get(_CLASS)}, and gets the state and settings of {before.get(_CLASS)}"
            before[_CLASS] = settings.get(_CLASS)
        for key, asked in settings.items():
            if now.get(owner, {}).get(key) == asked:
                before[key] = asked
            elif before.setdefault(key, asked) != asked:
                name = "learning rate" if key == "lr" else key
                yield f"{name} of {owner} is {asked} in this program, but the checkpoint's {before[key]} overrides it"


def as_they_are(trainer: Trainer) -> Configured:
    """A rate that a hook has set counts, though a scheduler's `initial_lr` is still the old one."""
    configured = configured_in(trainer)
    for index, optimizer in enumerate(trainer.optimizers):
        groups = [{key: v for key, v in g.items() if key != "initial_lr"} for g in optimizer.param_groups]
        configured |= _of_groups(index, groups)
    return configured


def check_optimizers(own: list[Optimizer], states: list[Any], classes: list[str], path: object) -> None:
    """`classes`: of those that saved the states, if known. A related one can go on, such as AdamW from Adam."""
    for index, (optimizer, state) in enumerate(zip(own, states, strict=False)):
        groups, name = state.get("param_groups"), type(optimizer).__name__
        if not groups:
            continue
        theirs = classes[index] if index < len(classes) else None
        lacking = sorted(optimizer.defaults.keys() - groups[0].keys() - _ADDED_ON_LOADING)
        tables = [each for each in state.get("state", {}).values() if isinstance(each, dict)]
        foreign = sorted({key for each in tables for key in each} - _words_in(type(optimizer)))
        is_stock = type(optimizer).__module__.startswith("torch.optim.")
        if theirs != name and (lacking or foreign) and (theirs or is_stock):
            flaw = f"has no {', '.join(lacking)}" if lacking else f"holds {', '.join(map(str, foreign))}"
            raise SnapshotError(
                f"{path} has the state of another optimizer ({theirs or 'of unknown class'}), which does not fit this "
                f"program's {name}: it {flaw}. {_CURE}"
            )
        sizes = [[len(group["params"]) for group in each] for each in (groups, optimizer.param_groups)]
        if sizes[0] != sizes[1] and type(optimizer).load_state_dict is Optimizer.load_state_dict:
            raise SnapshotError(
                f"{path} has the state of another optimizer, with groups of {sizes[0]} parameters. This program's "
                f"{name} has {sizes[1]}. {_CURE}"
            )


def check_schedulers(own: list[Any], states: list[Any], path: object) -> None:
    for scheduler, state in zip(own, states, strict=False):
        parts = getattr(scheduler, "_schedulers", [])
        is_stock = type(scheduler).load_state_dict.__module__.startswith("torch.optim.")
        if is_stock and (
            (_REQUIRED_BY_SCHEDULERS & vars(scheduler).keys()) - state.keys()
            or 0 < len(parts) < len(state.get("_schedulers", ()))
        ):
            raise SnapshotError(
                f"{path} has the state of another scheduler, which does not fit this program's "
                f"{type(scheduler).__name__}. {_CURE}"
            )
        if is_stock:
            check_schedulers(parts, state.get("_schedulers", []), path)


def _of_groups(index: int, groups: list[dict[str, Any]]) -> Configured:
    # A warm-up has moved the rate by the time that `configure_optimizers` returns.
    unscheduled = (group | {"lr": group.get("initial_lr", group.get("lr"))} for group in groups)
    return {f"optimizer {index}, group {number}": _settings(group) for number, group in enumerate(unscheduled)}


def _of_scheduler(name: str, scheduler: object) -> Configured:
    attributes = {"milestones": getattr(scheduler, "_milestones", None)} | vars(scheduler)
    configured = {name: _settings(attributes) | {_CLASS: type(scheduler).__name__}}
    for index, part in enumerate(getattr(scheduler, "_schedulers", ())):
        configured |= _of_scheduler(f"{name}.{index}", part)
    return configured


def _settings(values: Mapping[str, Any]) -> dict[str, Any]:
    plain = {key: _plain(value) for key, value in values.items() if key not in _NOT_SETTINGS and key[:1] != "_"}
    return {key: value for key, value in plain.items() if value is not None and key not in ("foreach", "fused")}


def _plain(value: Any) -> Any:
    """None for what is no setting."""
    if isinstance(value, Tensor):
        value = value.item() if value.numel() == 1 else None
    if isinstance(value, bool):
        return value
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or isinstance(value, Counter):
        items = [_plain(item) for item in value]
        return None if None in items else items
    return value if type(value) is str else None


def _words_in(kind: type) -> set[object]:
    """The constants in an optimizer's methods, among which are the keys of its state."""
    methods = (inspect.unwrap(member) for base in kind.__mro__ for member in vars(base).values())
    return {word for method in methods if inspect.isfunction(method) for word in method.__code__.co_consts}
