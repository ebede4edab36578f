"""The attributes of the module, the user's callbacks and the data's generators, which no checkpoint need hold."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ProgressBar
from torch import Tensor, nn
from torchmetrics import Metric
from xxhash import xxh3_64_hexdigest

from lightning_ft.attributes.records import Record, is_large
from lightning_ft.attributes.tensors import LargeTensors
from lightning_ft.attributes.tracker import Tracker
from lightning_ft.attributes.walk import Cell, Walk
from lightning_ft.codec import is_plain_tensor
from lightning_ft.plugin.accessors import user_callbacks
from lightning_ft.plugin.metrics.torchmetrics_states import SHARD_RECORD, shard_states

_CALLBACK = "callback "
_VALUES = "'s content"
_MOST_WATCHED_BYTES = 256 << 20
"""A larger attribute is taken for data."""
_LIGHTNINGS = frozenset(vars(LightningModule())) | {"_hparams_initial", "_hparams_name", "_metric_attributes"}
_METRICS_CACHES = frozenset({"_computed", "_forward_cache", "_cache", "_defaults", "_device", SHARD_RECORD})


class OwnState:
    """Looks at them, and gives them a predecessor's values."""

    def __init__(self, trainer: Trainer, generators: Callable[[], Iterable[Cell]]) -> None:
        self.tracker = Tracker()
        self.tensors = LargeTensors()
        self._trainer = trainer
        self._generators = generators
        self._holders: dict[str, Any] = {}
        self._large: dict[str, Cell] = {}

    @staticmethod
    def matters(name: str) -> bool:
        """A callback's attributes reach the weights only by way of the module's, or of a batch that it edits."""
        return not name.startswith(_CALLBACK)

    @property
    def records(self) -> dict[str, Record]:
        digests = self.tensors.digests
        large = {name + _VALUES: (b"digest", digests[name].encode()) for name in self._shared if name in digests}
        return self.tracker.records | large

    def begin(self) -> None:
        """Takes the baseline: what set-up leaves, in a replacement too."""
        self.look(thorough=True)
        self.tensors.review(self.untrained())

    def fingerprints(self) -> dict[str, str]:
        """Of the baseline, without generators that may never be drawn from."""
        sights = self.tracker.sights.items()
        prints = {n: xxh3_64_hexdigest(b"".join(sight.record)) for n, sight in sights if n.startswith("self")}
        return prints | {name: own for name, own in self.tensors.digests.items() if name in self._large}

    def keep_track_of(self, names: Iterable[str]) -> None:
        """Has these sent to a replacement. Not integers and text, which often name a process, a file or a host."""
        sights = self.tracker.sights
        self.tracker.changed |= {n for n in names if n in sights and type(sights[n].cell.value) not in (int, str)}

    def look(self, *, thorough: bool = False) -> set[str]:
        """Returns what has changed since the last look, apart from large tensors."""
        busy = set() if thorough else {name.rpartition(".")[0] for name in self.tracker.changed}

        def skips(name: str, part: nn.Module) -> bool:
            return not thorough and type(part).__module__.startswith("torch.nn.modules.") and name not in busy

        walk = Walk(self._trainer.lightning_module, _ignored)
        cells = [*walk.cells(dict(self._callbacks()), skips), *self._generators()]
        self._holders = walk.holders
        large = {cell.name: cell for cell in cells if cell.is_weight or is_large(cell.value)}
        self._large = large if thorough else self._large | large
        return self.tracker.look(cells, thorough=thorough)

    def weights(self) -> dict[str, Tensor]:
        return dict(self._trainer.lightning_module.named_parameters(prefix="self"))

    def untrained(self) -> dict[str, Tensor]:
        """The large tensors that no optimizer changes."""
        trained = {id(p) for each in self._trainer.optimizers for group in each.param_groups for p in group["params"]}
        frozen = {name: p for name, p in self.weights().items() if not (p.requires_grad and id(p) in trained)}
        others = {name: tensor for name, cell in self._large.items() if (tensor := _as_tensor(cell)) is not None}
        return frozen | others

    def everything(self) -> dict[str, Tensor]:
        return self.weights() | self.untrained()

    def export(self) -> dict[str, Any]:
        """The large ones that have changed go with this replica's values, since no other's are known."""
        tensors = self.untrained()
        values = {name: tensors[name].detach() for name in self._shared if name in tensors}
        return {"changed": sorted(self.tensors.changed), "values": values}

    def adopt(self, records: Mapping[str, Record], large: Mapping[str, Any]) -> list[str]:
        """Takes a predecessor's records, and what `export` gave. Returns the attributes that it could not restore."""
        self.look(thorough=True)
        for name, value in large["values"].items():
            self._take(name, value)
        self.look(thorough=True)
        small = {name: record for name, record in records.items() if not name.endswith(_VALUES)}
        lacking = self.tracker.adopt(small, self._holders)
        self.look(thorough=True)
        self.tracker.rebase(small)
        self.tensors.review(self.untrained())
        self.tensors.changed, self.tensors.moved = set(large["changed"]), set(large["values"])
        own = self.records
        lacking += [name for name in records.keys() - small.keys() if own.get(name) != records[name]]
        return [name for name in lacking if self.matters(name)]

    @property
    def _shared(self) -> list[str]:
        """Parameters are part of every heal anyway."""
        return sorted(self.tensors.moved & self._large.keys())

    def _take(self, name: str, value: Tensor) -> None:
        own = _as_tensor(self._large[name]) if name in self._large else None
        owner, _, key = name.rpartition(".")
        if own is not None and (own.shape, own.dtype) == (value.shape, value.dtype):
            own.detach().copy_(value)
        elif owner in self._holders:
            self._holders[owner][key] = value.clone()

    def _callbacks(self) -> Iterator[tuple[str, object]]:
        names: list[str] = []
        for callback in user_callbacks(self._trainer):
            names.append(name := type(callback).__name__)
            if not isinstance(callback, ProgressBar):  # Whoever leads shows it.
                yield f"{_CALLBACK}{name}{f' {names.count(name)}' if names.count(name) > 1 else ''}", callback


def _ignored(owner: object) -> Collection[str] | None:
    if isinstance(owner, Metric):
        # After an evaluation, every member has every shard's state.
        return _METRICS_CACHES if shard_states(owner) is None else None
    return _LIGHTNINGS if isinstance(owner, LightningModule) else ()


def _as_tensor(cell: Cell) -> Tensor | None:
    value = cell.value
    if isinstance(value, np.ndarray):
        fits = value.flags.writeable and value.flags.c_contiguous and value.dtype.kind in "if" and value.dtype.isnative
        value = torch.from_numpy(value) if fits and not isinstance(value, np.memmap) else None
    return value if is_plain_tensor(value) and (cell.is_weight or value.nbytes <= _MOST_WATCHED_BYTES) else None
