import asyncio
import functools
import gc
import json
import os
import secrets
import threading
import weakref
from pathlib import Path

import psutil
import pytest
import torch

from lightning_ft import Fault, FaultInjector, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.cli.main import main
from lightning_ft.snapshots import SnapshotFolder, remote
from lightning_ft.snapshots.format import Label
from tests.cluster.servers import freeze
from tests.harness import Net, assert_bit_equal, fit, wait_until
from tests.sharding import programs as sharded
from tests.snapshots.processes import Child, in_child
from tests.snapshots.s3_server import Gateway, Storage, aim_at, needs_server, relay
from tests.snapshots.test_one_live_job import check_a_frozen_holder_is_fenced

s3fs = pytest.importorskip("s3fs", reason="the s3 extra is not installed")

pytestmark = needs_server
BUCKET = "snapshots"
SMALL, LARGE = 200_000, remote.PART_BYTES * 2 + 200_000
sizes = pytest.mark.parametrize("size", [SMALL, LARGE], ids=["one request", "in parts"])


@pytest.fixture(scope="module")
def storage(tmp_path_factory):
    with Storage(tmp_path_factory.mktemp("s3")) as storage:
        yield storage


@pytest.fixture(scope="module")
def gateway(storage):
    with Gateway(storage) as gateway, pytest.MonkeyPatch.context() as monkeypatch:
        aim_at(gateway.port, monkeypatch)
        call("create_bucket")
        yield gateway


@pytest.fixture
def folder(gateway):
    return SnapshotFolder(f"s3://{BUCKET}/{secrets.token_hex(4)}/my run é")


def call(method, **arguments):
    return client().call_s3(method, Bucket=BUCKET, **arguments)


def client():
    return client_of(os.getpid(), os.environ["AWS_ENDPOINT_URL"])


@functools.cache  # not fsspec's cache, for the reason given at `remote._FILE_SYSTEMS`
def client_of(pid, endpoint):
    return s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True, use_listings_cache=False)


def before_each_request(monkeypatch, hook):
    """`hook(method, arguments)` may change the arguments, wait or raise."""
    stock = s3fs.S3FileSystem._call_s3

    async def hooked(fs, method, *defaults, **arguments):
        hook(method, arguments)
        return await stock(fs, method, *defaults, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", hooked)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", s3fs.core.sync_wrapper(hooked))


def refusal(code):
    return s3fs.errors.translate_boto_error(s3fs.core.ClientError({"Error": {"Code": code}}, "Request"))


def key_of(url):
    return url.removeprefix(f"s3://{BUCKET}/")


def objects(folder):
    listing = call("list_objects_v2", Prefix=key_of(folder.path))
    return {f"s3://{BUCKET}/{item['Key']}" for item in listing.get("Contents", [])}


def uploads(folder):
    return call("list_multipart_uploads", Prefix=key_of(folder.path)).get("Uploads", [])


