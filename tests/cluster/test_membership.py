"""Machines that are absent, late, surplus or not fit to join. They are supervisors on loopback."""

import random
import signal
import socket
import time
from contextlib import suppress

import psutil
import pytest
import torch
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_ft.membership import sealing
from tests.cluster.hosts import PROGRAM, Hosts, read_key
from tests.cluster.servers import Standalone
from tests.harness import KillIn, Net, Points, fit

TOKEN = {"LIGHTNING_FT_TOKEN": "a secret"}


@pytest.fixture
def server():
    with Standalone() as server:
        yield server


@pytest.fixture
def pair(tmp_path, server):
    with Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        yield hosts


@pytest.mark.parametrize(("absent", "named"), [(2, "did not arrive within 3 s: 4, 5."), (0, "ranks 0, 1")])
def test_with_one_of_four_hosts_absent_the_others_name_its_ranks_in_time(tmp_path, absent, named):
    present = sorted({0, 1, 2, 3} - {absent})
    with Hosts(tmp_path, 4, 2, pre_barrier_timeout=3) as hosts:
        hosts.start(*present)
        assert hosts.exit_codes() == [1, 1, 1]
        for host in present:
            assert "PreBarrierTimeout" in hosts.console(host)
            assert named in hosts.console(host)
            assert time.time() - hosts.events(host, "launch")[0]["time"] < 3 + 5


def test_a_run_starts_with_initial_replicas_and_grows(tmp_path, six):
    with Hosts(tmp_path, 3, 2, initial_replicas=2) as hosts:
        hosts.start(0)
        hosts.throttle.run_to(2)
        assert hosts.members(0) == [0, 1]
        hosts.start(1)
        step = hosts.heal(1, 2)
        hosts.start(2)
        hosts.heal(2, step)
        hosts.assert_finished(six)


def test_a_spare_takes_the_first_free_slots_and_their_owner_comes_back_as_a_spare(pair, two):
    pair.start(0, 1)
    pair.throttle.run_to(3)
    pair.start(2)
    pair.wait(lambda: (pair.folder(2) / "console").exists() and "waits as a spare" in pair.console(2))
    assert not pair.events(2, "started")
    pair.kill(0)
    pair.throttle.run_to(5)
    pair.heal(2, 5, slots=[0])
    pair.start(0)
    pair.wait(lambda: "waits as a spare" in pair.console(0))
    pair.assert_finished(two, 1, 2)
    assert pair.exit_codes(0) == [0]
    assert len(pair.events(0, "started")) == 1


def test_a_machine_that_arrives_after_the_end_trains_nothing(pair, server, two):
    pair.start()
    pair.assert_finished(two)
    assert [read_key(server, key) for key in ("chair", "machine/0", "machine/1")] == [None] * 3
    (pair.folder(1) / "outcome.pt").unlink()
    pair.start(1)
    assert pair.exit_codes(1) == [0]
    assert "the run has finished training" in pair.console(1)
    assert len(pair.events(1, "started")) == 1
    assert not (pair.folder(1) / "outcome.pt").exists(), "fit returned without the weights"


def test_a_machine_whose_replica_dies_at_the_very_end_gets_all_that_the_others_do(tmp_path, pair):
    def fit_on(run):
        run.trainer.fit_loop.epoch_loop.max_steps = 9
        run.trainer.fit(run.model, DataLoader(Points(), batch_size=4, shuffle=True))

    reference = fit(tmp_path / "reference", devices=2, max_steps=5, **PROGRAM)
    fit_on(reference)
    pair.start(callbacks=[KillIn(tmp_path, 1, hook="on_fit_end")], max_steps=5, program=fit_on)
    pair.assert_finished(reference)
    assert [event["step"] for event in pair.events(1, "healed")] == [5]


def test_machines_that_resume_from_different_checkpoints_are_refused(tmp_path, pair):
    for host in (0, 1):
        fit(tmp_path / "earlier", devices=2, max_steps=3, seed=host).trainer.save_checkpoint(tmp_path / f"{host}.ckpt")
    for host in (0, 1):
        pair.start(host, ckpt_path=tmp_path / f"{host}.ckpt")
    assert pair.exit_codes() == [1, 1]
    assert "InitMismatch: Replicas [1] have resumed from another checkpoint" in pair.console(0)


