import asyncio
import json
import os
import secrets
import threading
from pathlib import Path

import psutil
import pytest
import torch

from lightning_ft import Fault, FaultInjector, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.cli.main import main
from lightning_ft.snapshots import SnapshotFolder
from lightning_ft.snapshots.format import Label
from tests.cluster.servers import freeze
from tests.harness import Net, assert_bit_equal, fit
from tests.snapshots.processes import Child, in_child
from tests.snapshots.s3_server import Gateway, Storage, aim_at, needs_server, relay

s3 = pytest.importorskip("lightning_ft.snapshots.s3", reason="the s3 extra is not installed", exc_type=ImportError)
s3_client = pytest.importorskip("lightning_ft.snapshots.s3_client")

pytestmark = needs_server
BUCKET = "snapshots"
SMALL, LARGE = 200_000, s3.PART_BYTES * 2 + 200_000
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
    with s3_client.connect(BUCKET) as client:
        return client.call(method, **arguments)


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
    stock = s3_client.Client.call

    def one_to_a_page(client, method, **arguments):
        return stock(client, method, **arguments, **({"MaxKeys": 1} if method == "list_objects_v2" else {}))

    monkeypatch.setattr(s3_client.Client, "call", one_to_a_page)
    assert latest_snapshot(folder.path) == written[-1]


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
    with folder._store.open() as files:
        key = f"{key_of(folder.path)}/{files.publish(checkpoint, label)}"
        call("put_object", Key=key, Body=b"other content")
        with pytest.raises(FileExistsError):
            files.publish(checkpoint, label)

    assert call("get_object", Key=key)["Body"] == b"other content"
    assert not uploads(folder)


def test_a_store_without_conditional_writes_or_a_list_of_uploads_will_do(folder, monkeypatch):
    stock = s3_client.Client.call

    def with_less(client, method, **arguments):
        if "IfNoneMatch" in arguments:
            raise s3_client.Refused(501, "NotImplemented", "")
        if method == "list_multipart_uploads":
            raise s3_client.Refused(403, "AccessDenied", "")
        return stock(client, method, **arguments)

    monkeypatch.setattr(s3_client.Client, "call", with_less)
    assert write(folder, 1) == latest_snapshot(folder.path)


def pause_before_completing(child, monkeypatch):
    stock = s3_client.Client.call

    def call_later(client, method, **arguments):
        if method == "complete_multipart_upload":
            monkeypatch.undo()
            child.send("uploaded")
            child.receive()
        return stock(client, method, **arguments)

    monkeypatch.setattr(s3_client.Client, "call", call_later)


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
        stock = s3_client._raise_unless_transient
        s3_client._raise_unless_transient = lambda error: (stock(error), child.send("failed"))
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
        monkeypatch.setattr(s3_client, "PATIENCE_S", 0.5)
        gateway.kill() if fault == "dead" else freeze(gateway.process.pid)
        for action in (folder.latest, lambda: write(folder, 1)):
            with pytest.raises(SnapshotError, match=rf"{folder.path}.*did not serve list_\w+ within 0.5 s"):
                action()


def test_wrong_credentials_and_a_wrong_bucket_are_named(folder, monkeypatch):
    with pytest.raises(SnapshotError, match="NoSuchBucket"):
        latest_snapshot("s3://no-such-bucket/run")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    for action in (folder.latest, folder.probe):
        with pytest.raises(SnapshotError, match="SignatureDoesNotMatch"):
            action()


def test_nothing_is_left_for_a_fork_to_inherit_and_a_running_event_loop_is_no_obstacle(folder):
    async def as_in_a_notebook():
        return write(folder, 1), latest_snapshot(folder.path)

    def use():
        before = psutil.Process().num_fds(), threading.active_count()
        written, found = asyncio.run(as_in_a_notebook())
        assert written == found
        assert (psutil.Process().num_fds(), threading.active_count()) == before

    in_child(use)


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

    with Child(lambda _: everything()) as child:  # so that fsspec's thread does not outlive the test
        child.receive(240)
