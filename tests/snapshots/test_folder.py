import errno
import fcntl
import os
import resource
import sys
from pathlib import Path

import pytest
import torch

from lightning_ft.errors import ConfigurationError, SnapshotError
from lightning_ft.snapshots import SnapshotFolder, local
from tests.snapshots.processes import in_child

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture
def folder(tmp_path):
    return SnapshotFolder(tmp_path / "snapshots")


def write(folder, step, *, run="a", generation=1, keep=10, revision=0, content=None):
    checkpoint = {"step": step, "content": content, "weights": torch.arange(10_000.0)}
    return folder.write(checkpoint, run=run, generation=generation, step=step, keep=keep, revision=revision)


def files(folder):
    return set(folder.path.iterdir())


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


def test_a_missing_folder_has_no_snapshot_and_is_not_created(folder):
    assert folder.latest() is None
    assert not folder.path.exists()


def test_order_is_by_step_then_generation_and_not_by_text_or_time(folder):
    newest = write(folder, 100_000_000, generation=10)
    os.utime(newest, (0, 0))
    write(folder, 100_000_000, generation=9)
    write(folder, 99_999_999, generation=11)

    assert folder.latest().path == newest


def test_latest_selects_by_run_and_generation(folder):
    old_generation = write(folder, 30)
    new_generation = write(folder, 20, generation=2)
    other_run = write(folder, 40, run="b")

    assert folder.latest().path == other_run
    assert folder.latest("a").path == old_generation
    assert folder.latest("a", min_generation=2).path == new_generation
    assert folder.latest("c") is None


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: data[:100], lambda data: b"", lambda data: data + b"\0", flip_a_bit],
    ids=["last byte lost", "torn", "empty", "too long", "bit flipped"],
)
def test_a_damaged_file_is_passed_over_with_a_warning(folder, damage):
    whole, damaged = write(folder, 1), write(folder, 2)
    damaged.write_bytes(damage(damaged.read_bytes()))

    with pytest.warns(UserWarning, match=damaged.name):
        assert folder.latest().path == whole


def test_an_unreadable_file_is_an_error_rather_than_a_fresh_start(folder, monkeypatch):
    def deny(path):
        raise PermissionError(errno.EACCES, "Permission denied")

    write(folder, 1)
    monkeypatch.setattr(local, "checksum_of", deny)  # root may read anything
    with pytest.raises(SnapshotError, match="Permission denied"):
        folder.latest()


def test_foreign_files_are_neither_found_nor_touched(folder):
    real = write(folder, 1)
    for name in ["last.ckpt", "epoch=9-step=900.ckpt", "step-900.ckpt", f"{real.name}.bak", ".notes.tmp"]:
        (folder.path / name).write_bytes(real.read_bytes())
    (folder.path / real.name.replace("00000001", "00000900", 1)).mkdir()
    (folder.path / "loop").symlink_to("loop")
    foreign = files(folder) - {real}

    assert folder.latest().path == real
    new = write(folder, 1000, keep=1)
    assert files(folder) == foreign | {new}


def test_a_reader_overtaken_by_a_prune_finds_the_new_snapshot(folder, monkeypatch):
    checksum_of = local.checksum_of

    def overtake(path):
        monkeypatch.undo()
        write(SnapshotFolder(folder.path), 2, keep=1)
        return checksum_of(path)

    write(folder, 1)
    monkeypatch.setattr(local, "checksum_of", overtake)
    assert folder.latest().step == 2


def test_pruning_keeps_the_newest_of_this_run_and_all_of_any_other(folder):
    other = write(folder, 1, run="b")
    paths = [write(folder, step, keep=2) for step in range(2, 7)]

    assert files(folder) == {other, *paths[-2:]}


def test_pruning_spares_later_steps_and_later_generations(folder):
    later = {write(folder, 50), write(folder, 10, generation=2)}

    late = write(folder, 20, keep=1)

    assert files(folder) == later | {late}


def test_a_damaged_file_does_not_use_up_keep(folder):
    whole, damaged = write(folder, 1), write(folder, 2)
    damaged.write_bytes(b"")
    restarted = SnapshotFolder(folder.path)

    with pytest.warns(UserWarning, match="corrupt"):
        third = write(restarted, 3, keep=2)
    assert whole in files(folder)
    fourth = write(restarted, 4, keep=2)
    assert files(folder) == {third, fourth}


