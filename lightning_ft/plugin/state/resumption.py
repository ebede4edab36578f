"""What a program was set up with, which its snapshots record, so that a resume can say what differs."""

import copy
import inspect
from collections.abc import Callable, Iterator
from typing import Any

from lightning.pytorch import Trainer

from lightning_ft.engine.interfaces import Checkpoint
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.errors import SnapshotError
from lightning_ft.plugin.accessors import is_stock, user_callbacks
from lightning_ft.plugin.state import optimizer_changes
from lightning_ft.plugin.state.checkpoint import section_of
from lightning_ft.plugin.state.optimizer_changes import Configured
from lightning_ft.plugin.state.stopping import settle_stop, stoppers_of
from lightning_ft.plugin.training.feed import TrainingFeed

_TRAINING_STATE = {"loops", "optimizer_states", "lr_schedulers"}
_MAKER = "configure_optimizers"
_MOST_LINES = 8


class Resumption:
    """Programs are compared as they were configured, so that nothing which training moves counts as a difference."""

    def __init__(self, trainer: Trainer, log: ReplicaLog) -> None:
        self.review: Callable[[Checkpoint], None] = lambda checkpoint: None
        """Is shown each snapshot before it is written."""
        self.in_force: Configured = {}
        """After a resume these are still the first start's settings, which the checkpoint has carried on."""
        self._trainer = trainer
        self._log = log
        self._stoppers = stoppers_of(trainer)
        self._own: Configured = {}
        self._verdict: str | None = None

    def before_loading(self, checkpoint: Checkpoint, *, after_losing_all: bool) -> None:
        self._stoppers = stoppers_of(self._trainer)
        self._verdict = settle_stop(self._trainer, checkpoint, self._stoppers, after_losing_all=after_losing_all)

    def after_set_up(self) -> None:
        """The optimizers are made, `on_load_checkpoint` has run, and Lightning is about to load the schedulers."""
        trainer = self._trainer
        self._own = optimizer_changes.configured_in(trainer)
        self.in_force = copy.deepcopy(self._own)
        if not (loaded := trainer._checkpoint_connector._loaded_checkpoint):
            self._stoppers = stoppers_of(trainer)
        elif not loaded.keys() >= _TRAINING_STATE:
            raise SnapshotError(
                f"{trainer.ckpt_path} holds only weights, and no state of the optimizers to resume from. Load it with "
                "load_from_checkpoint, and pass no ckpt_path to fit."
            )
        else:
            schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
            optimizer_changes.check_schedulers(schedulers, loaded["lr_schedulers"], trainer.ckpt_path)

    def state_dict(self, feed: TrainingFeed) -> dict[str, Any]:
        contents = self._trainer.global_rank, feed.lasting_contents()
        return {"configured": copy.deepcopy(self.in_force), "stoppers": self._stoppers, "contents": contents}

    def report(self, checkpoint: Checkpoint, feed: TrainingFeed) -> None:
        """Once the checkpoint is loaded."""
        lines = list(self._settings(checkpoint))
        for line in lines[:_MOST_LINES]:
            self._log.announce(line)
        if lines[_MOST_LINES:]:
            self._log.announce(f"{len(lines) - _MOST_LINES} more settings differ from the checkpoint's")
        self._compare_data(section_of(checkpoint), feed)
        if self._verdict:
            self._log.announce(self._verdict)

    def _settings(self, checkpoint: Checkpoint) -> Iterator[str]:
        section, trainer = section_of(checkpoint), self._trainer
        now = optimizer_changes.as_they_are(trainer)
        if "configured" in section:
            self.in_force = copy.deepcopy(section["configured"])
            for owner in sorted(self.in_force.keys() ^ self._own.keys()):
                if "group" not in owner:
                    gone = self.in_force.pop(owner, None)
                    yield f"the checkpoint's {owner} is not in this program" if gone else f"{owner} is new"
            yield from optimizer_changes.changes(self.in_force, self._own, now)
        elif checkpoint.keys() >= _TRAINING_STATE:
            is_steered = bool(checkpoint["lr_schedulers"]) or _may_set_rates(trainer)
            classes = section.get("first_optimizers", [])
            saved = optimizer_changes.configured_for(checkpoint, classes, is_steered=is_steered)
            yield from optimizer_changes.changes(saved, self._own, now)

    def _compare_data(self, section: dict[str, Any], feed: TrainingFeed) -> None:
        trainer = self._trainer
        if section and section["dataset_lengths"] != feed.dataset_lengths:
            self._log.announce(
                f"the snapshot is from other data: datasets of {section['dataset_lengths']} samples, and these have "
                f"{feed.dataset_lengths}"
            )
        elif "contents" in section and (section["world_size"] == trainer.world_size or not feed.has_streams):
            slot, saved = section["contents"]
            others = [name for name, digest in feed.contents.items() if saved.get(name, digest) != digest]
            # The writer's slot compares, since a dataset may hold something of its rank's.
            if others and slot % trainer.world_size == trainer.global_rank:
                self._log.say(f"the snapshot is from other data: {others[0]} has other contents than it had then")


def _may_set_rates(trainer: Trainer) -> bool:
    """Whether any method of the module or of a callback, other than the one that makes the groups, touches them."""
    kinds = [base for owner in (trainer.lightning_module, *user_callbacks(trainer)) for base in type(owner).__mro__]
    methods = [each for kind in kinds if not is_stock(kind) for name, each in vars(kind).items() if name != _MAKER]
    return any("param_groups" in each.__code__.co_names for each in methods if inspect.isfunction(each))
