"""A real file system that a test can fill: a tiny tmpfs, in a mount namespace that ends with the test's process."""

import contextlib
import ctypes
import multiprocessing
import os
import sys
from pathlib import Path

import pytest

from lightning_ft.lifetime import die_with_parent

_CLONE_NEWNS, _CLONE_NEWUSER = 0x20000, 0x10000000
_MS_REC, _MS_PRIVATE = 0x4000, 0x40000
_CANNOT_MOUNT = 77


class SmallDisk:
    def __init__(self, path):
        self.path = path

    def fill(self):
        """Files can still grow to the end of their last page, as on any disk."""
        with contextlib.suppress(OSError), open(self.path / "filler", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))

    def make_room(self):
        (self.path / "filler").unlink(missing_ok=True)


def on_a_small_disk(path, check):
    """Calls `check(disk)` in a forked process, which has the disk at `path`."""

    def run():
        die_with_parent()
        libc, user, group = ctypes.CDLL(None), os.getuid(), os.getgid()
        if libc.unshare(_CLONE_NEWNS | _CLONE_NEWUSER):
            os._exit(_CANNOT_MOUNT)
        for name, line in (("setgroups", "deny"), ("uid_map", f"0 {user} 1"), ("gid_map", f"0 {group} 1")):
            Path("/proc/self", name).write_text(line)
        is_private = not libc.mount(None, b"/", None, ctypes.c_ulong(_MS_REC | _MS_PRIVATE), None)
        if not is_private or libc.mount(b"small", bytes(path), b"tmpfs", ctypes.c_ulong(0), b"size=4m"):
            os._exit(_CANNOT_MOUNT)
        check(SmallDisk(path))

    if sys.platform != "linux":
        pytest.skip("it needs a mount namespace")
    path.mkdir()
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    try:
        process.join(110)
    finally:
        process.kill()
        process.join()
    if process.exitcode == _CANNOT_MOUNT:
        pytest.skip("this user may not make a mount namespace")
    assert process.exitcode == 0
