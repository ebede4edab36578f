"""Format 1 is promised for ever. Never edit these literals to make a test pass."""

import base64
import re
import zlib

import pytest
import torch
import xxhash

from lightning_ft.errors import SnapshotError
from lightning_ft.snapshots import SnapshotFolder

FORMAT_1_NAME = "step-00000100-gen-2-rev-1.0-run-9f3c2a1b-64d60a62e25d8f10.ft1.ckpt"
FORMAT_1_BYTES = zlib.decompress(
    base64.b64decode(
        "eNqlVD1v00AYPjupnbqQpF0KHSqxoIDA8Uc+qSDIQl48EIqQIhbLsY/Uwo1z9iUVSEiVUAZGkGBkQ4hfwM9A3ZEYmJhYGRi4i6lrOyTQ8krW"
        "yed7Pvz6ed01cnkACgUwV2WwAazA3nMnsOpY2BJHjz1dK4KHqTpknyFQ6a0RwMDz+5ZnhhiOEGM4PYHshdjC0HRcGyNyMNfjyN4BdAd7GOVt"
        "7BN60Rxj1wsFM4D9ses5JobD0A/MiSKglUqlx89Y/MAaQMRFEEH3fAvfjzYFxPcYckZChV6OrPZojFYNFiPhngEMdorWDGaKzr2wbd/zoI1d"
        "fxgKdwMHBtC5Q3wJ6PyVXVTEqLSLyuFY7Bp84Uv1x/sjwkWv7sIGbYKrcYPER36wb2FzAoOQKOja5UyfFpVM9T5+//ycvgOzVG8LNE/0frfE"
        "tDx3MNyHQ6xr6j9KpqpRowY6B+gbSyTYpQbWQSc20H+CoU+7qGs7Z9E9Ls/F2IPUw/Tm14s0HtxSD0VwK5XKqqRrN/7DAACHHUJ7mzqYvOuI"
        "VLKw1EEJ7MQO4s/dPKsFVaDKR28HD/7e/22gnARg9vIhDFySgKcWjbXpOromntKIXG8qLbndrstyq15r1FRJaUgNuS3Xmg1JlhVVqamq1FSp"
        "y9XXPz9UiI/KzCVDzcY+kyNTnnOe/Y9k0ckB2EwhLzFg0ZBlSZIh3kqRvEySzE1OlicZxPUUzwYL5gcgC0+mqJiCv2FBJrtZbDIHpRT2Qg5k"
        "U5cFJz/Pdgr8KgH+c3C6BsddO45Z7nqM5DPrJyZaW/loJbjZI56L7qM/2AoXYfjZ+ejsLxNka2I="
    )
)


def test_a_format_1_file_is_found_and_loads(tmp_path):
    (tmp_path / FORMAT_1_NAME).write_bytes(FORMAT_1_BYTES)

    entry = SnapshotFolder(tmp_path).latest()

    assert (entry.path.name, entry.step, entry.generation, entry.run) == (FORMAT_1_NAME, 100, 2, "9f3c2a1b")
    checkpoint = torch.load(entry.path, weights_only=True)
    assert checkpoint["global_step"] == 100
    assert checkpoint["state_dict"]["weight"].tolist() == [1.0, 2.0]


def test_the_writer_writes_format_1_and_nothing_else(tmp_path):
    path = SnapshotFolder(tmp_path).write({}, run="9f3c2a1b", generation=2, step=100, revision=1, keep=1)

    checksum = xxhash.xxh3_64_hexdigest(path.read_bytes())
    assert path.name == f"step-00000100-gen-2-rev-1.0-run-9f3c2a1b-{checksum}.ft1.ckpt"
    assert re.fullmatch(r"[a-z0-9.-]+", path.name), "it must be safe to type into a Hydra override"
    assert list(tmp_path.iterdir()) == [path]


def test_a_newer_format_is_an_error_rather_than_a_silent_step_back(tmp_path):
    (tmp_path / FORMAT_1_NAME).write_bytes(FORMAT_1_BYTES)
    (tmp_path / "step-of-unknown-layout.ft3.ckpt").write_bytes(b"?")

    with pytest.raises(SnapshotError, match=r"ft3\.ckpt has a newer snapshot format.*Upgrade"):
        SnapshotFolder(tmp_path).latest()


@pytest.mark.parametrize(("run", "step"), [("../up", 1), ("", 1), ("a", -1)])
def test_a_name_that_could_not_be_read_back_is_refused(tmp_path, run, step):
    with pytest.raises(SnapshotError, match="Cannot name"):
        SnapshotFolder(tmp_path).write({}, run=run, generation=1, step=step, keep=1)
    assert not list(tmp_path.iterdir())