def test_only_the_leaders_host_writes_and_a_restart_resumes_although_it_has_lost_its_role(tmp_path, server, two):
    with Hosts(tmp_path, 2, 1, coordinator=server.url(), snapshots=True) as hosts:
        hosts.start()
        hosts.throttle.run_to(9)
        hosts.wait(lambda: len(hosts.events(0, "snapshot")) == 2)
        hosts.kill(0, 1)
        assert not list(hosts.folder(1).glob("snapshots/*"))
        # The files are on a machine that would not lead by its rank.
        hosts.start(0, node=1)
        hosts.start(1, node=0)
        hosts.assert_finished(two)
        assert [event["step"] for event in hosts.events(1, "healed")] == [8]
        assert not list(hosts.folder(1).glob("snapshots/*"))


def test_when_every_replica_dies_the_machines_resume_from_the_newest_snapshot(tmp_path, two):
    kills = [KillIn(tmp_path, slot, step=10) for slot in range(2)]
    with Hosts(tmp_path, 2, 1, snapshots=True) as hosts:
        hosts.start(callbacks=kills)
        hosts.throttle.run_to(9)
        hosts.wait(lambda: len(hosts.events(0, "snapshot")) == 2)
        hosts.assert_finished(two, lost_steps=2)


@pytest.mark.parametrize("signals", [[(1, signal.SIGUSR1)], [(0, signal.SIGTERM), (1, signal.SIGTERM)]])
def test_a_stopped_job_snapshots_and_the_same_command_resumes_it(tmp_path, server, two, signals):
    with Hosts(tmp_path, 2, 1, coordinator=server.url(), snapshots=True) as hosts:
        hosts.start()
        hosts.throttle.run_to(5)
        for host, signum in signals:
            hosts.signal(host, signum)
        hosts.throttle.allow(50)
        assert hosts.exit_codes() == [75, 75]
        stopped = max(event["step"] for host in (0, 1) for event in hosts.events(host, "finished"))
        assert max(event["step"] for host in (0, 1) for event in hosts.events(host, "snapshot")) == stopped
        hosts.start()
        hosts.assert_finished(two)


def test_a_bug_on_one_machine_ends_all_with_its_traceback(pair):
    class Fails(Net):
        def training_step(self, batch, batch_idx):
            if self.current_epoch == 1 and 17 in batch[2]:
                raise ZeroDivisionError("the user's bug")
            return super().training_step(batch, batch_idx)

    pair.throttle.allow()
    pair.start(make_model=Fails)
    assert pair.exit_codes() == [1, 1]
    assert all(pair.console(host).count("raise ZeroDivisionError") == 1 for host in (0, 1))


def test_those_that_do_not_fit_are_turned_away_and_disturb_nothing(tmp_path, server, two, monkeypatch):
    misfits = {
        "'layers.0.weight' is (16, 6) there, and (8, 6) here": {"make_model": lambda: Net(width=8)},
        "datasets of [94] samples in batches of 4 there": {"train": DataLoader(Points(80), batch_size=4)},
        "the world size is 2 there, and 3 here": {"num_nodes": 3},
        "max_epochs is 5 there, and 6 here": {"max_epochs": 6},
        "LIGHTNING_FT_TOKEN is set there, and not here": {"environment": {}},
        "it has another LIGHTNING_FT_TOKEN": {"environment": {"LIGHTNING_FT_TOKEN": "a guess"}},
        f"it speaks protocol version {sealing.PROTOCOL}, and this machine {sealing.PROTOCOL + 1}": {},
    }
    with Hosts(tmp_path, 2, 1, coordinator=server.url(), initial_replicas=1) as hosts:
        hosts.start(0, environment=TOKEN)
        hosts.throttle.run_to(3)
        for host, (reason, options) in enumerate(misfits.items(), start=2):
            with monkeypatch.context() as patch:
                patch.setattr(sealing, "PROTOCOL", sealing.PROTOCOL + ("protocol" in reason))
                hosts.start(host, node=1, **{"environment": TOKEN, **options})
            assert hosts.exit_codes(host) == [1]
            assert "TurnedAway: This machine cannot join the run" in hosts.console(host)
            assert reason in hosts.console(host)
            assert not hosts.events(host, "healed")
        assert len(hosts.events(0, "view")) == 1
        hosts.start(1, environment={"LIGHTNING_FT_TOKEN": "\ufeffa secret\r\n"})
        hosts.heal(1, 3)
        hosts.assert_finished(two, 0, 1)


