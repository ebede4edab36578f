"""Every patch of Lightning, torch and torchmetrics, with its reason. Nothing is patched except through this list.

A patch whose target was renamed would not fail: it would be ignored, and the run would be wrong. So the targets are
checked at the start. Patches are made in replicas, which end with the call. The caller's process gets `CSV_WRITER` and
`CSV_DELETION` only during the call, and `LOGGER` only while an error leaves it. What `namespaces.py` changes is our
own classes. A rehearsed program also gets those of `rehearsal/guards.py`, which are of public names.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from enum import Enum
from types import FrameType
from typing import Any

import lightning
from lightning.fabric.loggers import csv_logs
from lightning.pytorch import trainer

from lightning_ft.errors import ConfigurationError

_PL = trainer.__name__.removesuffix(".trainer")
"""In the plugin's twin, this is the old package."""
_LOOPS, _C10D = f"{_PL}.loops", "torch.distributed.distributed_c10d"
_CONNECTORS, _CHECKPOINT = f"{_PL}.trainer.connectors", f"{_PL}.callbacks:ModelCheckpoint"
_DATA, _LOGGING = f"{_CONNECTORS}.data_connector:_DataConnector", f"{_CONNECTORS}.logger_connector:_LoggerConnector"
_ASYNC_IO = f"{_PL}.plugins:AsyncCheckpointIO"
_SINCE_2_6 = {"_loaded_from_state_dict", "_resuming_from_checkpoint", "reset_restart_stage"}
_SINCE_2_6 |= {"_defer_save_until_validation", "_val_check_time_interval", "_broadcast_sigterm_tensor"}
"""Older releases of Lightning may lack these, and then have no use for them."""


