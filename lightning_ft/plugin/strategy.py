"""The strategy that users pass to the Trainer. It checks its arguments, and forwards Lightning's calls."""

import functools
import inspect
import re
import signal
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, TypeVar, cast

import torch
from lightning.fabric.utilities.distributed import _all_gather_ddp_if_available, _sync_ddp_if_available
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.plugins import CheckpointIO, ClusterEnvironment, Precision
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor
from torch.distributed import ReduceOp
from typing_extensions import override

from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.data.rank_reads import RankReads
from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.events import say
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.plugin.collectives.live_members import is_subgroup
from lightning_ft.plugin.ddp_arguments import START_METHODS, check_ddp_arguments
from lightning_ft.plugin.device_check import DeviceCheck
from lightning_ft.plugin.launch.cluster import ranks_of
from lightning_ft.plugin.launch.launcher import Launcher
from lightning_ft.plugin.namespaces import suit_to_its_trainer
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.replica import Replica
from lightning_ft.plugin.state.checkpoint import section_of
from lightning_ft.plugin.state.linear_loads import copy_into
from lightning_ft.plugin.state.pruning import prune_like
from lightning_ft.plugin.training.trainable import LightningTrainable
from lightning_ft.settings import BatchPolicy, Duration, InitSync, OnLostDevice, Reduction, Settings, StartMethod
from lightning_ft.supervisor.calls import calls_with
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.variables import with_variables

T = TypeVar("T")

_MISFIT = re.compile(r"(Missing|Unexpected) key\(s\) in state_dict|size mismatch for ")
"""Torch has no class for these, and reports a copy that runs out of memory under the same heading."""


