"""Builds again the loaders of `reload_dataloaders_every_n_epochs`, from what they were first built from."""

from typing import Any

from torch import Tensor

from lightning_ft.attributes.records import Record
from lightning_ft.engine.census import copy_attributes
from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.policy import Trait
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.state.checkpoint import copy_containers, section_of
from lightning_ft.plugin.training.trainable import LightningTrainable


class Reloads:
    """Keeps the attributes as they were then. The weights of that time are gone, so the outcome is checked."""

    def __init__(self, collectives: Collectives, trainable: LightningTrainable) -> None:
        self._trainer = collectives.trainer
        self._collectives = collectives
        self._trainable = trainable
        self._attributes: dict[int, dict[str, Record]] = {}

    def note(self) -> None:
        """The training loaders are about to be built anew."""
        trainable = self._trainable
        if self._collectives.is_training:
            trainable.own_state.look(thorough=True)
            own = dict(trainable.own_state.tracker.records)
            self._attributes = dict.fromkeys(range(self._trainer.world_size), own)
            if trainable.step.policy.waits:
                self._attributes = copy_attributes(trainable.phases.census.attributes)

    def state_dict(self) -> dict[str, Any]:
        is_shared = self._trainable.step.policy.other_bits is None
        return {"attributes": self._attributes, "first_batch": self._trainable.feed.first_batch, "is_shared": is_shared}

    def build_again(self, checkpoint: Checkpoint, loop: Any) -> None:
        trainer, connector = self._trainer, self._trainer._checkpoint_connector
        connector._loaded_checkpoint = copy_containers(checkpoint)
        connector.restore_datamodule()
        if loop is trainer.fit_loop:
            self._take_weights(checkpoint["state_dict"])
            self._attributes = section_of(checkpoint).get("reloaded", {}).get("attributes", {})
            # The datasets' settings then were those of the loaders before, which this process may never have built.
            own = self._attributes.get(trainer.global_rank, {}).items()
            self._trainable.own_state.adopt_small({n: r for n, r in own if not n.startswith(("dataset", "collate_fn"))})
        loop._combined_loader = None
        loop.setup_data()

    def check(self, section: dict[str, Any]) -> None:
        """After the start hooks of the loaders' first epoch."""
        saved, feed, slot = section.get("reloaded", {}), self._trainable.feed, self._trainer.global_rank
        is_alike = (section["world_size"], section["batch_size"]) == (self._trainer.world_size, feed.batch_size)
        if not (is_alike and saved.get("first_batch")):
            return
        shard, settings, expected = saved["first_batch"]
        if saved["is_shared"] or shard == slot:
            changed = section["attributes"].get(slot, {})
            self._trainable.own_state.adopt_small({name: r for name, r in settings.items() if name in changed})
            feed.batch(shard, 0)
            if feed.first_batch and feed.first_batch[2] != expected:
                cause = f"replica {slot} has built the training loader again, and it gives other batches"
                self._trainable.step.policy.note(Trait.INEXACT, cause)
        feed.first_batch = shard, settings, expected

    def _take_weights(self, saved: dict[str, Any]) -> None:
        """They are still the right ones if the epoch has had no step. Its start hooks may yet add or resize some."""
        module = self._trainer.lightning_module
        for name, own in (*module.named_parameters(), *module.named_buffers()):
            if isinstance(value := saved.get(name), Tensor) and (value.shape, value.layout) == (own.shape, own.layout):
                own.detach().copy_(value)
