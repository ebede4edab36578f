"""Forked children for the snapshot tests. None outlives its `with` block."""

import io
import multiprocessing
import os
import signal
import sys
import traceback
from contextlib import ExitStack, contextmanager

import torch.distributed as dist

DEADLINE_S = 60


class Child:
    """Runs `target(child)` in a fork. Either side may `send` to the other, which may `receive`."""

    def __init__(self, target):
        self._connection, theirs = multiprocessing.Pipe()
        self._reaped = False
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._connection.close()
                self._connection = theirs
                self.send(target(self))
            except BaseException:
                self.send(AssertionError(f"In the child:\n{traceback.format_exc()}"))
            finally:
                os._exit(0)
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._connection.close()

    def send(self, value):
        self._connection.send(value)

    def receive(self, deadline_s=DEADLINE_S):
        """Returns the next message. The child's last is what its target returned."""
        assert self._connection.poll(deadline_s), "no message came"
        message = self._connection.recv()
        if isinstance(message, AssertionError):
            raise message
        return message

    def stops(self):
        """Waits until the child has stopped (true) or ended (false)."""
        _, status = os.waitpid(self.pid, os.WUNTRACED)
        self._reaped = not os.WIFSTOPPED(status)
        return not self._reaped

    def wake(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if not self._reaped:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
            self._reaped = True


def in_child(function):
    with Child(lambda _: function()) as child:
        return child.receive()


@contextmanager
def stop_before_file_operation(number):
    """Sends this process a SIGSTOP just before its call of that number (from 0) on a file or folder."""
    calls = 0

    def watch(frame, event, function):
        nonlocal calls
        if event != "c_call" or function is os.fspath:
            return
        if function.__module__ in ("posix", "fcntl", "io", "_io") or isinstance(function.__self__, io.BufferedWriter):
            if calls == number:
                os.kill(os.getpid(), signal.SIGSTOP)
            calls += 1

    sys.setprofile(watch)
    try:
        yield
    finally:
        sys.setprofile(None)


@contextmanager
def gloo_ranks(world_size, store_file, target):
    """Yields children that run `target(rank, child)` in one default process group on loopback."""

    def join(rank, child):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
        # A file, because a TCPStore would listen on every interface.
        dist.init_process_group("gloo", init_method=store_file.as_uri(), rank=rank, world_size=world_size)
        result = target(rank, child)
        dist.barrier()  # so that no rank's exit cuts off another's last message
        return result

    with ExitStack() as stack:
        yield [stack.enter_context(Child(lambda child, rank=rank: join(rank, child))) for rank in range(world_size)]
