"""Writes a sharded checkpoint with `torch.distributed.checkpoint`, but without its collectives.

Those would need every writer alive, and the process group, which training is using. So each worker writes its part
and a receipt on its own, and any process then makes one checkpoint of them.
"""

import copy
import dataclasses
import os
import pickle
import secrets
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.distributed.checkpoint import DefaultSavePlanner, FileSystemWriter, SavePlan
from torch.distributed.checkpoint import metadata as md
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.storage import WriteResult

from lightning_ft.codec import shards
from lightning_ft.codec.shards import MARK, is_packed, map_tensors
from lightning_ft.snapshots.format import checksum_of, save
from lightning_ft.snapshots.manifest import MANIFEST, META, METADATA, Manifest, worker_file
from lightning_ft.snapshots.parts_reader import LAYOUT, load_metadata
from lightning_ft.snapshots.stores import Store

_FORMAT = 2


class _Planner(DefaultSavePlanner):
    """Its state is of plain tensors, which stand for parts of larger ones."""

    def lookup_object(self, index: md.MetadataIndex) -> Any:
        return self.state_dict[index.fqn]


class _RepeatableWriter(FileSystemWriter):
    """It leaves its path and a random name out of the metadata."""

    def storage_meta(self) -> None:
        return None


def write_part(store: Store, folder: str, checkpoint: dict[str, Any], index: int, workers: int) -> None:
    """Of a checkpoint whose sharded tensors are packed, and that has a `LAYOUT`."""
    packed: dict[int, dict[str, Any]] = {}
    others: dict[str, Tensor] = {}

    def take_out(path: shards.Path, value: Any) -> Any:
        if not is_packed(value) or value[MARK]["offsets"] is None:
            return value
        packed[id(value["local"])] = reference = {key: item for key, item in value.items() if key != "local"}
        if path[0] not in ("state_dict", "optimizer_states"):
            others["/".join(map(str, path))] = value["local"]
        return reference

    # Tied weights are one tensor under two names, and each name gets its own reference.
    checkpoint = map_tensors(checkpoint, lambda _, v: v | {"local": v["local"].detach()} if is_packed(v) else v)
    own = map_tensors(checkpoint, take_out)
    planner = _Planner()
    state = map_tensors(_as_lightning_has_it(checkpoint), lambda _, v: v["local"] if is_packed(v) else v)
    planner.set_up_planner(state | {"sharded": others})
    items = []
    for key, value in planner.state_dict.items():
        if (reference := packed.get(id(value))) is not None:
            reference["key"] = key
        if item := _item_for(key, value, reference[MARK] if reference else None, index):
            items.append(item)
    with store.filling(folder) as path:
        writer = FileSystemWriter(path, per_thread_copy_ahead=0)
        plans = writer.prepare_global_plan([SavePlan(items if each == index else []) for each in range(workers)])
        results = writer.write_data(plans[index], planner).wait()
        files = {name: checksum_of(path / name) for name in {result.storage_data.relative_path for result in results}}
        files[worker_file(index)] = _save(own, path / worker_file(index))
        if not index:
            rest = {key: value for key, value in own.items() if key not in ("state_dict", "optimizer_states", LAYOUT)}
            files[META] = _save(map_tensors(rest, lambda _, v: None if is_packed(v) else v), path / META)
        tensors = {item.index.fqn: item.tensor_data for item in items}
        places = {result.index: result.storage_data for result in results}
        _write(path / _receipt_file(index), pickle.dumps((tensors, places, planner.mappings, files)))


def written_parts(store: Store, folder: str, workers: int) -> set[int]:
    def is_written(index: int) -> bool:
        with suppress(FileNotFoundError):
            return bool(store.size_of(f"{folder}/{_receipt_file(index)}"))
        return False

    return set(filter(is_written, range(workers)))