def write(folder, step, size=SMALL, *, run="a", keep=10):
    checkpoint = {"step": step, "weights": torch.arange(size // 4, dtype=torch.int32)}
    return folder.write(checkpoint, run=run, generation=1, step=step, keep=keep)


def test_snapshots_are_found_verified_and_pruned(folder, capsys):
    assert latest_snapshot(folder.path) is None
    folder.probe()
    other_run, _, older, newest = write(folder, 0, run="b"), *(write(folder, step, keep=2) for step in (1, 2, 3))
    foreign = {f"{folder.path}/last.ckpt", f"{folder.path}/below/{Path(newest).name}"}
    for url in foreign:
        call("put_object", Key=key_of(url), Body=b"mine")

    assert latest_snapshot(Path(folder.path)) == newest
    assert objects(folder) == {other_run, older, newest, *foreign}

    call("put_object", Key=key_of(newest), Body=b"damaged")
    with pytest.warns(UserWarning, match="corrupt"):
        assert latest_snapshot(folder.path) == older
    assert main(["snapshots", folder.path, "--json"]) == 3
    assert [row["state"] for row in json.loads(capsys.readouterr().out)["snapshots"]] == ["damaged", "whole", "whole"]


def test_a_listing_of_several_pages_is_read_to_its_end(folder, monkeypatch):
    written = [write(folder, step) for step in range(3)]
    pages = []

    def one_to_a_page(method, arguments):
        if method == "list_objects_v2":
            pages.append(arguments)
            arguments["MaxKeys"] = 1

    before_each_request(monkeypatch, one_to_a_page)
    assert latest_snapshot(folder.path) == written[-1]
    assert len(pages) >= 3


@sizes
def test_a_writer_killed_in_mid_upload_leaves_no_snapshot_and_the_next_clears_up(folder, gateway, size):
    first = write(folder, 1)

    def write_through(port):
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{port}"
        write(folder, 2, size, keep=1)

    with relay(gateway.port, hold_after=size * 3 // 4) as way, Child(lambda _: write_through(way.port)) as writer:
        assert way.receive() == "struck"
        writer.kill()

    assert objects(folder) == {first}
    assert len(uploads(folder)) == (size == LARGE)
    third = write(folder, 3, size, keep=1)
    assert latest_snapshot(folder.path) == third
    assert objects(folder) == {third} and not uploads(folder)


@sizes
def test_a_lost_reply_to_the_last_request_still_gives_one_whole_snapshot(folder, gateway, monkeypatch, size):
    with relay(gateway.port, lose_reply_to=b"if-none-match") as way, monkeypatch.context() as patch:
        aim_at(way.port, patch)
        path = write(folder, 1, size)
        assert way.receive() == "struck"

    assert objects(folder) == {path} == {latest_snapshot(folder.path)}


@sizes
def test_an_object_is_never_overwritten(folder, size):
    checkpoint, label = {"weights": torch.zeros(size // 4)}, Label(1, 1, 0, 0, "a")
    key = f"{key_of(folder.path)}/{folder._store.publish(checkpoint, label)}"
    call("put_object", Key=key, Body=b"other content")
    with pytest.raises(FileExistsError):
        folder._store.publish(checkpoint, label)

    assert client().cat_file(f"{BUCKET}/{key}") == b"other content"
    assert not uploads(folder)


@sizes
def test_a_store_without_conditional_writes_or_a_list_of_uploads_will_do(folder, monkeypatch, size):
    def with_less(method, arguments):
        if "IfNoneMatch" in arguments:
            raise refusal("NotImplemented")
        if method == "list_multipart_uploads":
            raise refusal("AccessDenied")

    before_each_request(monkeypatch, with_less)
    assert write(folder, 1, size) == latest_snapshot(folder.path)


def pause_before_completing(child, monkeypatch):
    def pause(method, arguments):
        if method == "complete_multipart_upload":
            monkeypatch.undo()
            child.send("uploaded")
            child.receive()

    before_each_request(monkeypatch, pause)


def write_with_a_pause(folder, step):
    def target(child):
        pause_before_completing(child, pytest.MonkeyPatch())
        return write(folder, step, LARGE, keep=1)

    return Child(target)


def test_a_late_writer_whose_upload_was_cleared_away_harms_nothing(folder):
    with write_with_a_pause(folder, 1) as writer:
        assert writer.receive() == "uploaded"
        newer = write(folder, 2, keep=1)
        assert not uploads(folder)
        writer.send("go on")
        late = writer.receive()

    assert objects(folder) == {late, newer}
    assert [finding.damage for finding in folder.survey(verify=True)] == [None, None]


def test_an_upload_outlasts_a_server_that_dies_and_returns(folder, storage, monkeypatch):
    def target(child):
        def report_failure(caught_exception, **_):
            if caught_exception:
                child.send("failed")

        folder.latest()
        remote._FILE_SYSTEMS[os.getpid(), f"s3://{BUCKET}"].s3.meta.events.register("needs-retry.s3", report_failure)
        pause_before_completing(child, pytest.MonkeyPatch())
        return write(folder, 1, LARGE)

    with Gateway(storage) as gateway:
        aim_at(gateway.port, monkeypatch)
        with Child(target) as writer:
            assert writer.receive() == "uploaded"
            gateway.kill()
            writer.send("go on")
            assert writer.receive() == "failed"
            gateway.start()
            while (path := writer.receive()) == "failed":
                pass
        assert latest_snapshot(folder.path) == path


@pytest.mark.parametrize("fault", ["dead", "frozen"])
def test_a_server_that_stays_away_is_an_error_and_never_an_empty_folder(folder, storage, monkeypatch, fault):
    with Gateway(storage) as gateway:
        aim_at(gateway.port, monkeypatch)
        monkeypatch.setattr(remote, "PATIENCE_S", 0.5)
        gateway.kill() if fault == "dead" else freeze(gateway.process.pid)
        for action in (folder.latest, lambda: write(folder, 1)):
            with pytest.raises(SnapshotError, match=rf"{folder.path}.*did not serve list_\w+ within 0.5 s"):
                action()


def test_wrong_credentials_and_a_wrong_bucket_are_named(folder, gateway, monkeypatch):
    with pytest.raises(SnapshotError, match="NoSuchBucket"):
        latest_snapshot("s3://no-such-bucket/run")
    aim_at(gateway.port, monkeypatch)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for action in (folder.latest, folder.probe):
        with pytest.raises(SnapshotError, match="SignatureDoesNotMatch"):
            action()


def test_rotated_keys_are_picked_up_without_a_failed_write(folder):
    write(folder, 1)
    fs = remote._FILE_SYSTEMS[os.getpid(), f"s3://{BUCKET}"]
    fs.key, fs.secret = "retired", "retired"
    fs.connect(refresh=True)
    with pytest.raises(PermissionError):
        fs.ls(BUCKET)

    assert write(folder, 2) == latest_snapshot(folder.path)


def test_a_missing_file_of_credentials_is_an_error_and_never_an_empty_folder(folder, gateway, monkeypatch, tmp_path):
    aim_at(gateway.port, monkeypatch)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setenv("AWS_ROLE_ARN", "arn:aws:iam::000000000000:role/test")
    monkeypatch.setenv("AWS_WEB_IDENTITY_TOKEN_FILE", str(tmp_path / "no-token"))
    with pytest.raises(SnapshotError, match="no-token"):
        folder.latest()


def test_an_unknown_answer_is_an_error_and_never_a_damaged_snapshot(folder, monkeypatch):
    def refuse_reads(method, arguments):
        if method == "get_object":
            raise refusal("SomethingNew")

    write(folder, 1)
    before_each_request(monkeypatch, refuse_reads)
    with pytest.raises(SnapshotError, match="SomethingNew"):
        folder.latest()


def test_nothing_piles_up_for_a_fork_to_inherit_and_a_running_event_loop_is_no_obstacle(folder):
    async def as_in_a_notebook(step):
        return write(folder, step), latest_snapshot(folder.path)

    def held():
        # The threads that keep deadlines end just after their calls return.
        wait_until(lambda: not any(thread.name.startswith("lightning-ft") for thread in threading.enumerate()))
        return psutil.Process().num_fds(), threading.active_count()

    def use():
        gc.freeze()  # What earlier tests have left to the collector may hold descriptors.
        asyncio.run(as_in_a_notebook(1))  # fsspec's thread and its connection stay, once for the process
        before = held()
        written, found = asyncio.run(as_in_a_notebook(2))
        assert written == found
        assert held() == before

    in_child(use)


def test_a_fork_and_its_parent_both_go_on_after_the_parent_has_used_the_bucket(folder):
    def in_the_fork():
        path = write(folder, 2, LARGE)
        gc.collect()
        assert parents() is not None  # its finalizer would break the parent's connections
        return path

    write(folder, 1)
    parents = weakref.ref(remote._FILE_SYSTEMS[os.getpid(), f"s3://{BUCKET}"])
    assert in_child(in_the_fork) == latest_snapshot(folder.path)
    assert write(folder, 3) == latest_snapshot(folder.path)


def test_a_bucket_has_one_live_job(folder, monkeypatch):
    check_a_frozen_holder_is_fenced(folder.path, monkeypatch)


def test_a_run_resumes_from_the_bucket_after_all_replicas_die_and_after_a_restart(folder, tmp_path):
    def train(root, *callbacks, **options):
        callbacks = [Snapshot(folder.path, every_n_steps=2, keep=2), *callbacks]
        return fit(tmp_path / root, devices=2, callbacks=callbacks, ckpt_path=latest_snapshot(folder.path), **options)

    def everything():
        reference = fit(tmp_path / "reference", devices=2, max_epochs=2)
        first = train("first", FaultInjector([Fault(0, 5, "kill"), Fault(1, 5, "kill")]), max_epochs=1)
        assert len(first.events("generation")) == 1 and first.events("generation")[0]["step"] > 0
        # This starts fsspec's shared event loop, and caches a file system, in the process that forks the replicas.
        Net.load_from_checkpoint(latest_snapshot(folder.path))
        second = train("second", max_epochs=2)
        assert min(event["step"] for event in second.events("snapshot")) > first.trainer.global_step
        assert_bit_equal(second, reference)
        assert len(objects(folder)) == 2

    with Child(lambda _: everything()) as child:  # so that Lightning's cached file system does not outlive the test
        child.receive(240)


def test_a_sharded_run_writes_prunes_and_resumes_from_a_bucket(folder, tmp_path):
    def run(root, *faults):
        callbacks = [FaultInjector(faults), Snapshot(folder.path, every_n_steps=2, keep=2)]
        return sharded.fit(tmp_path / root, replicas=1, callbacks=callbacks, max_epochs=2)

    struck = run("struck", Fault(1, 7))
    sharded.assert_same_bits(struck, sharded.fit(tmp_path / "reference", replicas=1, max_epochs=2))
    assert [event["step"] for event in struck.events("generation")] in ([4], [6])
    assert [(each.entry.step, each.damage) for each in folder.survey(verify=True)] == [(10, None), (8, None)]
    # By their objects, since this server goes on listing an emptied folder for some minutes.
    objects = folder.store._call("list_objects", lambda fs: fs.find(folder.path))
    assert len({name.rpartition("/")[0] for name in objects if ".ft2/" in name}) == 2