def test_founders_with_different_data_are_refused(pair):
    pair.start(0)
    pair.start(1, train=DataLoader(Points(80), batch_size=4))
    assert pair.exit_codes() == [1, 1]
    assert all("differ between the replicas" in pair.console(host) for host in (0, 1))


def test_machines_that_were_seeded_differently_train_the_leaders_model(pair, two):
    pair.start(0)
    pair.start(1, seed=5)
    pair.assert_finished(two)


def test_state_that_needs_a_pickle_is_refused_without_a_token_and_healed_with_one(tmp_path, server, two):
    class Remembers(Callback):
        def state_dict(self):
            return {"generator": random.Random(0)}

    with Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        hosts.start(callbacks=[Remembers()])
        assert hosts.exit_codes() == [1, 1]
        assert "LIGHTNING_FT_TOKEN" in hosts.console(0)
        hosts.start(callbacks=[Remembers()], environment=TOKEN)
        hosts.throttle.run_to(3)
        hosts.kill_replica(1, 1)
        hosts.heal(1, 3)
        hosts.assert_finished(two)


def test_stray_bytes_on_every_port_of_a_run_harm_nothing(tmp_path, two):
    with Hosts(tmp_path, 2, 1) as hosts:
        hosts.start()
        hosts.throttle.run_to(3)
        supervisors = [psutil.Process(process.pid) for process in hosts.processes.values()]
        ours = [*supervisors, *(child for supervisor in supervisors for child in supervisor.children())]
        ports = {c.laddr for process in ours for c in process.net_connections() if c.status == psutil.CONN_LISTEN}
        assert {port.ip for port in ports} == {"127.0.0.1"}
        assert len(ports) == 1 + 2 * 3, "the coordinator; and each machine's store, probe port and gloo listener"
        for port in ports:
            for stray in (b"", b"GET / HTTP/1.1\r\n\r\n", bytes(64), b"\xff" * 64, random.Random(0).randbytes(100_000)):
                with socket.create_connection(port, timeout=10) as connection, suppress(ConnectionError):
                    connection.sendall(stray)
        hosts.assert_finished(two)
        assert not hosts.events(0, "lost")


def test_a_program_that_validates_fits_and_tests_survives_a_machines_restart(tmp_path, server):
    def validate(trainer, model):
        return trainer.validate(model, DataLoader(Points(24, seed=1), batch_size=4), verbose=False)

    options = {"before": validate, "program": lambda run: validate(run.trainer, run.model)}
    reference = fit(tmp_path / "reference", devices=2, before=validate, **PROGRAM)
    with Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        hosts.start(**options)
        hosts.throttle.run_to(3)
        hosts.kill(0)
        hosts.throttle.run_to(5)
        hosts.start(0, **options)
        hosts.heal(0, 5)
        hosts.assert_finished(reference)
        assert "repeats it alone" in hosts.console(0)
        scores = [torch.load(hosts.folder(host) / "outcome.pt")["afterwards"] for host in (0, 1)]
        assert scores == [validate(reference.trainer, reference.model)] * 2


def test_a_supervisor_that_sleeps_through_the_end_still_gets_its_replicas_result(tmp_path, server, two):
    with Hosts(tmp_path, 2, 1, coordinator=server.url()) as hosts:
        hosts.start()
        hosts.throttle.run_to(two.trainer.global_step - 1)
        hosts.signal(1, signal.SIGSTOP)
        hosts.throttle.allow()
        assert hosts.exit_codes(0) == [0]
        hosts.signal(1, signal.SIGCONT)
        hosts.assert_finished(two)
