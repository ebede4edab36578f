"""The tensors in optimizers' states, beside a checkpoint's. Torch loads each with its parameter's device and dtype."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from torch import Tensor

from lightning_ft.engine.interfaces import Checkpoint


class Entry(NamedTuple):
    path: tuple[object, ...]
    """To `saved`, in the checkpoint."""
    saved: Tensor
    parameter: Tensor
    state: dict[Any, Any]
    key: object

    @property
    def dtypes(self) -> str:
        return f"{self.path}: {self.saved.dtype} for {self.parameter.dtype}"


def entries(trainer: Trainer, checkpoint: Checkpoint) -> Iterator[Entry]:
    optimizers = zip(trainer.optimizers, checkpoint.get("optimizer_states", ()), strict=False)
    for number, (optimizer, saved) in enumerate(optimizers):
        indices = chain.from_iterable(group["params"] for group in saved.get("param_groups", ()))
        parameters = chain.from_iterable(group["params"] for group in optimizer.param_groups)
        for index, parameter in zip(indices, parameters, strict=False):
            state, known = optimizer.state.get(parameter), saved.get("state", {}).get(index)
            if isinstance(state, dict) and isinstance(known, dict):
                for key, value in known.items():
                    if isinstance(value, Tensor) and isinstance(state.get(key), Tensor):
                        yield Entry(("optimizer_states", number, "state", index, key), value, parameter, state, key)


def own_dtypes(trainer: Trainer, checkpoint: Checkpoint) -> list[str]:
    """Of the states that loading would round, such as float32 moments of bfloat16 weights."""
    return [
        entry.dtypes
        for entry in entries(trainer, checkpoint)
        if entry.state[entry.key].dtype == entry.saved.dtype != entry.parameter.dtype
    ]


def undo_casts(trainer: Trainer, checkpoint: Checkpoint, noted: set[str]) -> None:
    """`noted`: the saver's `own_dtypes`. They do not match where a run is resumed in another precision."""
    for entry in entries(trainer, checkpoint) if noted else ():
        if (loaded := entry.state[entry.key]).dtype != entry.saved.dtype and entry.dtypes in noted:
            entry.state[entry.key] = entry.saved.to(loaded.device)
