"""A sharded checkpoint's folder, and the manifest by which it is checked. Reading that needs no torch.

__<n>_0.distcp, .metadata   the weights and the optimizers' states, as `torch.distributed.checkpoint` has them
meta.pt                     the rest, as Lightning's distributed checkpoints have it
worker-<n>.pt               a worker's whole checkpoint, with a reference in place of each sharded tensor
worker-<n>.receipt          what that worker has written, for whoever writes the last three
manifest.json               each file's XXH3-64, written last
"""

import msgspec

from lightning_ft.snapshots.stores import Store

MANIFEST, METADATA, META = "manifest.json", ".metadata", "meta.pt"


class Manifest(msgspec.Struct):
    format: int
    workers: int
    files: dict[str, str]


class Damaged(Exception):
    """Its text completes "The snapshot is damaged: "."""


def worker_file(index: int) -> str:
    return f"worker-{index}.pt"


def read_manifest(store: Store, folder: str) -> Manifest:
    try:
        manifest = msgspec.json.decode(store.read(f"{folder}/{MANIFEST}"), type=Manifest)
    except FileNotFoundError:
        raise Damaged(f"it has no {MANIFEST}") from None
    except (msgspec.DecodeError, UnicodeError):
        raise Damaged(f"its {MANIFEST} cannot be read") from None
    workers = range(min(manifest.workers, len(manifest.files) + 1))
    if not workers or not manifest.files.keys() >= {METADATA, META, *map(worker_file, workers)}:
        raise Damaged(f"its {MANIFEST} leaves files out")
    if any("/" in name for name in manifest.files):
        raise Damaged(f"its {MANIFEST} names files outside it")
    return manifest


def check_file(store: Store, folder: str, name: str, manifest: Manifest) -> None:
    try:
        if name not in manifest.files or store.checksum_of(f"{folder}/{name}") != manifest.files[name]:
            raise Damaged(f"the checksum of {name} does not match")
    except FileNotFoundError:
        raise Damaged(f"{name} is missing") from None


def damage_to(store: Store, folder: str) -> str | None:
    try:
        manifest = read_manifest(store, folder)
        for name in manifest.files:
            check_file(store, folder, name, manifest)
    except Damaged as damage:
        return str(damage)
    return None


def size_of(store: Store, folder: str) -> int:
    """0 if it is damaged so that nobody can tell."""
    try:
        return sum(store.size_of(f"{folder}/{name}") for name in (MANIFEST, *read_manifest(store, folder).files))
    except (Damaged, FileNotFoundError):
        return 0
