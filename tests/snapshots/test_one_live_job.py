"""The lease with real processes, folders and fits."""

import glob
import os
import re
import resource
import shutil
import signal
import socket
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from lightning.pytorch import Callback

from lightning_ft import ReplicaFailed, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.cli.main import main
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.ipc.config import Restart
from lightning_ft.membership.records import Start
from lightning_ft.plugin.launch import folder_lease
from lightning_ft.snapshots import SnapshotFolder, holders, keeper, lease
from lightning_ft.snapshots.keeper import LeaseKeeper
from tests.cluster.hosts import Hosts
from tests.faults.supervised import Gate, exit_code, supervised
from tests.harness import fit, read_events, wait_until
from tests.snapshots.processes import Child, in_child

ONE_DEVICE = {"strategy": "auto", "devices": 1}


def hurry(monkeypatch):
    """And as if each process had a machine of its own."""
    monkeypatch.setattr(lease, "RENEW_S", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_S", 0.3)
    monkeypatch.setattr(keeper, "_RETRY_S", 0.05)
    monkeypatch.setattr(holders, "namespace", lambda kind: "")


def holding(path):
    held = LeaseKeeper(SnapshotFolder(path), holders.job_known_by([]))
    held.take()
    return closing(held)


def leases(path):
    return holders.holders_in(SnapshotFolder(path).names())


def train(root, *callbacks, steps=2, **options):
    folder = root / "snapshots"
    options = {"ckpt_path": latest_snapshot(folder), "max_steps": steps, "val": False} | options
    return fit(root, callbacks=[*callbacks, Snapshot(folder, every_n_steps=1, keep=1)], **options)


class Trains(Callback):
    def on_train_batch_start(self, *_):
        raise ZeroDivisionError


@pytest.mark.parametrize("how", [{"devices": 2}, ONE_DEVICE], ids=["supervised", "callback"])
def test_a_second_job_is_refused_and_a_killed_one_blocks_nobody(tmp_path, how, capsys):
    folder, gate = tmp_path / "snapshots", Gate(tmp_path, 2)
    with supervised(tmp_path, callbacks=[Snapshot(folder, every_n_steps=2), gate], **how) as first:
        gate.wait()
        path = wait_until(lambda: latest_snapshot(folder))
        before, launches = set(os.listdir(folder)), read_events(tmp_path, "launch")
        for second in ({"devices": 2}, ONE_DEVICE):
            with pytest.raises(SnapshotError, match=rf"another job: process {first.pid} on {socket.gethostname()}, "):
                train(tmp_path, Trains(), steps=4, **second)
        assert set(os.listdir(folder)) == before and read_events(tmp_path, "launch") == launches
        assert glob.glob(f"{folder}/*") == [path] and main(["snapshots", str(folder)]) == 0
        assert "lease" not in capsys.readouterr().out

        first.kill()  # and not reaped
        wait_until(lambda: psutil.Process(first.pid).status() == psutil.STATUS_ZOMBIE)
        assert train(tmp_path, steps=3, **how).trainer.global_step == 3
    assert "waiting up to" not in capsys.readouterr().err
    assert list(folder.iterdir()) == [Path(latest_snapshot(folder))]


@pytest.mark.parametrize("strategy", [{"max_respawns": 0}, "auto"], ids=["supervised", "callback"])
def test_a_fit_that_raises_gives_its_lease_up(tmp_path, strategy):
    with pytest.raises((ZeroDivisionError, ReplicaFailed)):
        train(tmp_path, Trains(), strategy=strategy, devices=1)
    assert not leases(tmp_path / "snapshots")


def test_a_lease_that_a_hooks_error_has_left_does_not_block_the_programs_next_fit(tmp_path):
    class FailsAgain(Trains):
        def on_exception(self, *_):
            raise KeyError

    with pytest.raises(KeyError) as kept:
        train(tmp_path, FailsAgain(), **ONE_DEVICE)
    assert kept and leases(tmp_path / "snapshots")
    train(tmp_path, **ONE_DEVICE)
    assert not leases(tmp_path / "snapshots")


def test_a_snapshot_that_the_holder_wrote_after_latest_snapshot_looked_is_not_lost(tmp_path):
    def look_while_held(step):
        gate = Gate(tmp_path, step)
        options = {"callbacks": [Snapshot(folder, keep=1), gate], "ckpt_path": latest_snapshot(folder)}
        with supervised(tmp_path, max_steps=step + 1, **options, **ONE_DEVICE) as holder:
            gate.wait()
            stale = latest_snapshot(folder)
            gate.opened()
            assert exit_code(holder) == 0
        return stale

    folder = tmp_path / "snapshots"
    stale = look_while_held(0)
    with pytest.raises(SnapshotError, match=r"has since written .*step-00000001.*same command again"):
        fit(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=stale, **ONE_DEVICE)
    stale = look_while_held(1)
    run = fit(tmp_path, callbacks=[Snapshot(folder)], ckpt_path=stale, devices=1, max_steps=3)
    assert not os.path.exists(stale) and "step-00000002" in run.events("launch")[0]["checkpoint"]


def check_a_frozen_holder_is_fenced(path, monkeypatch):
    """It is on another machine. The second job resumes its run, and has ended by the time that it wakes."""
    hurry(monkeypatch)

    def first_job(child):
        snapshot = Snapshot(path, keep=1)
        with closing(LeaseKeeper(snapshot.folder, holders.job_known_by([]))) as held:
            held.take()
            snapshot.begin(0)
            snapshot.write({}, 1)
            start = Start(0, snapshot.run, snapshot.generation)
            child.send((snapshot.state_dict(), Restart.find(snapshot.folder, start).step))
            child.receive()
            for action in (
                lambda: Restart.find(snapshot.folder, start),
                lambda: snapshot.write({}, 9),
                lambda: snapshot.begin(1),
            ):
                with pytest.raises(SnapshotError, match="lost its lease"):
                    action()

    with Child(first_job) as first:
        state, found = first.receive()
        assert found == 1
        with monkeypatch.context() as patch, pytest.raises(SnapshotError, match=f"another job: process {first.pid} "):
            patch.setattr(lease, "EXPIRY_S", 60)
            with closing(LeaseKeeper(SnapshotFolder(path), ("b",))) as refused:
                refused.take()
        os.kill(first.pid, signal.SIGSTOP)
        assert first.stops()
        second = Snapshot(path, keep=1)
        second.load_state_dict(state)
        with holding(path):
            second.begin(1)
            written = second.write({}, 2)
        first.wake()
        first.send("go on")
        first.receive()
    assert second.folder.names() == [os.path.basename(written)]


def test_a_frozen_holder_that_wakes_neither_writes_nor_restarts_from_the_next_jobs_snapshots(tmp_path, monkeypatch):
    check_a_frozen_holder_is_fenced(tmp_path, monkeypatch)


def test_a_write_that_outlasts_its_lease_prunes_nothing(tmp_path):
    class LosesTheLease:
        def __reduce__(self):
            for path in tmp_path.glob(".lease-*"):
                path.rename(tmp_path / path.name.replace("-mine-", "-other-"))
            return int, ()

    folder = SnapshotFolder(tmp_path)
    with closing(LeaseKeeper(folder, ("mine",))) as held:
        held.take()
        older = folder.write({}, run="a", generation=1, step=1, keep=1)
        with pytest.warns(UserWarning, match="Cannot prune.*lost its lease"):
            folder.write({"": LosesTheLease()}, run="a", generation=1, step=2, keep=1)
    assert older.exists()


def test_a_full_disk_an_outage_and_a_deleted_folder_cost_no_lease(tmp_path, monkeypatch):
    def job():
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        folder, failed = SnapshotFolder(tmp_path / "snapshots"), []

        def fail(*_):
            failed.append(True)
            raise OSError("outage")

        with closing(LeaseKeeper(folder, ("a",))) as held:
            held.take()
            with monkeypatch.context() as patch:
                patch.setattr(Path, "touch", fail)
                wait_until(lambda: len(failed) > 1)
                folder.check_lease()
                shutil.rmtree(folder.path)
            wait_until(lambda: lease.is_held_by(folder.job, folder.names()))

    hurry(monkeypatch)
    in_child(job)


def test_a_follower_leaves_its_own_disk_alone_until_it_writes(tmp_path):
    folder = SnapshotFolder(tmp_path / "snapshots")
    with closing(LeaseKeeper(folder, ("a",), creates=False)) as held:
        held.take()
        assert Restart.find(folder, Start(0, "a", 1)).checkpoint is None and not folder.path.exists()
        folder.write({}, run="a", generation=1, step=1, keep=1)
        assert leases(folder.path)


def test_machines_of_one_job_share_a_folder_and_leave_it_clean(tmp_path):
    folder = tmp_path / "snapshots"
    with Hosts(tmp_path, nodes=2, devices=1, heartbeat_timeout=20) as hosts:
        hosts.start(callbacks=[Snapshot(folder, keep=1)], max_steps=2)
        hosts.throttle.run_to(1)
        hosts.wait(lambda: len(leases(folder)) == 2)
        hosts.throttle.allow()
        assert hosts.exit_codes() == [0, 0]
    assert list(folder.iterdir()) == [Path(latest_snapshot(folder))]


@pytest.mark.parametrize(
    ("first", "second", "same"),
    [
        ("tcp://127.0.0.1:1/r", "tcp://127.0.0.1:1/r", False),
        ("tcp://localhost:1/r", "tcp://localhost:1/r", False),
        ("tcp://one:1/r", "tcp://192.0.2.1:1/r", True),
        ("tcp://one:1/r", "tcp://one:1/other", False),
        ("tcp://one:1/r", "tcp://one:2/r", False),
        ("etcd://one:1,two:1/r", "etcd://two:1/r", True),
        ("tcp://moved:1/r", "tcp://moved:1/r", True),
        ("tcp://debian:1/r", "tcp://debian:1/r", True),
    ],
)
def test_which_two_machines_are_of_one_job(monkeypatch, first, second, same):
    def job(machine, url):
        own = f"192.0.2.{machine}"
        known = {"localhost": "127.0.0.1", "one": "192.0.2.1", "two": "192.0.2.2", "moved": f"198.51.100.{machine}"}
        known["debian"] = "127.0.1.1" if machine == 1 else "192.0.2.1"
        monkeypatch.setattr(folder_lease.addresses, "resolve", lambda host, _: [known.get(host, host)])
        monkeypatch.setattr(folder_lease.addresses, "interfaces", lambda: {"eth0": [own]})
        monkeypatch.setattr(folder_lease, "namespace", lambda _: str(machine))
        address = own if same else "127.0.0.1"
        return set(folder_lease.job_of(SimpleNamespace(url=CoordinatorUrl.parse(url), address=address)))

    assert bool(job(1, first) & job(2, second)) == same


@pytest.mark.parametrize("advice", ["move files", "another folder"])
def test_the_advice_for_a_mixed_folder_works(tmp_path, advice):
    folder, elsewhere = tmp_path / "snapshots", tmp_path / "other" / "snapshots"
    train(tmp_path, steps=1, **ONE_DEVICE)
    train(tmp_path / "other", steps=2, **ONE_DEVICE)
    shutil.move(latest_snapshot(elsewhere), folder)
    with pytest.raises(SnapshotError, match=r"of 2 runs.*Move the files of all runs but one.*another folder") as caught:
        train(tmp_path, steps=3, **ONE_DEVICE)
    (pattern, _), (_, newest) = re.findall(r"files (\S+), newest (.+)", str(caught.value))

    if advice == "move files":
        for path in folder.glob(pattern):
            shutil.move(path, elsewhere)
        run = train(tmp_path, steps=3, **ONE_DEVICE)
    else:
        run = train(tmp_path / "new", steps=3, ckpt_path=newest, **ONE_DEVICE)
    assert (run.trainer.ckpt_path, run.trainer.global_step) == (newest, 3)