class Patch(Enum):
    """An owner, the names on it that are replaced or relied on, and why. A name after a dot is on its instances."""

    # Loops, whose classes are changed in place, which keeps their limits and progress
    FIT_LOOP = (
        f"{_LOOPS}:_FitLoop",
        "setup_data run reset on_run_start on_advance_start on_advance_end on_run_end on_save_checkpoint ._restarting "
        "done reset_restart_stage ._loaded_from_state_dict ._resuming_from_checkpoint ._combined_loader_states_to_load",
        "start, join or resume training without its restart logic, and seed each hook",
    )
    EPOCH_LOOP = (
        f"{_LOOPS}:_TrainingEpochLoop",
        "done run reset on_run_start advance _should_check_val_fx _broadcast_sigterm_tensor ._results "
        "._batches_that_stepped",
        "put a boundary before each step, do a lost one again, and read batches by shard and position",
    )
    AUTOMATIC = (
        f"{_LOOPS}.optimization:_AutomaticOptimization",
        "_make_closure _optimizer_step",
        "commit inside the closure",
    )
    MANUAL = f"{_LOOPS}.optimization:_ManualOptimization", "advance _on_after_step", "commit after each batch"
    EVALUATION_LOOP = (
        f"{_LOOPS}:_EvaluationLoop",
        "setup_data reset run teardown on_save_checkpoint on_load_checkpoint _on_evaluation_epoch_end "
        "_on_evaluation_end ._results ._has_run ._logged_outputs ._data_fetcher ._last_val_dl_reload_epoch",
        "evaluate each shard once, whoever is alive",
    )
    PREDICTION_LOOP = (
        f"{_LOOPS}:_PredictionLoop",
        "run _store_data_for_prediction_writer ._data_fetcher ._predictions .current_batch_indices",
        "predict each batch once, whoever is alive",
    )
    # A step
    AFTER_BACKWARD = f"{_PL}.plugins:Precision", "post_backward", "show on_after_backward the reduced gradient"
    BEFORE_UPDATE = f"{_PL}.plugins:Precision", "_after_closure", "give a manual update the same random numbers on all"
    MODULE_HOOK = f"{_PL}.trainer.call:", "_call_lightning_module_hook", "close a phase before monitors run"
    RESULTS = (
        f"{_CONNECTORS}.logger_connector.result:_ResultCollection",
        "log reset update_metrics _get_cache",
        "log by shard",
    )
    GRADIENT = "torch.nn:Parameter", "grad", "notice a batch that uses the gradients of those before it"
    STATISTICS = "torch:Tensor", "__torch_function__", "notice a batch that reads BatchNorm's running statistics"
    ENVIRON = "os:_Environ", "__getitem__", "notice a step that reads RANK"
    STEP_ROW = _LOGGING, "update_train_step_metrics", "tell a training step's logged row from others"
    LOG_ROW = _LOGGING, "log_metrics", "add the ft/ figures to that row"
    # Lightning's and torchmetrics' collectives
    ALL_GATHER = f"{_PL}:LightningModule", "all_gather", "gather lists of unequal length"
    METRIC_SYNC = "torchmetrics:Metric", "sync ._is_synced ._cache ._computed", "combine all states in one round"
    METRIC_RESET = "torchmetrics:Metric", "reset", "forget the shards' states too"
    # The default process group
    NEW_GROUP = f"{_C10D}:", "_new_process_group_helper _world", "build groups that outlive their members"
    STORE_BARRIER = f"{_C10D}:", "_store_based_barrier", "let a replacement build its groups alone"
    OBJECTS = f"{_C10D}:", "_object_to_tensor _tensor_to_object", "open no pickle that the run has not signed"
    OBJECT_BROADCAST = "torch.distributed:", "broadcast_object_list", "send the leader's objects if rank 0 has none"
    # Sharded replicas
    CLIPPING = f"{_PL}.plugins:Precision", "clip_grad_by_norm clip_grad_by_value", "clip gradients of several meshes"
    SHARDED_RANDOM = (
        "torch.distributed.tensor._random:",
        "_rng_tracker OffsetBasedRNGTracker",
        "let a joiner draw alone",
    )
    FSDP_STATE = "torch.distributed.fsdp:FSDPModule", "_get_fsdp_state", "forget the gradients of an abandoned step"
    FULL_STATE = "torch.distributed._state_dict_utils:", "_iterate_state_dict", "gather for whoever leads, too"
    DEVICE_MESH = f"{_PL}:LightningModule", "._device_mesh", "show configure_model the mesh of one replica"
    ASKS_RANK = "torch.distributed:ProcessGroup", "rank", "tell sharding's reads of the rank from the program's"

    # Callers that are recognised by their frames
    ASKS_LOG_DIR = f"{_PL}:Trainer", "log_dir", "skip its broadcast, which one replica alone could not make"
    # Set-up
    LAUNCHER = f"{_PL}.strategies:Strategy", "_configure_launcher ._launcher", "start replicas under a supervisor"
    DDP_WRAPPER = f"{_PL}.strategies:DDPStrategy", "_setup_model setup_distributed", "guard DDP's start"
    TF32_ADVICE = f"{_PL}.accelerators.cuda:", "_check_cuda_matmul_precision", "allow torch's newer TF32 settings"
    PREPARE_DATA = _DATA, "prepare_data", "leave it to the supervisor"
    SAMPLER = _DATA, "_prepare_dataloader", "predict whole batches"
    CALLBACKS = f"{_CONNECTORS}.callback_connector:_CallbackConnector", "_attach_model_callbacks", "attach them once"
    SIGNALS = f"{_CONNECTORS}.signal_connector:_SignalConnector", "register_signal_handlers", "end no step midway"
    CKPT_PATH = (
        f"{_CONNECTORS}.checkpoint_connector:_CheckpointConnector",
        "_select_ckpt_path _parse_ckpt_path _hpc_resume_path ._loaded_checkpoint ._ckpt_path",
        "load the newest snapshot after the loss of all replicas, and no file in a joiner",
    )
    STATE_CAST = "torch.optim:Optimizer", "_process_value_according_to_param_policy", "load its state in linear time"
    # Rank-zero failover
    FILE_EXISTS = _CHECKPOINT, "file_exists", "ask the next leader if this one is lost"
    LINK = _CHECKPOINT, "_link_checkpoint", "replace the link atomically, on whoever leads"
    SHOULD_REMOVE = _CHECKPOINT, "_should_remove_checkpoint", "have joiners decide alike"
    FOLDER = _CHECKPOINT, "_ModelCheckpoint__resolve_ckpt_dir", "find the last checkpoint for a rehearsal"
    ASYNC_TEARDOWN = _ASYNC_IO, "teardown", "wait for the checkpoints that are being written"
    LOGGER = (
        f"{_PL}.loggers:Logger",
        "log_metrics log_hyperparams log_graph save finalize after_save_checkpoint",
        "redo a lost leader's calls, and outlast a full disk",
    )
    EVENT_FILE = "tensorboard.summary.writer.event_file_writer:", "tf", "keep its thread alive on a full disk"
    EVENT_FILE_X = "tensorboardX.record_writer:", "open_file", "keep its thread alive on a full disk"
    CONSOLE = "typing:TextIO", "write flush", "outlast a full disk under the console"
    CSV_WRITER = f"{_PL}.loggers.csv_logs:ExperimentWriter", "log_metrics log_hparams save", "share one file"
    CSV_DELETION = f"{csv_logs.__name__}:_ExperimentWriter", "_check_log_dir_exists", "keep earlier rows"
    ADD_SCALAR = "torch.utils.tensorboard:SummaryWriter", "add_scalar", "skip what a lost leader has written"
    SAVE_CONFIG = f"{_PL}.cli:SaveConfigCallback", "setup", "save it on whoever leads, and again after a restart"
    # Private state that is only assigned, or read with a default
    FX_NAME = f"{_PL}:LightningModule", "._current_fx_name", "run a hook under its own name"
    LAYER = "torch.nn:Module", "._parameters ._buffers ._modules", "give the caller the layers that hooks have made"
    TOGGLES = f"{_PL}:LightningModule", "._param_requires_grad_state", "forget a lost step's toggled optimizer"
    TRAINER = f"{_PL}:Trainer", "._val_check_time_interval", "have the leader's clock time validation"
    ROOT = f"{_PL}:Trainer", "._default_root_dir", "have a script that runs again write where its caller does"
    SYNC_BATCH_NORM = f"{_PL}.strategies:ParallelStrategy", "._layer_sync", "convert BatchNorm layers as ddp does"
    METRICS = _LOGGING, "._callback_metrics ._logged_metrics ._progress_bar_metrics ._first_loop_iter", "carry them on"
    LAST_SAVE = _CHECKPOINT, "._last_global_step_saved ._last_checkpoint_saved", "have joiners save when others do"
    DEFERRED_SAVE = _CHECKPOINT, "._defer_save_until_validation", "have joiners save when others do"
    ASYNC_THREAD = _ASYNC_IO, "._executor ._checkpoint_io", "write a lost leader's checkpoint again"
    TICKETS = f"{_PL}.callbacks:ModelPruning", "._original_layers ._parameters_to_prune", "have joiners prune alike"
    BAR = f"{_PL}.callbacks:ProgressBar", "._trainer", "show a new leader's progress"
    STEP_VALUE = f"{_CONNECTORS}.logger_connector.result:_ResultMetric", "._forward_cache", "log a step's value"
    CSV_FOLDER = f"{_PL}.loggers:CSVLogger", "._name ._version ._experiment", "log where the first leader did"
    BOARD_FOLDER = f"{_PL}.loggers:TensorBoardLogger", "._name ._version ._experiment", "log where the first leader did"
    WANDB_RUN = f"{_PL}.loggers:WandbLogger", "._id ._experiment", "continue the first leader's run"
    MLFLOW_RUN = f"{_PL}.loggers:MLFlowLogger", "._initialized ._log_batch_kwargs", "continue the first leader's run"

    def __init__(self, owner: str, names: str, reason: str) -> None:
        self.module_name, _, self.owner_name = owner.partition(":")
        self.names = names.split()
        self.reason = reason

    @property
    def owner(self) -> Any:
        module = sys.modules[self.module_name]
        return getattr(module, self.owner_name, None) if self.owner_name else module

    def check(self, objects: Iterable[object] = ()) -> None:
        """`objects` are searched for instances. An optional module that the program has not loaded is not patched."""
        if self.module_name not in sys.modules:
            return
        owner, is_old = self.owner, lightning.__version__.startswith(("2.4.", "2.5."))
        instances = [each for each in objects if isinstance(owner, type) and isinstance(each, owner)]
        for name in self.names:
            holders, attribute = instances if name.startswith(".") else [owner], name.lstrip(".")
            lacking = any(inspect.getattr_static(holder, attribute, self) is self for holder in holders)
            if lacking and not (is_old and attribute in _SINCE_2_6):
                raise ConfigurationError(
                    f"{self.owner_name or self.module_name} has no {attribute}, which lightning-ft needs to "
                    f"{self.reason}. Upgrade lightning-ft, or install a release of "
                    f"{self.module_name.partition('.')[0]} that it supports."
                )

    def replace(self, replacement: Any, *, on: object = None, name: str | None = None) -> None:
        """On one object, or else on the owner, for the whole process. `name` is needed if there are several."""
        name = name or self.names[0]
        if on is None:
            setattr(self.owner, name, replacement)
        else:
            vars(on)[name] = _Replacement(on, name, replacement)

    @contextmanager
    def replaced(self, replacement: Any, *, on: object = None) -> Iterator[None]:
        name, holder = self.names[0], self.owner if on is None else on
        before = vars(holder).get(name)
        self.replace(replacement, on=on)
        try:
            yield
        finally:
            delattr(holder, name) if before is None else setattr(holder, name, before)

    def change_class(self, instance: object, kind: type, **attributes: object) -> None:
        instance.__class__ = kind
        vars(instance).update(attributes)

    def caller(self) -> tuple[FrameType, bool]:
        """The frame that has called the function that asks, and whether it runs one of the names."""
        frame = sys._getframe(2)
        functions = (getattr(self.owner, name) for name in self.names)
        return frame, any(frame.f_code is getattr(function, "fget", function).__code__ for function in functions)

    def callers(self) -> Iterator[str]:
        """The modules of the frames outward from the one that has called the method that has called the asker."""
        frame: FrameType | None = sys._getframe(3)
        while frame is not None:
            yield frame.f_globals.get("__name__", "")
            frame = frame.f_back


def check_patches(objects: Iterable[object] = ()) -> None:
    objects = list(objects)
    for patch in Patch:
        patch.check(objects)


def is_replacement(value: object) -> bool:
    return isinstance(value, _Replacement)


class _Replacement:
    """A method of one object. A copy of that gets its own method back, and not this replica's sockets and threads."""

    def __init__(self, owner: object, name: str, replacement: Any) -> None:
        self._owner, self._name, self._replacement = owner, name, replacement

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._replacement(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial, (_call_stock, self._owner, self._name)


def _call_stock(owner: object, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return inspect.getattr_static(type(owner), name).__get__(owner, type(owner))(*args, **kwargs)
