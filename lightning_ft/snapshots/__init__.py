"""Snapshots on a disk or in a bucket: atomic write, check and lookup. Free of Lightning and torch.distributed."""

from lightning_ft.snapshots.folder import Finding, SnapshotFolder
from lightning_ft.snapshots.format import Entry

__all__ = ["Entry", "Finding", "SnapshotFolder"]