class FaultTolerantStrategy(ParallelStrategy):
    """Data-parallel training that goes on when a replica dies or hangs, and heals its replacement from a peer.

    Durations are seconds or a `timedelta`. Arguments that are not listed here are as in Lightning's `DDPStrategy`.
    A variable such as `LIGHTNING_FT_MIN_REPLICAS` gives an argument that the call leaves out.

    Args:
        min_replicas: With fewer, wait between steps for up to `quorum_timeout`; then snapshot and fail.
        initial_replicas: How many must arrive before the first step. `None`: all. The rest join when they come.
        init_sync: `True` sends the leader's initial state to all. `False` sends nothing, and raises if the replicas'
            digests differ. `"auto"` sends only what differs.
        batch_policy: `"fixed"`: survivors compute a lost replica's batches in the same step. `"elastic"`: the step
            goes without them, and they are made up later in the epoch. `"wait"`: survivors abandon the step,
            and do it again with the replacement. `"auto"`: fixed where steps are seen to allow it, otherwise wait.
            Without gradient accumulation, a takeover doubles the step however many replicas there are, until a
            replacement or a spare is healed.
        reduction: `"ordered"` sums in a fixed order, so that faults change no bit. `"native"` is the backend's
            all-reduce. `"auto"`: ordered on gloo up to 32 replicas, and under `deterministic=True`.
        max_respawns: Replacements in a row, for one slot, that may die before they commit a step. 0: never replace.
        on_lost_device: What a machine does when one of its slots is given up and no spare takes it. `"stay"`: it
            trains on with the rest. `"leave"`: it exits with status 75, so that a scheduler can replace it.
        heartbeat_timeout: A frozen replica or a silent machine is dropped after this. A dead one is dropped at once.
        step_timeout: A replica that hangs within a training step, as in a kernel, is dropped after this. `"auto"`:
            learnt from the run's own steps.
        stall_timeout: A live replica that keeps the others waiting, or makes no progress, is dropped after this.
        quorum_timeout: How long to wait for enough replicas, or for a coordinator that does not answer.
        replacement_timeout: How long `"auto"` waits when no replacement is on its way, before it goes on without.
        verify_every: Every this many steps, each shard is computed on a second replica too, to find faulty hardware.
        device_check: Called with its device by each replica before it joins, after our own check. If it raises or
            returns `False`, that replica is lost alone.
        pre_barrier: Whether `pre_barrier_timeout`, rather than `quorum_timeout`, bounds the start.
        pre_barrier_timeout: How long a rank may keep the others waiting before the first step. It holds again for
            each set-up and each collective of NCCL.
        fast_rendezvous: Set gloo groups up with less traffic to the store.
        coordinator: `tcp://host:port/run` or `etcd://host1,host2/run`. `None`: embedded in machine 0's supervisor.
        interface: The network for every channel. `None`: `GLOO_SOCKET_IFNAME`, or the route to the coordinator.
        stop_signal: Sent to any supervisor, it snapshots and stops the run on all machines.
        start_method: `"fork"`; `"script"`, which runs the program again as ddp does; or `"spawn"`, which sends fresh
            interpreters a pickle. `"auto"` takes the first of these that can work.
        process_group_backend: What carries the gradients. `None`: `"nccl"` on CUDA devices, otherwise `"gloo"`.
        find_unused_parameters: Accepted, and not needed.
    """

    strategy_name = "fault_tolerant"
    is_distributed = True
    schedules_snapshots = True

    @with_variables
    def __init__(
        self,
        *,
        min_replicas: int = 1,
        initial_replicas: int | None = None,
        init_sync: InitSync = "auto",
        batch_policy: BatchPolicy = "auto",
        reduction: Reduction = "auto",
        max_respawns: int = 10,
        on_lost_device: OnLostDevice = "stay",
        heartbeat_timeout: Duration = 5,
        step_timeout: Duration | Literal["auto"] = "auto",
        stall_timeout: Duration = 1800,
        quorum_timeout: Duration = 600,
        replacement_timeout: Duration = 60,
        verify_every: int | None = None,
        device_check: DeviceCheck | None = None,
        pre_barrier: bool = True,
        pre_barrier_timeout: Duration = 300,
        fast_rendezvous: bool = True,
        coordinator: str | None = None,
        interface: str | None = None,
        stop_signal: int | None = int(signal.SIGUSR1),
        start_method: StartMethod = "auto",
        process_group_backend: str | None = None,
        find_unused_parameters: bool = False,
        accelerator: Accelerator | None = None,
        parallel_devices: list[torch.device] | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        checkpoint_io: CheckpointIO | None = None,
        precision_plugin: Precision | None = None,
        **ddp_arguments: Any,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        Patch.LAUNCHER.check([self])  # The launcher checks the rest.
        if unknown := ddp_arguments.keys() - inspect.signature(check_ddp_arguments).parameters.keys():
            raise TypeError(f"FaultTolerantStrategy() got an unexpected keyword argument {min(unknown)!r}")
        check_ddp_arguments(**ddp_arguments)
        if coordinator is not None:
            CoordinatorUrl.parse(coordinator)
        if device_check is not None and not callable(device_check):
            raise ConfigurationError(f"device_check must be a function of a device, or None, not {device_check!r}.")
        self.device_check = device_check
        self._coordinator = coordinator
        self._interface = interface
        self._settings = Settings.of(locals() | {"start_method": START_METHODS.get(str(start_method), start_method)})
        self.num_nodes = 1
        self._local_rank = 0
        self._replica: Replica | None = None
        """None in the supervisor, where the strategy acts as a single process."""

    @override
    def _configure_launcher(self) -> None:
        if suit_to_its_trainer(self):
            return self._configure_launcher()
        self._launcher = Launcher(self._settings, self._coordinator, self._interface)

    @override
    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_replica": None}

    # Who am I

    @property
    @override
    def world_size(self) -> int:
        return self._devices * self.num_nodes

    @property
    @override
    def global_rank(self) -> int:
        RankReads.note()
        return self._replica.member.slot if self._replica else self.node_rank * self._devices + self.local_rank

    @property
    @override
    def node_rank(self) -> int:
        RankReads.note()
        return self._replica.member.slot // self._devices if self._replica else self._own_ranks()[0]

    @property
    @override
    def local_rank(self) -> int:
        RankReads.note()
        return self._device_index

    @property
    def _device_index(self) -> int:
        return self._local_rank if self._replica else self._own_ranks()[1]

    @property
    @override
    def is_global_zero(self) -> bool:
        if self._replica:
            self._replica.collectives.note_who_leads_was_asked()
            return self._replica.member.leads and not self._replica.collectives.lacks_rank_zero
        if Rerun.current is not None:
            return False
        settled = calls_with(self._coordinator).is_global_zero if self._coordinator or self.world_size > 1 else None
        return self.global_rank == 0 if settled is None else settled

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        return {"num_replicas": self.world_size, "rank": self.global_rank}

    @property
    def _devices(self) -> int:
        return len(self.parallel_devices or [None])

    def _own_ranks(self) -> tuple[int, int]:
        """A supervisor's node rank and local rank."""
        if Rerun.current is not None:
            role = Rerun.current.role()
            return role.slot // self._devices, role.local_rank
        return ranks_of(self.cluster_environment, self._devices, self.num_nodes, self._coordinator is not None)

    @property
    @override
    def root_device(self) -> torch.device:
        return self.parallel_devices[self._device_index] if self.parallel_devices else torch.device("cpu")

    # Set-up

    @override
    def model_to_device(self) -> None:
        if self.model is not None:
            self.model.to(self.root_device)

    @override
    def setup(self, trainer: Trainer) -> None:
        if self._replica and snapshot_callback(trainer):
            self._replica.reader.note_classes()
        if self._layer_sync and self.model is not None and self._trainable:
            self.model = self._layer_sync.apply(self.model)
        super().setup(trainer)
        if self._replica:
            self._replica.after_model_setup()

    @override
    def process_dataloader(self, dataloader: object) -> object:
        return self._replica.loaders.stand_in(dataloader) if self._replica else dataloader

    @override
    def teardown(self) -> None:
        if self._layer_sync and self.model is not None and self._trainable:
            self.model = self._layer_sync.revert(self.model)
        if self.lightning_module is not None and any(
            parameter.is_meta for parameter in self.lightning_module.parameters()
        ):
            return self._teardown_plugins()  # Moving those would fail, and hide the error that has ended the call.
        # Past ParallelStrategy, whose cluster environment deletes the caller's WORLD_SIZE.
        super(ParallelStrategy, self).teardown()

    def _teardown_plugins(self) -> None:
        self.precision_plugin.teardown()
        if self.accelerator is not None:
            self.accelerator.teardown()
        self.checkpoint_io.teardown()

    # A step

    @property
    def _trainable(self) -> LightningTrainable | None:
        return self._replica.fitting.trainable if self._replica and self._replica.fitting else None

    @override
    def batch_to_device(self, batch: Any, device: torch.device | None = None, dataloader_idx: int = 0) -> Any:
        batch = super().batch_to_device(batch, device, dataloader_idx)
        if self._trainable:
            self._trainable.after_transfer(batch)
        return batch

    @override
    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if self._trainable:
            self._trainable.batch_hooks.compare(batch)

    @override
    @torch.compiler.disable  # A compiled manual step would be traced into the engine.
    def pre_backward(self, closure_loss: Tensor) -> None:
        if self._trainable:
            self._trainable.before_backward()

    @override
    @torch.compiler.disable
    def post_backward(self, closure_loss: Tensor) -> None:
        if self._trainable:
            self._trainable.after_backward()

    @override
    def optimizer_step(self, *args: Any, **kwargs: Any) -> Any:
        if self._trainable:
            self._trainable.before_optimizer_step()
        result = super().optimizer_step(*args, **kwargs)
        if self._trainable:
            self._trainable.after_update()
        return result

    @override
    @contextmanager
    def block_backward_sync(self) -> Iterator[None]:
        with self._trainable.without_reduction() if self._trainable else super().block_backward_sync():
            yield

    # Collectives

    @override
    def barrier(self, name: str | None = None) -> None:
        if self._replica:
            self._replica.collectives.barrier(name)

    @override
    def broadcast(self, obj: T, src: int = 0) -> T:
        if self._replica is None and isinstance(self._launcher, Launcher):
            # Not `root_device`, for which a warm process would wait.
            return cast(T, self._launcher.broadcast(obj, (self.parallel_devices or [torch.device("cpu")])[0]))
        # Loggers are pinned before any replica starts, so `trainer.log_dir` is safe to read on one replica alone.
        if self._replica is None or Patch.ASKS_LOG_DIR.caller()[1]:
            return obj
        return self._replica.collectives.broadcast(obj, src)

    @override
    def reduce(self, tensor: Any, group: Any = None, reduce_op: ReduceOp | str | None = "mean") -> Any:
        if self._replica is None or not isinstance(tensor, Tensor):
            return tensor
        if is_subgroup(group):
            return _sync_ddp_if_available(tensor, group, reduce_op)
        return self._replica.collectives.reduce(tensor, reduce_op)

    @override
    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        if self._replica and is_subgroup(group):
            return _all_gather_ddp_if_available(tensor, group, sync_grads)
        return self._replica.collectives.all_gather(tensor, sync_grads) if self._replica else tensor

    @override
    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self._replica is None:
            return decision
        votes = self._replica.collectives.gather("a decision", lambda: bool(decision)).values()
        return sum(votes) == len(votes) if all else any(votes)

    def _claim(self, key: str, step: int) -> bool:
        """For `FaultInjector`: true for the first replica of the run that asks with this key."""
        return self._replica is not None and self._replica.member.claim(key, step)

    # Checkpoints

    @override
    def load_checkpoint(self, checkpoint_path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        replica, stock = self._replica, functools.partial(super().load_checkpoint, checkpoint_path, *args, **kwargs)
        if replica is None or checkpoint_path != replica.collectives.trainer.ckpt_path:
            return stock()  # The program reads a file of its own.
        checkpoint = replica.reader.load(checkpoint_path, self.checkpoint_io, stock, kwargs.get("weights_only"))
        replica.start_from(checkpoint)
        return checkpoint

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        module = cast(LightningModule, self.lightning_module)

        def misfit(cause: object) -> SnapshotError:
            return SnapshotError(
                f"{module.trainer.ckpt_path or 'The checkpoint'} does not fit this model. Use the model that wrote "
                f"it, or start a new run in another folder. {cause}"
            )

        if "state_dict" not in checkpoint:
            raise misfit("It holds no weights.")
        try:
            state = prune_like(module, checkpoint["state_dict"], section_of(dict(checkpoint)).get("pruned", {}))
        except AttributeError as error:  # A layer that was pruned is missing.
            raise misfit(error) from None
        if copy_into(module, state):
            return
        try:
            super().load_model_state_dict({**checkpoint, "state_dict": state}, strict)
        except RuntimeError as error:
            if _MISFIT.search(str(error)):
                raise misfit(error) from None
            raise

    @property
    @override
    def lightning_restore_optimizer(self) -> bool:
        # Not before earlier epochs' start hooks have run again, since they may add parameter groups.
        return not (self._replica and self._replica.fitting and self._replica.fitting.resumed is not None)

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._replica and (background := self._replica.failover.background):
            return background.save(checkpoint, filepath, storage_options)
        save = super().save_checkpoint
        self._leader_does("saving a checkpoint", lambda: save(checkpoint, filepath, storage_options))

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        if self._replica and (background := self._replica.failover.background):
            return background.remove(filepath)
        remove = super().remove_checkpoint
        self._leader_does("removing a checkpoint", lambda: remove(filepath))

    def _leader_does(self, purpose: str, action: Any) -> None:
        if self._replica:
            self._replica.collectives.leader_does(purpose, action)
        elif isinstance(self._launcher, Launcher) and self._launcher.is_behind:
            say(f"{purpose} is left out in the process that called the trainer, which lacks the replicas' state")
        elif Rerun.current is None:
            action()

    @override
    def on_exception(self, exception: BaseException) -> None:
        """It follows the callbacks' hooks. Whatever the program saves later, it has asked for itself."""
        if isinstance(self._launcher, Launcher):
            self._launcher.is_behind = False