def finish(store: Store, folder: str, workers: int) -> None:
    """Once every worker has written its part. Several processes may do this at once, as all write the same bytes."""
    tensors: dict[str, Any] = {}
    places: dict[md.MetadataIndex, Any] = {}
    paths: dict[str, shards.Path] = {}
    files: dict[str, str] = {}
    for index in range(workers):
        try:
            written, own_places, own_paths, own_files = load_metadata(store.read(f"{folder}/{_receipt_file(index)}"))
        except FileNotFoundError:
            raise OSError(f"the part of worker {index} is not there; all machines have to share the folder") from None
        for key, data in written.items():
            if data is None:
                tensors[key] = md.BytesStorageMetadata()
            else:
                entry = tensors.setdefault(key, md.TensorStorageMetadata(data.properties, data.size, []))
                entry.chunks.append(data.chunk)
        places, paths, files = places | own_places, paths | own_paths, files | own_files
    for key, entry in tensors.items():
        if hasattr(entry, "chunks") and sum(chunk.sizes.numel() for chunk in entry.chunks) != entry.size.numel():
            raise ValueError(f"the workers' parts of {key} do not add up to one tensor")
    # Lightning's strategy reads the weights as "state_dict", and its consolidation as "model". Both get the same bytes.
    aliases = {key: "model" + key.removeprefix("state_dict") for key in tensors if paths[key][0] == "state_dict"}
    for key, alias in aliases.items():
        tensors[alias], paths[alias] = tensors[key], ("model", *paths[key][1:])
    places |= {dataclasses.replace(i, fqn=aliases[i.fqn]): at for i, at in places.items() if i.fqn in aliases}
    with TemporaryDirectory() as scratch, store.filling(folder) as path:
        results = [WriteResult(index, at.length, at) for index, at in places.items()]
        _RepeatableWriter(scratch).finish(md.Metadata(tensors, {key: paths[key] for key in tensors}), [results])
        files[METADATA] = checksum_of(Path(scratch, METADATA))
        _write(path / METADATA, Path(scratch, METADATA).read_bytes())
        _write(path / MANIFEST, msgspec.json.encode(Manifest(_FORMAT, workers, files)))


def _as_lightning_has_it(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Its `ModelParallelStrategy`, that is, which knows an optimizer's parameters by name."""
    state = {"state_dict": dict(checkpoint.get("state_dict", {}))}
    optimizers = zip(checkpoint.get("optimizer_states", ()), checkpoint[LAYOUT]["optimizers"], strict=False)
    for number, (saved, names) in enumerate(optimizers):
        state[f"optimizer_{number}"] = named = copy.copy(saved)
        if saved.keys() >= {"state", "param_groups"}:
            named["state"] = {names.get(key, key): value for key, value in saved["state"].items()}
            named["param_groups"] = [g | {"params": [names[key] for key in g["params"]]} for g in saved["param_groups"]]
    return state


def _item_for(key: str, value: Any, part: shards.Description | None, index: int) -> WriteItem | None:
    """None if another worker writes it. The first writes all that is not sharded."""
    if not (part["is_first"] if part else index == 0):
        return None
    if not isinstance(value, Tensor):
        return WriteItem(md.MetadataIndex(key), WriteItemType.BYTE_IO)
    size, offsets = torch.Size(part["shape"] if part else value.shape), part and part["offsets"]
    if size.numel() and not value.numel():
        return None
    chunk = md.ChunkStorageMetadata(torch.Size(offsets or [0] * len(size)), value.shape)
    data = TensorWriteData(chunk, md.TensorProperties(value.dtype), size)
    return WriteItem(md.MetadataIndex(key, chunk.offsets), WriteItemType.SHARD, tensor_data=data)


def _receipt_file(index: int) -> str:
    return f"worker-{index}.receipt"


def _save(value: dict[str, Any], path: Path) -> str:
    with path.open("wb") as file:
        checksum = save(value, file)
        file.flush()
        os.fsync(file.fileno())
    return checksum


def _write(path: Path, data: bytes) -> None:
    draft = path.with_name(f"{path.name}.{secrets.token_hex(8)}")
    with draft.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