def test_writing_a_step_again_supersedes_it_and_does_not_use_up_keep(folder):
    earlier_step = write(folder, 1, keep=2)
    seen = set()
    for content in [*range(11), 10]:
        path = write(SnapshotFolder(folder.path), 2, keep=2, content=content)

        assert path not in seen
        assert folder.latest().path == path
        assert files(folder) == {earlier_step, path}
        seen.add(path)


def test_the_file_is_synced_then_renamed_then_the_folder_synced_and_only_then_pruned(folder, monkeypatch):
    old = write(folder, 1)
    seen = []
    fsync = os.fsync

    def spy(descriptor):
        is_folder = os.path.samestat(os.fstat(descriptor), folder.path.stat())
        seen.append(("folder" if is_folder else "file", len(list(folder.path.glob("*.ckpt")))))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    write(folder, 2, keep=1)

    assert seen == [("file", 1), ("folder", 2)]
    assert not old.exists()


@pytest.mark.parametrize("room", ["nothing", "half", "all but a byte"])
def test_a_write_that_runs_out_of_room_names_the_cause_and_leaves_all_as_it_was(folder, room):
    old = write(folder, 1)
    size = old.stat().st_size
    limit = {"nothing": 0, "half": size // 2, "all but a byte": size - 1}[room]

    def write_without_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(SnapshotError, match=r"step 2 .*File too large"):
            write(folder, 2, keep=1)

    in_child(write_without_room)
    assert files(folder) == {old}
    assert folder.latest().path == old


def test_a_checkpoint_that_cannot_be_pickled_leaves_all_as_it_was(folder):
    old = write(folder, 1)
    with pytest.raises(SnapshotError, match="lambda"):
        write(folder, 2, keep=1, content=lambda: None)
    assert files(folder) == {old}


def test_a_failed_prune_is_only_a_warning(folder, monkeypatch):
    def deny(*args, **kwargs):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    write(folder, 1)
    monkeypatch.setattr(Path, "unlink", deny)
    with pytest.warns(UserWarning, match="Cannot prune"):
        new = write(folder, 2, keep=1)
    assert folder.latest().path == new


def test_without_locks_only_old_drafts_are_removed(folder, monkeypatch):
    def no_locks(*args):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    folder.probe()
    old, recent = (folder.path / f".{stem}.0123456789abcdef.ft-draft" for stem in ("old", "recent"))
    old.touch()
    recent.touch()
    os.utime(old, (0, 0))

    new = write(folder, 1)

    assert files(folder) == {recent, new}


def test_a_file_in_place_of_the_folder_is_an_error(folder):
    folder.path.write_text("mine")
    for action in (folder.latest, folder.probe, lambda: write(folder, 1)):
        with pytest.raises(SnapshotError, match="Not a directory"):
            action()
    assert folder.path.read_text() == "mine"


@pytest.mark.parametrize("path", ["https://host/run", Path("ftp://host/run"), "simplecache::s3://bucket"])
def test_other_urls_than_a_buckets_are_refused(path):
    with pytest.raises(ConfigurationError, match="URL"):
        SnapshotFolder(path)


@pytest.mark.parametrize(
    ("scheme", "extra"),
    [("s3", "s3"), ("s3a", "s3"), ("gs", "gs"), ("gcs", "gs"), ("abfs", "abfs"), ("abfss", "abfs"), ("az", "abfs")],
)
def test_a_url_without_its_backend_names_the_extra(monkeypatch, scheme, extra):
    for module in ("s3fs", "gcsfs", "gcsfs.core", "adlfs"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ConfigurationError, match=rf"lightning-ft\[{extra}\]"):
        SnapshotFolder(f"{scheme}://bucket/run")


@pytest.mark.parametrize("path", ["", None, 3, b"bytes", "a\0b"])
def test_what_is_not_a_path_is_refused(path):
    with pytest.raises(ConfigurationError, match="dirpath="):
        SnapshotFolder(path)


def test_home_and_relative_paths_are_resolved_once(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    at_home, relative = SnapshotFolder("~/a"), SnapshotFolder("12:30/b")
    monkeypatch.undo()

    assert write(at_home, 1).parent == tmp_path / "home/a"
    assert write(relative, 1).parent == tmp_path / "12:30/b"
