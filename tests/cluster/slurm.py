"""A real SLURM cluster on the hosts of a `Network`, each of which also gets a host name and an /etc/hosts."""

import os
import shutil
import subprocess
import time
from pathlib import Path

import pytest

from lightning_ft.lifetime import die_with_parent
from tests.cluster.network import SERVERS
from tests.harness import wait_until

# Nobody outside the network can reach it, so it does without authentication. It uses no cgroups.
_CONFIGURATION = """\
ClusterName=test
SlurmctldHost={controller}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
MailProg=/bin/true
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillOnBadExit=1
WaitTime=1
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
NodeName={nodes} CPUs=8 RealMemory=32768 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
_BECOME_HOST = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'


def host_name(host):
    return host if host == SERVERS else f"node{host}"


def named_prefix(network, host, folder):
    """Like `network.prefix`, and the command knows its own host and the others by name."""
    hosts = Path(folder) / "hosts"
    if not hosts.exists():
        lines = [f"{network.address(each)} {host_name(each)}\n" for each in network.hosts]
        hosts.write_text("".join(["127.0.0.1 localhost\n", *lines]))
    return [*network.prefix(host), "unshare", "--uts", "--mount", "sh", "-c", _BECOME_HOST, "-", host_name(host), hosts]


class Slurm:
    """Its defaults end a step soon after any task ends, as some sites' do. A job script has to override them."""

    def __init__(self, folder, network):
        self._folder, self._network = Path(folder), network
        self._nodes = [host for host in network.hosts if host != SERVERS]
        self._configuration = self._folder / "slurm.conf"

    def __enter__(self):
        if missing := [tool for tool in ("slurmctld", "slurmd", "sbatch") if not shutil.which(tool)]:
            pytest.skip(f"needs {', '.join(missing)}, from slurmctld, slurmd and slurm-client")
        for name in ("state", *map(host_name, self._nodes)):
            (self._folder / name).mkdir(parents=True)
        nodes = ",".join(map(host_name, self._nodes))
        self._configuration.write_text(_CONFIGURATION.format(controller=SERVERS, folder=self._folder, nodes=nodes))
        # SLURM hands out any devices that it is told are GPUs.
        (self._folder / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        self._daemons = []
        try:
            self._start(SERVERS, "slurmctld")
            for node in self._nodes:
                self._start(node, "slurmd")
            wait_until(self._is_idle)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self._network.kill()  # job steps detach from their daemon
        for daemon in self._daemons:
            daemon.wait(60)

    def run(self, *command, **options):
        """Runs one of SLURM's commands, and returns what it prints."""
        done = subprocess.run(
            self._on(SERVERS, *command), env=self._environment(), capture_output=True, text=True, timeout=60, **options
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    def await_job(self, job, state, restarts):
        """Whether the job gets there, rather than ending in some other way."""
        deadline = time.monotonic() + 240
        while time.monotonic() < deadline:
            words = self.run("scontrol", "show", "job", job).split()
            if {f"JobState={state}", f"Restarts={restarts}"} <= set(words):
                return True
            if {"JobState=COMPLETED", "JobState=FAILED", "JobState=CANCELLED"} & set(words):
                break
            time.sleep(0.2)
        return False

    def _start(self, host, daemon):
        with open(self._log(host), "wb") as log:
            command, environment = self._on(host, daemon, "-D"), self._environment()
            self._daemons.append(
                subprocess.Popen(command, env=environment, stdout=log, stderr=log, preexec_fn=die_with_parent)
            )

    def _is_idle(self):
        for host, daemon in zip([SERVERS, *self._nodes], self._daemons, strict=True):
            assert daemon.poll() is None, self._log(host).read_text()
        return self.run("sinfo", "--noheader", "--Node", "--format=%t").split() == ["idle"] * len(self._nodes)

    def _on(self, host, *command):
        return [*named_prefix(self._network, host, self._folder), *command]

    def _environment(self):
        return os.environ | {"SLURM_CONF": str(self._configuration)}

    def _log(self, host):
        return self._folder / f"{host_name(host)}.log"
