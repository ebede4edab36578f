"""A trainer's state between two steps: a Lightning checkpoint, and what such a checkpoint leaves out.

Snapshots store it, so its layout is a format: add keys with defaults, and change none without raising the version.
"""

import copy
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint, Timer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor

from lightning_ft.engine.interfaces import SECTION, Checkpoint
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.accessors import callbacks_of
from lightning_ft.plugin.state.linear_loads import groups_by_parameter
from lightning_ft.plugin.state.optimizer_changes import check_optimizers
from lightning_ft.plugin.state.optimizer_tensors import own_dtypes, undo_casts
from lightning_ft.plugin.state.parameter_order import in_own_order
from lightning_ft.plugin.state.placement import Placement
from lightning_ft.plugin.state.pruning import export_pruned, export_tickets, restore_tickets
from lightning_ft.plugin.training.buffers import Changes, FromGpu, set_buffers

FORMAT_VERSION = 1

# They decide whether a checkpoint is saved, and so whether a member takes part in a round.
_CHECKPOINT_CALLBACK_FIELDS = ("_last_global_step_saved", "_last_checkpoint_saved", "_defer_save_until_validation")


def section_of(checkpoint: Checkpoint) -> dict[str, Any]:
    """Our part of a checkpoint; empty if something else wrote it."""
    section: dict[str, Any] = checkpoint.get(SECTION, {})
    if section.get("format", FORMAT_VERSION) > FORMAT_VERSION:
        raise SnapshotError(
            f"The snapshot has format {section['format']}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade lightning-ft."
        )
    return section


def dump(trainer: Trainer, **more: object) -> Checkpoint:
    """Aliases the live tensors. Call it on every member, since the hooks that it runs may use collectives."""
    module = trainer.lightning_module
    checkpoint = trainer._checkpoint_connector.dump_checkpoint(False)
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    checkpoint[SECTION] = {
        "format": FORMAT_VERSION,
        "buffers": {name: buffer.detach() for name, buffer in module.named_buffers()},
        "in_eval_mode": [name for name, part in module.named_modules() if not part.training],
        "frozen": [name for name, parameter in module.named_parameters() if not parameter.requires_grad],
        # Manual optimisation may accumulate across batches.
        "gradients": {}
        if module.automatic_optimization
        else {name: p.grad.detach() for name, p in module.named_parameters() if p.grad is not None},
        "pruned": export_pruned(module),
        "lottery_tickets": export_tickets(trainer),
        "optimizers": _describe_optimizers(trainer),
        "default_tensors": _default_tensors(trainer),
        "own_dtypes": own_dtypes(trainer, checkpoint),
        "should_stop": trainer.should_stop,
        "callback_metrics": dict(trainer._logger_connector._callback_metrics),
        "progress_bar_metrics": dict(trainer._logger_connector._progress_bar_metrics),
        "checkpoint_callbacks": checkpoint_callback_fields(trainer),
        "has_validated": val_loop._has_run,
        "validation_batches_seen": dict(val_loop._seen_batches_per_dataloader),
        **more,
    }
    return checkpoint


def load(trainer: Trainer, checkpoint: Checkpoint, *, began_with_same_optimizers: bool) -> None:
    connector, module = trainer._checkpoint_connector, trainer.lightning_module
    connector._loaded_checkpoint = copy_containers(checkpoint)
    connector.restore_model()
    connector.restore_datamodule()
    connector.restore_callbacks()
    if began_with_same_optimizers:
        _regroup(trainer, section_of(checkpoint)["optimizers"])
    classes = [kind for kind, _ in section_of(checkpoint).get("optimizers", [])]
    check_optimizers(trainer.optimizers, connector._loaded_checkpoint["optimizer_states"], classes, trainer.ckpt_path)
    connector._loaded_checkpoint["optimizer_states"] = in_own_order(trainer, connector._loaded_checkpoint, insists=True)
    checkpoint = checkpoint | {"optimizer_states": in_own_order(trainer, checkpoint, insists=False)}
    with groups_by_parameter():
        connector.restore_training_state()
    connector._loaded_checkpoint = {}
    for callback in callbacks_of(trainer):
        # Its state is an offset to the time since `on_train_start`, which may have been a while ago.
        if isinstance(callback, Timer) and callback._start_time[RunningStage.TRAINING] is not None:
            callback.on_train_start(trainer, module)

    section = section_of(checkpoint)
    if not section:
        return
    _rebind_default_tensors(trainer, section.get("default_tensors", []))
    undo_casts(trainer, checkpoint, set(section.get("own_dtypes", ())))
    placement = Placement(checkpoint, trainer.strategy.root_device)
    placement.restore_optimizers(trainer, checkpoint)
    _load_buffers(module, section["buffers"], placement)
    in_eval_mode, frozen = set(section["in_eval_mode"]), set(section["frozen"])
    for name, part in module.named_modules():
        part.training = name not in in_eval_mode
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
        gradient = section["gradients"].get(name)
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
        # Only a peer sends these. They cover what `on_save_checkpoint` strips, such as a frozen backbone.
        if name in section.get("parameters", {}):
            parameter.detach().copy_(section["parameters"][name])
    restore_tickets(trainer, section.get("lottery_tickets", []))
    trainer._logger_connector._callback_metrics = dict(section["callback_metrics"])
    trainer._logger_connector._progress_bar_metrics = dict(section["progress_bar_metrics"])
    set_checkpoint_callback_fields(trainer, section["checkpoint_callbacks"])
    val_loop = trainer.fit_loop.epoch_loop.val_loop
    val_loop._has_run = section["has_validated"]
    val_loop._seen_batches_per_dataloader.update(section["validation_batches_seen"])


