"""The path that gs:// and abfs:// take, on fsspec's file system in memory. test_s3.py has the faults of a server."""

import pickle
import threading

import pytest
import torch
from fsspec.implementations.memory import MemoryFileSystem

from lightning_ft import ConfigurationError, SnapshotError, latest_snapshot
from lightning_ft.snapshots import SnapshotFolder, remote, stores
from lightning_ft.snapshots.format import Label


class Buckets(MemoryFileSystem):
    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.rpartition("://")[2])


@pytest.fixture
def fs(monkeypatch):
    monkeypatch.setattr(Buckets, "store", {})
    monkeypatch.setattr(Buckets, "pseudo_dirs", ["", "/bucket"])
    monkeypatch.setattr(remote, "_FILE_SYSTEMS", {})
    for scheme in ("gs", "abfs"):
        monkeypatch.setitem(stores.BACKENDS, scheme, f"{__name__}:Buckets")
    return Buckets(skip_instance_cache=True)


@pytest.fixture
def folder(fs):
    return SnapshotFolder("gs://bucket/run")


def write(folder, step):
    return folder.write({"weights": torch.full((1000,), step)}, run="a", generation=1, step=step, keep=2)


def test_snapshots_are_found_verified_and_pruned(folder, fs, monkeypatch):
    monkeypatch.setattr(remote, "_READ_BYTES", 1000)
    assert latest_snapshot(folder.path) is None
    folder.probe()
    _, older, newest = (write(folder, step) for step in (1, 2, 3))

    assert {f"gs:/{path}" for path in fs.find(folder.path)} == {older, newest}
    assert pickle.loads(pickle.dumps(folder)).latest().path == newest
    assert torch.load(fs.open(newest))["weights"][0] == 3

    fs.pipe_file(newest, b"damaged")
    with pytest.warns(UserWarning, match="corrupt"):
        assert latest_snapshot(folder.path) == older


def test_an_object_is_never_overwritten(folder, fs):
    label = Label(1, 1, 0, 0, "a")
    name = folder._store.publish({}, label)
    assert folder._store.publish({}, label) == name

    fs.pipe_file(f"{folder.path}/{name}", b"other content")
    with pytest.raises(FileExistsError):
        folder._store.publish({}, label)
    assert fs.cat_file(f"{folder.path}/{name}") == b"other content"


def test_a_missing_bucket_is_an_error_and_never_an_empty_folder(fs):
    with pytest.raises(SnapshotError, match="there is no bucket gs://other"):
        latest_snapshot("gs://other/run")


def test_an_upload_that_outlives_its_deadline_fails_and_still_sends_its_own_file(folder, monkeypatch, tmp_path):
    go_on, done = threading.Event(), threading.Event()

    def put_late(*arguments, **options):
        go_on.wait()
        MemoryFileSystem.put_file(*arguments, **options)
        done.set()

    monkeypatch.setattr(Buckets, "put_file", put_late)
    monkeypatch.setattr(remote, "PATIENCE_S", 1.0)
    with pytest.raises(SnapshotError, match="did not serve upload within 1 s"):
        write(folder, 1)
    with (tmp_path / "other").open("wb"):  # takes the descriptor that the write has given up
        go_on.set()
        assert done.wait(60)

    assert [finding.damage for finding in folder.survey(verify=True)] == [None]


@pytest.mark.parametrize(
    ("url", "path"),
    [
        ("GCS:/bucket//run/", "gs://bucket/run"),
        ("az://container", "abfs://container"),
        ("abfss://container@account.dfs.core.windows.net/run", "abfs://container@account.dfs.core.windows.net/run"),
    ],
)
def test_aliases_mean_the_same_folder(fs, url, path):
    assert SnapshotFolder(url).path == path


@pytest.mark.parametrize("url", ["abfs://user:secret@host/run", "abfs://container/a#b", "gs://bucket/a?b", "gs://"])
def test_a_url_that_the_backend_would_read_otherwise_is_refused(fs, url):
    with pytest.raises(ConfigurationError, match="dirpath=") as caught:
        SnapshotFolder(url)
    assert "secret" not in str(caught.value)
