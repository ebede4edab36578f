"""Machines for the harness's program: one supervisor each, in a folder and perhaps a network namespace of its own."""

import multiprocessing
import os
import signal
import sys
import tempfile
import traceback
from contextlib import closing, nullcontext, suppress
from pathlib import Path

import psutil
import torch
from lightning.pytorch import Callback

from lightning_ft import Snapshot, latest_snapshot
from lightning_ft.coordinator.connect import connect
from lightning_ft.coordinator.url import CoordinatorUrl
from tests.cluster.network import SERVERS
from tests.harness import fit, read_events, wait_until
from tests.ports import reserve_port

HEARTBEAT = 2
PROGRAM = {"max_epochs": 5, "accumulate_grad_batches": 1}
"""With 6 replicas: 20 steps."""


class Throttle(Callback):
    """Lets the test say how far training may go. Replicas that wait here count as computing."""

    def __init__(self, root, wait):
        self._wait = wait
        self._folder = Path(tempfile.mkdtemp(dir=root, prefix="throttle"))
        self.allow(0)

    def allow(self, steps=10**9):
        (self._folder / "draft").write_text(str(steps))
        (self._folder / "draft").replace(self._folder / "limit")

    def run_to(self, step):
        """Returns once a replica has committed `step` steps, and all stop there."""
        self.allow(step)
        self._wait((self._folder / f"at {step}").exists)

    def await_joiner(self, step):
        """Returns once a replica that is held at `step` has been told that someone waits to join."""
        self._wait((self._folder / f"joiner at {step}").exists)

    def on_train_batch_start(self, trainer, *args):
        step, vitals = trainer.global_step, trainer.strategy._replica.member.vitals

        def may_go_on():
            if step < self._limit():
                return True
            (self._folder / f"at {step}").touch()
            if vitals.joiners_waiting:
                (self._folder / f"joiner at {step}").touch()

        wait_until(may_go_on, timeout=240)

    def _limit(self):
        return int((self._folder / "limit").read_text())


class Hosts:
    def __init__(self, root, nodes, devices, *, network=None, coordinator=None, snapshots=False, **strategy):
        self.root, self.nodes, self.devices = Path(root), nodes, devices
        self.throttle = Throttle(root, self.wait)
        self.processes = {}
        self.fit = fit
        self._network, self._snapshots = network, snapshots
        self._strategy = {"heartbeat_timeout": HEARTBEAT, "coordinator": coordinator, **strategy}
        self._port = reserve_port()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill(*self.processes)
        for host in self.processes:
            print(f"--- host {host}\n{self.console(host)}")

    def wait(self, condition):
        def holds():
            running = any(process.exitcode is None for process in self.processes.values())
            value = condition()
            assert value or running, "every host has exited"
            return value

        return wait_until(holds)

    def folder(self, host):
        return self.root / f"host {host}"

    def start(self, *hosts, node=None, environment=(), strategy=(), program=None, **options):
        """`program(run)` is what follows `fit` in the user's script."""
        for host in hosts or range(self.nodes):
            self.folder(host).mkdir(exist_ok=True)
            arguments = (host, host if node is None else node, dict(environment), dict(strategy), program, options)
            self.processes[host] = multiprocessing.get_context("fork").Process(target=self._main, args=arguments)
            self.processes[host].start()

    def kill(self, *hosts):
        """As a power cut would, but for the resets that the kernel sends."""
        for host in hosts:
            process = self.processes[host]
            if process.exitcode is None:
                children = []
                with suppress(psutil.NoSuchProcess):
                    children = psutil.Process(process.pid).children(recursive=True)
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()
                wait_until(lambda: not any(map(_runs, children)))  # noqa: B023

    def signal(self, host, signum):
        os.kill(self.processes[host].pid, signum)

    def kill_replica(self, host, slot):
        os.kill([e["pid"] for e in self.events(host, "started") if e["replica"] == slot][-1], signal.SIGKILL)

    def exit_codes(self, *hosts):
        processes = [self.processes[host] for host in hosts or self.processes]
        wait_until(lambda: all(process.exitcode is not None for process in processes), timeout=120)
        return [process.exitcode for process in processes]

    def events(self, host, name=None):
        return read_events(self.folder(host), name)

    def console(self, host):
        return (self.folder(host) / "console").read_text()

    def members(self, host):
        """The slots of the last view that this host has seen."""
        return next((view["members"] for view in reversed(self.events(host, "view"))), None)

    def heal(self, host, step, slots=None):
        """Steps on from `step`, no faster than it must, until a host's slots are healed. Returns the step."""
        slots = set(slots or range(host * self.devices, (host + 1) * self.devices))
        before = len(self.events(host, "healed"))
        while not slots <= {event["replica"] for event in self.events(host, "healed")[before:]}:
            self.throttle.await_joiner(step)
            step += 1
            self.throttle.run_to(step)
        return step

    def assert_finished(self, reference, *hosts, lost_steps=0):
        """Each returned from `fit` with the reference's weights, and one of them as global rank zero."""
        self.throttle.allow()
        hosts = hosts or list(self.processes)
        assert self.exit_codes(*hosts) == [0] * len(hosts)
        outcomes = [torch.load(self.folder(host) / "outcome.pt") for host in hosts]
        for outcome in outcomes:
            torch.testing.assert_close(outcome["weights"], reference.model.state_dict(), rtol=0, atol=0)
            assert outcome["step"] == reference.trainer.global_step
        assert sum(outcome["is_global_zero"] for outcome in outcomes) == 1
        assert sum(event["lost_steps"] for host in hosts for event in self.events(host, "generation")) == lost_steps

    def _main(self, host, node, environment, strategy, program, options):
        os.setpgid(0, 0)
        folder = self.folder(host)
        sys.stdout = sys.stderr = open(folder / "console", "a", buffering=1)  # noqa: SIM115
        if self._network:
            self._network.enter(host)
        master = self._network.address(0) if self._network else "127.0.0.1"
        os.environ.update(NODE_RANK=str(node), MASTER_ADDR=master, MASTER_PORT=str(self._port), **environment)
        callbacks = [self.throttle, *options.pop("callbacks", ())]
        if self._snapshots:
            callbacks.append(Snapshot(folder / "snapshots", every_n_steps=4))
            options["ckpt_path"] = latest_snapshot(folder / "snapshots")
        options = {"devices": self.devices, "num_nodes": self.nodes, **PROGRAM, **options}
        try:
            run = self.fit(folder, strategy=self._strategy | strategy, callbacks=callbacks, **options)
            afterwards = program(run) if program else None
            outcome = {"weights": run.model.state_dict(), "step": run.trainer.global_step, "afterwards": afterwards}
            torch.save(outcome | {"is_global_zero": run.trainer.is_global_zero}, folder / "outcome.pt")
        except SystemExit as stop:
            os._exit(stop.code)
        except BaseException:
            traceback.print_exc()
            os._exit(1)


def read_key(server, key, network=None):
    where = network.inside(SERVERS) if network else nullcontext()
    with where, closing(connect(CoordinatorUrl.parse(server.url()), timeout=10)) as coordinator:
        return coordinator.read([key])[0]


def _runs(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
