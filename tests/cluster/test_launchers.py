"""The minGPT example on two hosts, under real launchers and with the files of examples/cluster."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.cluster.network import Network
from tests.cluster.servers import Standalone
from tests.cluster.slurm import Slurm, named_prefix
from tests.harness import read_events, wait_until

ROOT = Path(__file__).parents[2]
SCRIPT = "examples/mingpt/train.py"
SMALL = ["experiment=smoke", "sample_chars=0", "trainer.accelerator=cpu"]
TWO_MACHINES = ["trainer.devices=1", "++trainer.num_nodes=2"]


def hashes(output):
    return re.findall(r"weights sha256: (\w+)", output)


@pytest.fixture(scope="module")
def fault_free(tmp_path_factory):
    command = [sys.executable, SCRIPT, *SMALL, "trainer.devices=2", f"run_dir={tmp_path_factory.mktemp('reference')}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    return hashes(done.stdout)[0]


@pytest.fixture
def network():
    with Network(hosts=2) as network:
        yield network


@contextmanager
def started(network, folder, commands):
    """Runs one command on each host. Gives a function that waits for all, and returns what each printed."""

    def outputs():
        wait_until(lambda: all(p.poll() is not None for p in processes) or any(p.poll() for p in processes), 240)
        printed = [(folder / f"{host}.log").read_text() for host in range(len(commands))]
        assert [process.poll() for process in processes] == [0] * len(commands), "\n".join(printed)
        return printed

    processes = []
    try:
        for host, command in enumerate(commands):
            with open(folder / f"{host}.log", "w") as log:
                command = [*named_prefix(network, host, folder), *command]
                processes.append(subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log))
        yield outputs
    finally:
        network.kill(*range(len(commands)))
        for process in processes:
            process.wait(60)


def test_torchrun_never_sees_a_replica_die(network, tmp_path, fault_free):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1", "--max-restarts=0"]
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=node0:29400"]
    command = [*torchrun, *rendezvous, SCRIPT, *SMALL, *TWO_MACHINES, "faults=kill", f"run_dir={tmp_path}/run"]
    with started(network, tmp_path, [command] * 2) as outputs:
        assert [hashes(output) for output in outputs()] == [[fault_free]] * 2
    assert 0 in {event["replica"] for event in read_events(tmp_path / "run", "lost")}


@pytest.fixture
def pod():
    return next(yaml.safe_load_all((ROOT / "examples/cluster/job.yaml").read_text()))["spec"]["template"]["spec"]


def test_a_pod_asks_for_the_gpus_that_it_trains_on_and_for_shared_memory(pod):
    (container,) = pod["containers"]
    limits = container["resources"]["limits"]
    assert {"trainer.accelerator=cuda", f"trainer.devices={limits['nvidia.com/gpu']}"} <= set(container["command"])
    (name,) = (mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm")
    (shared,) = (volume["emptyDir"] for volume in pod["volumes"] if volume["name"] == name)
    assert shared["medium"] == "Memory"
    assert 1 <= int(shared["sizeLimit"].removesuffix("Gi")) < int(limits["memory"].removesuffix("Gi"))


def test_the_pods_of_the_indexed_job_train_together(network, tmp_path, fault_free, pod):
    (container,) = pod["containers"]
    variables = {entry["name"]: entry.get("value", f"some-{entry['name']}") for entry in container["env"]}
    with Standalone(network) as coordinator:
        service = "tcp://ft-coordinator:29600/"
        words = [re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], word) for word in container["command"][1:]]
        words = [word.replace(service, coordinator.url("")) for word in words]
        environment = [f"{name}={value}" for name, value in variables.items()]
        command = [*environment, sys.executable, *words, *SMALL, *TWO_MACHINES, f"run_dir={tmp_path}/run"]
        pods = [["env", f"JOB_COMPLETION_INDEX={index}", *command] for index in range(2)]
        with started(network, tmp_path, pods) as outputs:
            assert [hashes(output) for output in outputs()] == [[fault_free]] * 2
    assert {len(event["members"]) for event in read_events(tmp_path / "run", "view")} == {2}


def test_a_slurm_job_outlives_task_0_and_its_time_limit(network, tmp_path, fault_free):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, arguments in {"python": "", "lightning-ft": "-m lightning_ft.cli"}.items():
        (programs / name).write_text(f'#!/bin/sh\nexec "{sys.executable}" {arguments} "$@"\n')
        (programs / name).chmod(0o755)
    os.environ["PATH"] = f"{programs}:{os.environ['PATH']}"
    strikes = [
        "+callbacks.kill={_target_: tests.cluster.strikes.KillTask, replica: 0, step: 10}",
        "+callbacks.warn={_target_: tests.cluster.strikes.WarnOfTimeLimit, replica: 1, step: 20}",
    ]
    log = tmp_path / "job.log"
    with Slurm(tmp_path / "slurm", network) as slurm:
        options = ["--parsable", "--nodes=2", "--ntasks-per-node=1", f"--output={log}"]
        job = slurm.run(
            "sbatch", *options, "examples/cluster/train.sbatch", tmp_path / "run", *SMALL, *strikes, cwd=ROOT
        )
        assert slurm.await_job(job, "PENDING", restarts=1), log.read_text()
        asked = slurm.run("scontrol", "show", "job", job)
        assert re.search(r"TresPerNode=gres.gpu:2\b", asked) and "MinMemoryNode=16G" in asked, asked
        # A requeued job would wait two minutes. SLURM refuses one that starts in the second in which it last ended.
        slurm.run("scontrol", "update", f"JobId={job}", "StartTime=now+3")
        assert slurm.await_job(job, "COMPLETED", restarts=1), log.read_text()
    assert hashes(log.read_text()) == [fault_free] * 2
    assert all(int(step) > 20 for step in re.findall(r"resuming from step (\d+)", log.read_text()) or [0])
    assert 0 in {event["replica"] for event in read_events(tmp_path / "run", "lost")}
