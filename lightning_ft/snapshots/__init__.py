"""Snapshots on a disk or in a bucket: atomic write, check and lookup. No Lightning, and no collectives."""

from lightning_ft.snapshots.folder import Finding, SnapshotFolder
from lightning_ft.snapshots.format import Entry

__all__ = ["Entry", "Finding", "SnapshotFolder"]
