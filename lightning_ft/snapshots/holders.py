"""Who has a lease on a folder, as its two empty files tell by their names, and whether that process still lives.

    .lease-<token>-<job>-<kernel>-<pid>-<birth>-<since>-<host>.ft1.claim
    .lease-<token>-<job>-<kernel>-<pid>-<birth>-<since>-<host>.ft1.held

Empty files fit on a full disk. Every later format keeps the form `.lease-*.ft<version>.claim` and `.held`, and renews
the claim, so that older releases respect it.
"""

import functools
import os
import re
import secrets
import socket
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import xxhash

Job = tuple[str, ...]
"""Digests of all that a job may be known by. Processes that have one in common belong to the same job."""

_MOST_DIGESTS = 8
_MOST_HOST_CHARACTERS = 64
_ANY_VERSION = re.compile(r"(\.lease-.*\.ft[0-9]+)\.(?:claim|held)")
_STEM = re.compile(r"\.lease-\w+-(\w+)-(\w*)-([0-9]{1,9})-([0-9]*)-([0-9]{1,11})-(.*)\.ft1")
_PF_EXITING = 4


@dataclass(frozen=True)
class Holder:
    """One process in one `fit`. Of a later format, only the stem is known."""

    stem: str
    job: Job = ()
    kernel: str = ""
    """Where `pid` has its meaning. Empty if that is unknown."""
    pid: int = 0
    birth: str = ""
    """Tells the process from a later one with its pid."""
    since: int = 0
    """By its own clock, and only for people."""
    host: str = ""

    @classmethod
    @functools.lru_cache(maxsize=4096)  # Each renewal lists all of a job's machines.
    def parse(cls, stem: str) -> "Holder":
        if (match := _STEM.fullmatch(stem)) is None:
            return cls(stem)
        job, kernel, pid, birth, since, host = match.groups()
        return cls(stem, tuple(job.split("_")), kernel, int(pid), birth, int(since), host)

    @classmethod
    def this_process(cls, job: Job) -> "Holder":
        host = re.sub(r"[^A-Za-z0-9.-]", "_", socket.gethostname())[:_MOST_HOST_CHARACTERS]
        process = f"{namespace('pid')}-{os.getpid()}-{_birth_of(os.getpid()) or ''}"
        return cls.parse(f".lease-{secrets.token_hex(4)}-{'_'.join(job)}-{process}-{int(time.time())}-{host}.ft1")

    @property
    def claim(self) -> str:
        return f"{self.stem}.claim"

    @property
    def held(self) -> str:
        return f"{self.stem}.held"

    def belongs_to(self, job: Job) -> bool:
        return not set(self.job).isdisjoint(job)

    def __str__(self) -> str:
        if not self.job:
            return f"a later release of lightning-ft, with the file {self.held}"
        return f"process {self.pid} on {self.host}, since {time.strftime('%F %T UTC', time.gmtime(self.since))}"


def holders_in(names: Iterable[str]) -> list[Holder]:
    """Also those that have only one of their files."""
    stems = {match[1] for match in map(_ANY_VERSION.fullmatch, names) if match}
    return [Holder.parse(stem) for stem in sorted(stems)]


def job_known_by(names: Iterable[str]) -> Job:
    """Without any, it is a job that no other process belongs to."""
    return tuple(dict.fromkeys(map(_digest, names)))[:_MOST_DIGESTS] or (secrets.token_hex(4),)


def is_alive(holder: Holder) -> bool | None:
    """None if this machine's kernel cannot tell. Unlike a lock, this is not inherited, and works beside a bucket."""
    if not holder.kernel or holder.kernel != namespace("pid"):
        return None
    if holder.pid == os.getpid():
        return None if holder.birth == _birth_of(holder.pid) else False  # It may be left from an earlier fit.
    try:
        os.kill(holder.pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    birth = _birth_of(holder.pid)
    return None if birth is None else birth == holder.birth


def namespace(kind: str) -> str:
    """Names this boot of this machine, and the container in it. Empty without Linux's /proc."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return _digest(f"{boot} {os.readlink(f'/proc/self/ns/{kind}')} {socket.gethostname()}")
    except OSError:
        return ""


def _birth_of(pid: int) -> str | None:
    """In ticks since the boot, which psutil would add to a clock that can be set. Empty once the process is ending."""
    try:
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return None
    return "" if fields[0] in b"ZX" or int(fields[6]) & _PF_EXITING else fields[19].decode()


def _digest(text: str) -> str:
    return xxhash.xxh32_hexdigest(os.fsencode(text))
