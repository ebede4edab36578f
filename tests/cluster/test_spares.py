"""A device that is gone for good: a spare takes its slot, or its machine stays or leaves."""

import json
import signal

import pytest
from lightning.pytorch import Callback
from torch.utils.data import DataLoader

from lightning_ft.cli.main import main
from tests.cluster.hosts import PROGRAM, Hosts
from tests.cluster.servers import Standalone
from tests.harness import Points, fit

ECC = "CUDA error: uncorrectable ECC error encountered"


class BadDevice(Callback):
    """The machine's second device fails at `step`, and from then on at each replica's set-up. None: from the start."""

    def __init__(self, root, step=None):
        self._step, self._marker = step, root / "device is lost"

    def setup(self, trainer, *args, **kwargs):
        if trainer.local_rank == 1 and (self._step is None or self._marker.exists()):
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")

    def on_train_batch_end(self, trainer, *args):
        if trainer.local_rank == 1 and trainer.global_step == self._step:
            self._marker.touch()
            raise RuntimeError(ECC)


@pytest.fixture
def options():
    with Standalone() as server:
        yield {"coordinator": server.url(), "max_respawns": 1}


def status(capsys, folder, *arguments):
    capsys.readouterr()
    main(["status", str(folder), *arguments])
    return capsys.readouterr().out


def test_the_last_holders_machine_outlasts_a_bad_and_a_dying_spare_until_one_is_healed(tmp_path, options, two, capsys):
    with Hosts(tmp_path, 1, 2, **options) as hosts:
        hosts.start(0, callbacks=[BadDevice(tmp_path, step=2)])
        hosts.throttle.run_to(4)
        hosts.wait(lambda: hosts.events(0, "no_spare"))
        shown = status(capsys, hosts.folder(0))
        assert "is given up, and no spare has taken it (raised RuntimeError: CUDA error: CUDA-capable" in shown
        assert "on_lost_device" in shown

        hosts.start(1, callbacks=[BadDevice(tmp_path)])
        hosts.wait(lambda: len(hosts.events(1, "lost")) == 2)
        hosts.start(2)
        hosts.wait(lambda: hosts.events(2, "started"))
        hosts.kill(2)
        hosts.start(3)
        hosts.wait(lambda: hosts.events(3, "started"))
        hosts.throttle.run_to(hosts.heal(3, 4, slots=[1]) + 1)
        shown = json.loads(status(capsys, hosts.folder(0), "--json"))
        assert (shown["members"], shown["given_up"]) == ([0, 1], [])
        assert "has taken over replica 1" in status(capsys, hosts.folder(3))

        hosts.assert_finished(two, 0, 3)
        assert hosts.exit_codes(1) == [0]
        assert [[event["replica"] for event in hosts.events(host, "started")] for host in (1, 3)] == [[1, 1], [1]]


def test_a_run_starts_with_a_spare_which_later_takes_the_rest_and_the_next_call(tmp_path, options):
    def validate(run):
        return run.trainer.validate(run.model, DataLoader(Points(24, seed=1), batch_size=4), verbose=False)

    reference = fit(tmp_path / "reference", devices=2, **PROGRAM)
    with Hosts(tmp_path, 1, 2, **options) as hosts:
        hosts.start(1, program=validate)
        hosts.wait(lambda: hosts.events(1, "launch"))
        hosts.start(0, callbacks=[BadDevice(tmp_path)])
        hosts.throttle.run_to(2)
        assert [event["step"] for event in hosts.events(1, "healed")] == [0]
        hosts.signal(0, signal.SIGTERM)
        step = step_until(hosts, 2, lambda: hosts.events(0, "finished"))
        assert hosts.exit_codes(0) == [75]
        hosts.heal(1, step, slots=[0])
        hosts.assert_finished(reference, 1)


def test_a_waiting_run_does_not_take_a_device_that_fails_at_each_batch_for_a_bug(tmp_path, options, two):
    class FailsInSteps(Callback):
        def on_before_backward(self, trainer, *args):
            if trainer.local_rank == 1 and trainer.global_step >= 2:
                raise RuntimeError(ECC)

    with Hosts(tmp_path, 1, 2, batch_policy="wait", **options) as hosts:
        hosts.start(0, callbacks=[FailsInSteps()])
        hosts.start(1)
        hosts.wait(lambda: hosts.events(1, "view"))
        hosts.assert_finished(two)
        assert [event["step"] for host in (0, 1) for event in hosts.events(host, "healed")] == [2, 2]


def step_until(hosts, step, condition):
    while not condition():
        step += 1
        hosts.throttle.run_to(step)
    return step


def test_a_machine_leaves_for_its_replacement_once_another_holds_the_state(tmp_path, options):
    reference = fit(tmp_path / "reference", devices=4, **PROGRAM)
    with Hosts(tmp_path, 2, 2, on_lost_device="leave", initial_replicas=2, **options) as hosts:
        hosts.start(0, callbacks=[BadDevice(tmp_path, step=2)])
        hosts.throttle.run_to(3)
        hosts.wait(lambda: hosts.events(0, "no_spare"))
        hosts.throttle.run_to(6)  # It has no Snapshot callback, so it must not go yet.
        hosts.start(1)
        step = step_until(hosts, hosts.heal(1, 6), lambda: hosts.events(0, "finished"))
        assert hosts.exit_codes(0) == [75]
        assert "this machine has left on the loss of a device" in hosts.console(0)
        hosts.start(0)
        hosts.heal(0, step)
        hosts.assert_finished(reference)


def test_the_only_machine_saves_its_last_step_and_leaves(tmp_path, two):
    with Hosts(tmp_path, 1, 2, snapshots=True, on_lost_device="leave", max_respawns=1) as hosts:
        hosts.start(callbacks=[BadDevice(tmp_path, step=2)])
        hosts.throttle.run_to(2)
        hosts.wait(lambda: hosts.events(0, "no_spare"))
        hosts.throttle.allow()
        assert hosts.exit_codes() == [75]
        assert "stopped on the loss of a device" in hosts.console(0)
        assert hosts.events(0, "snapshot")[-1]["step"] == hosts.events(0, "finished")[0]["step"]
        hosts.start()
        hosts.assert_finished(two)
