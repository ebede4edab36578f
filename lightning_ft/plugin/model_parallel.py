"""The strategy for models that do not fit one device."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal, cast

import torch
from lightning.pytorch import LightningModule
from typing_extensions import override

from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.events import say
from lightning_ft.plugin.collectives.live_members import Call
from lightning_ft.plugin.launch.launcher import Launcher
from lightning_ft.plugin.sharding import callers_checkpoint, fsdp, saving, state
from lightning_ft.plugin.sharding.sizes import Sizes
from lightning_ft.plugin.strategy import FaultTolerantStrategy
from lightning_ft.settings import check_choice, check_count
from lightning_ft.supervisor.starting.script import Rerun
from lightning_ft.variables import with_variables

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class FaultTolerantModelParallelStrategy(FaultTolerantStrategy):
    """Lightning's `ModelParallelStrategy` for each replica, and `FaultTolerantStrategy` across the replicas.

    The two sizes describe one replica, whose workers share the model as `configure_model` says. The world holds as many
    replicas as fit. A lost worker is healed from its twin in another one.

    Args:
        data_parallel_size: Of `self.device_mesh["data_parallel"]`. `"auto"`: the number of machines.
        tensor_parallel_size: Of `self.device_mesh["tensor_parallel"]`. `"auto"`: the number of devices on a machine.
        save_distributed_checkpoint: Whether `ModelCheckpoint` and `save_checkpoint` write a folder of shards. If not,
            they write one file, for which one process holds the whole state.
        **kwargs: Those of `FaultTolerantStrategy`. `min_replicas` and `initial_replicas` count whole replicas.
    """

    strategy_name = "fault_tolerant_model_parallel"

    @with_variables
    def __init__(
        self,
        data_parallel_size: int | Literal["auto"] = "auto",
        tensor_parallel_size: int | Literal["auto"] = "auto",
        save_distributed_checkpoint: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        given = {"data_parallel_size": data_parallel_size, "tensor_parallel_size": tensor_parallel_size}
        self._given_sizes = [0 if size == "auto" else check_count(name, size, least=1) for name, size in given.items()]
        check_choice("save_distributed_checkpoint", save_distributed_checkpoint, True, False)
        self._save_distributed_checkpoint = save_distributed_checkpoint

    @property
    def _sizes(self) -> Sizes:
        data_parallel, tensor_parallel = self._given_sizes
        sizes = Sizes(data_parallel or self.num_nodes, tensor_parallel or self._devices)
        if self.world_size % sizes.workers:
            hint = "" if all(self._given_sizes) else " Pass both: 'auto' stands for num_nodes, and for devices."
            raise ConfigurationError(
                f"data_parallel_size={sizes.data_parallel} and tensor_parallel_size={sizes.tensor_parallel} make "
                f"replicas of {sizes.workers} workers, which does not divide devices * num_nodes = {self.world_size}."
                f"{hint}"
            )
        return sizes

    @property
    def device_mesh(self) -> "DeviceMesh":
        """Of this worker's replica."""
        mesh = self._module.device_mesh if self._replica else None
        if mesh is None:
            raise RuntimeError("The device mesh exists only in the workers. Use it in a hook, such as configure_model.")
        return mesh

    @property
    @override
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        sizes = self._sizes
        return {"num_replicas": sizes.data_shards(self.world_size), "rank": sizes.data_shard(self.global_rank)}

    @property
    def _module(self) -> LightningModule:
        return cast(LightningModule, self.lightning_module)

    # Set-up

    @override
    @contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Iterator[None]:
        with torch.device("meta") if empty_init else nullcontext(), self.precision_plugin.tensor_init_context():
            yield

    @property
    @override
    def model_sharded_context(self) -> Callable[[], AbstractContextManager[None]]:  # type: ignore[override]
        """Outside the workers it is Lightning's own, since `trainer.init_module` warns of any other."""
        worker = self._replica.worker if self._replica else None
        return worker.configuring_model if worker else super().model_sharded_context

    @override
    def teardown(self) -> None:
        """The shards stay on their devices, from where they are saved."""
        self._teardown_plugins()

    # Checkpoints

    @override
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._replica is None:
            return {} if self._is_behind else callers_checkpoint.state_dict(self._module)
        fsdp.reshard(self._module.trainer)
        return super().lightning_module_state_dict()

    @override
    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        if "state_dict" in checkpoint:
            checkpoint = {**checkpoint, "state_dict": state.fit_weights(self._module, checkpoint["state_dict"])}
        super().load_model_state_dict(checkpoint, strict)

    @override
    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        if (saved := len(checkpoint["optimizer_states"])) < len(self.optimizers):
            raise SnapshotError(
                f"{self._module.trainer.ckpt_path or 'The checkpoint'} has the state of {saved} optimizers, and this "
                f"fit has {len(self.optimizers)}. Resume from a checkpoint that was saved by the trainer and the "
                "module that ran fit."
            )
        fitted = list(map(state.fit_optimizer, self.optimizers, checkpoint["optimizer_states"]))
        super().load_optimizer_state_dict({"optimizer_states": fitted})

    @override
    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if storage_options is not None:
            raise TypeError("FaultTolerantModelParallelStrategy takes no storage_options, since it writes a folder.")
        path, purpose = saving.local_path(filepath), "saving a checkpoint"
        as_one_file = None if self._save_distributed_checkpoint else self._save_file
        if self._replica is None:
            if self.is_global_zero or self._is_behind:
                self._leader_does(purpose, lambda: callers_checkpoint.save(self._module, checkpoint, path, as_one_file))
            return
        collectives = self._replica.collectives
        if collectives.is_aside:
            say(f"{path} is not saved: a worker that acts alone, as in a signal's handler, has only its own shard")
        elif not collectives.alone:
            if collectives.guard is not None:
                collectives.guard(Call(collectives.purpose_of(purpose)))
            saving.save_together(collectives.member, state.pack(collectives.trainer, checkpoint), path, as_one_file)

    @override
    def remove_checkpoint(self, filepath: Any) -> None:
        self._leader_does("removing a checkpoint", lambda: saving.remove(saving.local_path(filepath)))

    def _save_file(self, checkpoint: dict[str, Any], path: Any) -> None:
        self.checkpoint_io.save_checkpoint(checkpoint, path)

    @property
    def _is_behind(self) -> bool:
        return Rerun.current is not None or (isinstance(self._launcher, Launcher) and self._launcher.is_behind)
