"""Snapshots on disk: atomic write, check and lookup. Knows nothing of Lightning or torch.distributed."""

from lightning_ft.snapshots.folder import SnapshotFolder
from lightning_ft.snapshots.format import Entry

__all__ = ["Entry", "SnapshotFolder"]
