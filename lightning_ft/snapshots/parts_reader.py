"""Reads any region of a sharded checkpoint's tensors, alone. Unlike torch's reader, it runs no code from the files."""

import io
import operator
import os
import pathlib
import pickle
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from lightning_ft.codec.shards import MARK, slices_of
from lightning_ft.snapshots import manifest
from lightning_ft.snapshots.format import Entry
from lightning_ft.snapshots.manifest import MANIFEST, META, METADATA, Damaged, worker_file
from lightning_ft.snapshots.stores import store_at

LAYOUT = "lightning_ft.layout"
"""In a sharded checkpoint: the replica's `mesh`, and for each of the `optimizers` its parameters' names by number."""

_CHECKPOINT = "torch.distributed.checkpoint"
_RECORDS = {
    f"{_CHECKPOINT}.metadata": (
        *("Metadata", "MetadataIndex", "StorageMeta", "BytesStorageMetadata", "TensorStorageMetadata"),
        *("ChunkStorageMetadata", "TensorProperties", "_MEM_FORMAT_ENCODING"),
    ),
    f"{_CHECKPOINT}.filesystem": ("_StorageInfo",),
    f"{_CHECKPOINT}.planner": ("TensorWriteData",),
    "torch.serialization": ("_get_layout",),
    "torch": ("Size", *(name for name, value in vars(torch).items() if isinstance(value, torch.dtype))),
}


class _RecordsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name == "PosixPath":
            return pathlib.PurePosixPath
        if (module, name) == ("builtins", "getattr"):  # Some releases of Python name an enum's members with it.
            return lambda kind, member: kind.__members__[member]
        if name not in _RECORDS.get(module, ()):
            raise pickle.UnpicklingError(f"its metadata holds {module}.{name}, and opening that could run code")
        return super().find_class(module, name)


def load_metadata(data: bytes) -> Any:
    return _RecordsOnly(io.BytesIO(data)).load()


def is_in_parts(path: str) -> bool:
    entry = Entry.at(path)
    return bool(entry and entry.folder) or os.path.isfile(os.path.join(path, META))


def paste(part: Tensor, offsets: Sequence[int], region: Tensor, starts: Sequence[int]) -> int:
    """Copies what two parts of one tensor have in common, and returns how many elements that is."""
    firsts, common = _overlap(starts, region.shape, offsets, part.shape)
    source = part[slices_of(map(operator.sub, firsts, offsets), common)]
    region[slices_of(map(operator.sub, firsts, starts), common)] = source
    return source.numel()


def _overlap(
    starts: Sequence[int], shape: Sequence[int], offsets: Sequence[int], sizes: Sequence[int]
) -> tuple[list[int], list[int]]:
    firsts = [max(pair) for pair in zip(starts, offsets, strict=True)]
    bounds = zip(firsts, starts, shape, offsets, sizes, strict=True)
    return firsts, [max(0, min(a + m, b + n) - first) for first, a, m, b, n in bounds]


class PartsReader:
    """Of our own checkpoints, each file is checked when it is first read. Lightning's have no checksums."""

    def __init__(self, path: str, unpickle: Callable[[io.BytesIO], Any]) -> None:
        """`unpickle` opens what `torch.save` has written of the program's own objects."""
        entry = Entry.at(path)
        parent, _, name = (path if "://" in path else os.path.abspath(path)).rstrip("/").rpartition("/")
        self._store, self._folder = store_at(parent or "/"), (entry and entry.folder) or name
        self._unpickle = unpickle
        is_ours = entry or any(os.path.exists(os.path.join(path, each)) for each in (MANIFEST, worker_file(0)))
        self._manifest = manifest.read_manifest(self._store, self._folder) if is_ours else None
        self._checked: set[str] = set()
        self._metadata = load_metadata(self._bytes(METADATA))
        self.workers = self._manifest.workers if self._manifest else 0

    def checkpoint(self, index: int = 0) -> dict[str, Any]:
        """That worker's. A sharded tensor in it is a reference: packed, with a `key` for `read` in place of a part."""
        if self._manifest is not None:
            return self._unpickle(io.BytesIO(self._bytes(worker_file(index))))
        checkpoint = self._unpickle(io.BytesIO(self._bytes(META)))
        state: dict[Any, Any] = {}
        for key, entry in self._metadata.state_dict_metadata.items():
            *way, last = self._metadata.planner_data[key]
            holder = state
            for step in way:
                holder = holder.setdefault(step, {})
            holder[last] = self._reference(key, way[-1] if way[0].startswith("optimizer_") else last, entry)
        numbers = range(sum(key.startswith("optimizer_") for key in state))
        optimizers = [state[f"optimizer_{number}"] for number in numbers]
        for each in optimizers:
            each["state"], groups = each.get("state", {}), each["param_groups"]
            each["param_groups"] = [groups[number] for number in sorted(groups)]
        weights = {"state_dict": state.get("state_dict") or state.get("model", {})}
        return checkpoint | weights | ({"optimizer_states": optimizers} if optimizers else {})

    def shape_of(self, key: str) -> torch.Size:
        return self._metadata.state_dict_metadata[key].size

    def read(self, key: str, offsets: Iterable[int], sizes: Iterable[int]) -> Tensor:
        entry, starts = self._metadata.state_dict_metadata[key], list(offsets)
        region = torch.empty(list(sizes), dtype=entry.properties.dtype, device="cpu")
        filled = 0
        for chunk in entry.chunks:
            if all(_overlap(starts, region.shape, chunk.offsets, chunk.sizes)[1]):
                part = torch.load(self._item(key, chunk.offsets), map_location="cpu", weights_only=True)
                filled += paste(part, chunk.offsets, region, starts)
        if filled != region.numel():
            raise Damaged(f"parts of {key} are missing")
        return region

    def read_whole(self, key: str) -> Tensor:
        return self.read(key, [0] * len(self.shape_of(key)), self.shape_of(key))

    def _reference(self, key: str, parameter: str, entry: Any) -> Any:
        if hasattr(entry, "chunks"):
            return {MARK: None, "key": key, "like": parameter}
        return self._unpickle(self._item(key, None))

    def _item(self, key: str, offsets: torch.Size | None) -> io.BytesIO:
        from torch.distributed.checkpoint.metadata import MetadataIndex

        place = self._metadata.storage_data[MetadataIndex(key, offsets)]
        return io.BytesIO(self._bytes(os.path.basename(place.relative_path), place.offset, place.length))

    def _bytes(self, name: str, start: int = 0, length: int | None = None) -> bytes:
        if self._manifest is not None and name not in self._checked:
            manifest.check_file(self._store, self._folder, name, self._manifest)
            self._checked.add(name)
        with suppress(FileNotFoundError):
            return self._store.read(f"{self._folder}/{name}", start, length)
        raise Damaged(f"{name} is missing")
