"""A worker's course through a call: its mesh, its part of the model, and what it leaves behind for the caller."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities.init import _materialize_distributed_module
from lightning.fabric.utilities.seed import reset_seed
from lightning.pytorch.trainer.states import TrainerFn

from lightning_ft.data.rank_reads import RankReads
from lightning_ft.membership.replicas import siblings_of
from lightning_ft.plugin.accessors import snapshot_callback
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.patches import Patch
from lightning_ft.plugin.sharding import first_weights, fsdp, gradients, holds, kept, marks, refusals, saving
from lightning_ft.plugin.sharding.sizes import sizes_of

_ASK_FOR_THEIR_INDEX = tuple(f"torch.distributed.{name}" for name in ("tensor", "fsdp", "device_mesh", "_functional"))


class ShardedWorker:
    """What a `Replica` does besides, where it is one worker of a sharded one."""

    def __init__(self, collectives: Collectives, timeout: float) -> None:
        self.kept_at: Path | None = None
        """Where the call leaves the model."""
        self._collectives = collectives
        self._trainer = collectives.trainer
        self._member = collectives.member
        self._timeout = timeout
        self._seed = 0
        self._restoration: kept.Restoration | None = None

    def set_up(self, run: str, seed: int) -> None:
        """Before any hook. `run` and `seed` are the same on all workers."""
        from torch.distributed.device_mesh import DeviceMesh

        trainer, member, device = self._trainer, self._member, self._trainer.strategy.root_device
        ranks = torch.tensor(siblings_of(member.slot, member.workers), device="cpu").view(sizes_of(trainer))
        mesh = DeviceMesh(device.type, ranks, mesh_dim_names=("data_parallel", "tensor_parallel"))
        trainer.lightning_module._device_mesh = mesh
        self._seed, self._restoration = seed, kept.Restoration(trainer) if member.healed else None
        marks.remove(trainer.lightning_module)
        reset_seed()  # as Lightning's own strategy does, so that `configure_model` draws the same weights
        if device.type == "cuda":
            _share_random_state(mesh, seed)
        gradients.clip_over_meshes(trainer)
        for loop in (trainer.validate_loop, trainer.test_loop, trainer.predict_loop):
            loop.inference_mode = False  # A `DTensor` cannot be viewed in it.
        root = Path(self._collectives.broadcast(str(saving.local_path(trainer.default_root_dir)), 0))
        self.kept_at = root / kept.FOLDER / run
        if member.healed and member.slot % trainer.num_devices == 0:
            holds.prune(self.kept_at.parent)
        if trainer.num_nodes > 1 and member.healed:
            saving.check_shared(self._collectives, root, "default_root_dir", self._timeout)
            if (snapshot := snapshot_callback(trainer)) and isinstance(folder := snapshot.folder.path, Path):
                saving.check_shared(self._collectives, folder, "the snapshot folder", self._timeout)

    @contextmanager
    def configuring_model(self) -> Iterator[None]:
        """The weights get their memory right away, and so are there when Lightning loads a checkpoint."""
        trainer = self._trainer
        draws_alike = trainer.strategy.root_device.type == "cpu" and first_weights.is_unseeded()
        with first_weights.SeedByPart(self._seed) if draws_alike else nullcontext():
            yield
            _materialize_distributed_module(trainer.lightning_module, trainer.strategy.root_device)
        refusals.check_model(self._collectives)
        if self._restoration is not None:
            self._restoration.apply()
            self._restoration = None

    def after_initial_sync(self) -> None:
        refusals.check_plain_weights(self._collectives)
        if self.kept_at is not None and self._changes_the_model:
            saving.check_writable(self._member, self.kept_at.parent)

    @property
    def _changes_the_model(self) -> bool:
        return self._trainer.state.fn == TrainerFn.FITTING or bool(self._trainer.ckpt_path)

    def conclude(self) -> None:
        trainer = self._trainer
        if not self._changes_the_model:
            self.kept_at = None  # The model is still the one that the caller has.
        if self.kept_at is not None:
            fsdp.reshard(trainer)
            saving.save_together(self._member, kept.dump(trainer), self.kept_at)


def note_rank_read() -> None:
    """What sharding itself asks is a worker's place in its replica, to which its twins would give the same answer."""
    for name in Patch.ASKS_RANK.callers():
        if name.startswith(_ASK_FOR_THEIR_INDEX):
            return
        if not name.startswith("torch."):
            break
    RankReads.note()


def _share_random_state(mesh: Any, seed: int) -> None:
    """Torch would broadcast it at the first random `DTensor`, where a replacement is the only one to."""
    from torch.distributed.tensor import _random

    if torch.cuda.initial_seed() != seed:
        torch.cuda.manual_seed(seed)
    Patch.SHARDED_RANDOM.replace(_random.OffsetBasedRNGTracker(mesh, run_state_sync=False))
