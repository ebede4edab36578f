"""Keeps a run from resuming a snapshot of some other run, and its machines from training on different texts.

Loading the weights would not tell: another `n_head` or another text can leave every tensor's shape as it was, and
another learning rate would be overwritten by the snapshot's in silence.
"""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from typing_extensions import override

from examples.mingpt.data import TextData
from examples.mingpt.errors import BadInput
from examples.mingpt.model import GPT

_KEY = "mingpt_run"
_FIX = "Use another run_dir to start afresh"


class RunIdentity(Callback):
    """Writes the text's hash and the settings that define a run into each snapshot."""

    def __init__(self, model: GPT, data: TextData, seed: int) -> None:
        self.source = data.source
        self.text_sha256 = data.sha256
        self.settings = {
            **{f"model.{name}": value for name, value in model.hparams.items()},
            "data.batch_size": data.batch_size,  # the position in an epoch is counted in batches
            "data.max_val_chars": data.max_val_chars,
            "seed": seed,
        }

    @override
    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        own = {"the text": self.text_sha256, **self.settings}
        leaders = trainer.strategy.broadcast(own)
        if changed := [name for name, value in own.items() if leaders.get(name) != value]:
            raise BadInput(
                f"replica {trainer.global_rank} differs from the run's leader in {', '.join(changed)}. "
                "Give every machine the same text and the same overrides."
            )

    @override
    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        checkpoint[_KEY] = {"source": self.source, "text_sha256": self.text_sha256, "settings": self.settings}

    def check(self, snapshot: str | Path) -> int:
        """Returns the snapshot's step, or raises if this run may not go on from it."""
        # A sharded snapshot is a folder, and this file has all of it but the weights and the optimizer's state.
        file = Path(snapshot, "meta.pt") if Path(snapshot).is_dir() else snapshot
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        saved = checkpoint.get(_KEY)
        if saved is None:
            raise BadInput(f"cannot resume {snapshot}: this example did not write it. {_FIX}.")
        if saved["text_sha256"] != self.text_sha256:
            raise BadInput(
                f"cannot resume {snapshot}: it was trained on another corpus ({saved['source']}, sha256 "
                f"{saved['text_sha256'][:12]}; now {self.source}, {self.text_sha256[:12]}). {_FIX}, or the same text."
            )
        changes = [
            f"{name}={saved['settings'].get(name)} (now {value})"
            for name, value in self.settings.items()
            if saved["settings"].get(name) != value
        ]
        if changes:
            raise BadInput(
                f"cannot resume {snapshot}: it was trained with {', '.join(changes)}. {_FIX}, or the same settings."
            )
        return int(checkpoint["global_step"])