def _load_buffers(module: LightningModule, saved: dict[str, Tensor], placement: Placement) -> None:
    layers, own = dict(module.named_modules()), dict(module.named_buffers())
    buffers: Changes = {}
    for name, value in saved.items():
        if (on_gpu := placement.was_on_gpu(SECTION, "buffers", name)) is None:
            on_gpu = own.get(name, module).device.type == "cuda"
        if name.rpartition(".")[0] in layers:
            buffers[name] = FromGpu(value) if on_gpu and value.is_cpu else value
    set_buffers(module, buffers)


def _describe_optimizers(trainer: Trainer) -> list[tuple[str, list[list[str]]]]:
    """Each one's class, and the names of each group's parameters."""
    names = {id(parameter): name for name, parameter in trainer.lightning_module.named_parameters()}
    return [
        (
            type(optimizer).__name__,
            [[names.get(id(p), "") for p in group["params"]] for group in optimizer.param_groups],
        )
        for optimizer in trainer.optimizers
    ]


def _default_tensors(trainer: Trainer) -> list[tuple[int, int, str]]:
    """The settings that are still the tensor that the optimizer was given. Groups share it, and a hook may hold it."""
    return [
        (number, index, key)
        for number, optimizer in enumerate(trainer.optimizers)
        for index, group in enumerate(optimizer.param_groups)
        for key, value in group.items()
        if isinstance(value, Tensor) and value is getattr(optimizer, "defaults", {}).get(key)
    ]


def _rebind_default_tensors(trainer: Trainer, places: list[tuple[int, int, str]]) -> None:
    """`load_state_dict` has put copies in their place."""
    for number, index, key in places:
        optimizer = trainer.optimizers[number]
        group, own = optimizer.param_groups[index], getattr(optimizer, "defaults", {}).get(key)
        if isinstance(own, Tensor) and isinstance(group.get(key), Tensor) and own.shape == group[key].shape:
            own.data.copy_(group[key])
            group[key] = own


def _regroup(trainer: Trainer, saved: list[tuple[str, list[list[str]]]]) -> None:
    """Adds the parameter groups that hooks have added, other than those that are replayed."""
    own, parameters = _describe_optimizers(trainer), dict(trainer.lightning_module.named_parameters())
    if (theirs := [kind for kind, _ in saved]) != (ours := [kind for kind, _ in own]):
        raise SnapshotError(
            f"The saved state is of the optimizers {theirs}, but this program has {ours}. If a hook replaces an "
            "optimizer, let that be on_train_epoch_start, which is run again for a replacement and a resume."
        )
    for optimizer, (_, known), (_, groups) in zip(trainer.optimizers, own, saved, strict=True):
        is_grown = list(map(sorted, groups[: len(known)])) == list(map(sorted, known))
        for names in groups[len(known) :] if is_grown else ():
            if parameters.keys() >= set(names):
                optimizer.add_param_group({"params": [parameters[name] for name in names]})


def checkpoint_callback_fields(trainer: Trainer) -> dict[str, dict[str, Any]]:
    return {
        callback.state_key: {
            name: vars(callback)[name] for name in _CHECKPOINT_CALLBACK_FIELDS if name in vars(callback)
        }
        for callback in callbacks_of(trainer)
        if isinstance(callback, ModelCheckpoint)
    }


def set_checkpoint_callback_fields(trainer: Trainer, fields: dict[str, dict[str, Any]]) -> None:
    for callback in callbacks_of(trainer):
        vars(callback).update(fields.get(callback.state_key, {}))


def copy_containers(value: Any) -> Any:
    """Shares the tensors, but keeps a hook that pops or renames keys from changing the original."""
    if isinstance(value, dict):
        duplicate = copy.copy(value)
        for key, item in value.items():
            if isinstance(item, (dict, list)):
                duplicate[key] = copy_containers(item)
        return duplicate
    return [copy_containers(item) for item in value] if type(value) is list else value
