import fcntl
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref

import pytest
import torch

from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.group import Group
from lightning_ft.transport.records import delete_records
from tests.transport.processes import (
    FOREVER_S,
    PATIENCE_S,
    WatchedStore,
    await_resources,
    resources,
    signal_past_the_main_thread,
    signal_self,
    tell,
)

PROMPT_S = 1.0


def join(connect, rank, size, *, timeout=FOREVER_S, full_mesh=True, prefix="g", **options):
    return Group(connect, prefix, rank, size, timeout=timeout, fast=True, full_mesh=full_mesh, **options)


def barrier(channel):
    return channel.all_gather(b"")


def interrupt_on_request(pipe, group):
    def listen():
        pipe.recv()
        group.interrupt("evicted")

    threading.Thread(target=listen).start()


def assert_interrupted_promptly(child):
    start = time.monotonic()
    child.send()
    assert child.receive() == "evicted"
    assert time.monotonic() - start < PROMPT_S


def reason_of_breaking(group, work=barrier):
    with pytest.raises(GroupBroken) as caught:
        group.run(work)
    return str(caught.value)


def test_the_result_of_abandoned_work_is_not_kept():
    group, has_left, results = join(None, 0, 1), threading.Event(), []

    def finish_late(channel):
        group.interrupt("evicted")
        has_left.wait(PATIENCE_S)
        results.append(weakref.ref(result := torch.ones(1)))
        return result

    assert reason_of_breaking(group, finish_late) == "evicted"
    has_left.set()
    assert group.wait_released(PATIENCE_S) and results[0]() is None


def test_a_single_rank_needs_no_store():
    group = join(None, 0, 1)
    assert group.run(lambda channel: (channel.rank, channel.size, channel.all_gather(b"x"))) == (0, 1, [b"x"])
    group.close()
    assert group.wait_released(PATIENCE_S)


def test_the_works_own_errors_pass_through_and_the_first_reason_sticks():
    group = join(None, 0, 1)
    error = RuntimeError("a bug")

    def work(channel):
        raise error

    with pytest.raises(RuntimeError) as caught:
        group.run(work)
    assert caught.value is error
    assert group.run(barrier) == [b""]
    group.interrupt("first")
    group.interrupt("second")
    group.close()
    assert [reason_of_breaking(group), reason_of_breaking(group)] == ["first", "first"]


def test_ctrl_c_reaches_the_caller_and_breaks_the_group(fork):
    def member(pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = join(None, 0, 1)
        with pytest.raises(KeyboardInterrupt):
            group.run(lambda channel: (tell(pipe), pipe.recv()))
        return reason_of_breaking(group)

    child = fork(member)
    child.receive()
    os.kill(child.pid, signal.SIGINT)
    assert "KeyboardInterrupt" in child.receive()


def test_a_ctrl_c_that_wakes_nobody_reaches_the_caller_too(fork):
    def member(pipe):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        group = join(None, 0, 1)
        with pytest.raises(KeyboardInterrupt):
            group.run(lambda channel: (signal_past_the_main_thread(signal.SIGINT), pipe.recv()))
        return reason_of_breaking(group)

    assert "KeyboardInterrupt" in fork(member).receive()


def test_a_store_that_refuses_breaks_the_group():
    def connect():
        raise ConnectionRefusedError("nobody home")

    assert "nobody home" in reason_of_breaking(join(connect, 0, 2))


@pytest.mark.parametrize("full_mesh", [True, False])
def test_every_survivor_notices_a_killed_peer_by_itself(fork, server, full_mesh):
    def member(pipe, rank):
        before = resources()
        group = join(server.connect, rank, 5, full_mesh=full_mesh)
        group.run(barrier)
        tell(pipe)
        if rank == 0:
            pipe.recv()
        reason_of_breaking(group)
        await_resources(before)

    victim, *survivors = children = [fork(member, rank) for rank in range(5)]
    for child in children:
        child.receive()
    victim.end()
    for survivor in survivors:
        survivor.receive()


def test_both_ends_notice_a_connection_that_fails_in_the_middle_of_a_message(fork, server, tmp_path):
    """Gloo by itself wakes neither. The receiver's memory ends early, which fails at the same byte every time."""
    length, usable = 64 << 20, 1 << 20

    def member(pipe, rank):
        if rank == 0:
            sends, receives = [(1, torch.ones(length, dtype=torch.uint8))], []
        else:
            tensor = torch.from_file(str(tmp_path / "memory"), shared=True, size=length, dtype=torch.uint8)
            os.truncate(tmp_path / "memory", usable)
            sends, receives = [], [(0, tensor)]
        before = resources()
        reason_of_breaking(join(server.connect, rank, 2), lambda c: (c.transfer(sends, receives), barrier(c)))
        await_resources(before)

    for child in [fork(member, rank) for rank in range(2)]:
        child.receive()
    assert (tmp_path / "memory").read_bytes()[0] == 1


@pytest.mark.parametrize("operation", ["all_gather", "transfer", "all_reduce"])
def test_an_interrupt_frees_everyone_from_a_frozen_peer(fork, server, operation):
    def member(pipe, rank):
        def work(channel):
            tell(pipe)
            if operation == "transfer":
                channel.transfer([(0, torch.ones(1000))], [(0, torch.ones(1000))])
            else:
                getattr(channel, operation)(b"" if operation == "all_gather" else torch.ones(1000))

        before = resources()
        group = join(server.connect, rank, 3)
        group.run(barrier)
        if rank == 0:
            signal_self(signal.SIGSTOP)
            return reason_of_breaking(group)
        interrupt_on_request(pipe, group)
        tell(pipe, reason_of_breaking(group, work))
        return await_resources(before)

    frozen, first, second = (fork(member, rank) for rank in range(3))
    frozen.await_freeze()
    first.receive()
    second.receive()
    assert_interrupted_promptly(first)
    second.send()
    second.receive()
    first.receive()
    second.receive()
    frozen.thaw()
    assert frozen.receive()


def test_peers_notice_an_interrupt_although_a_forked_worker_holds_the_sockets(fork, server):
    def member(pipe, rank):
        group = join(server.connect, rank, 2)
        group.run(barrier)
        if rank == 1:
            return reason_of_breaking(group)
        if os.fork() == 0:
            signal.pause()
        return group.interrupt("evicted")

    for child in [fork(member, rank) for rank in range(2)]:
        child.receive()


def test_a_forked_worker_cannot_break_its_parents_group(fork, server):
    def member(pipe, rank):
        group = join(server.connect, rank, 2)
        group.run(barrier)
        if (worker := os.fork()) == 0:
            group.close()
            os._exit(0)
        os.waitpid(worker, 0)
        return group.run(barrier)

    assert [child.receive() for child in [fork(member, rank) for rank in range(2)]] == [[b"", b""]] * 2


@pytest.mark.parametrize("stage", ["construction", "operation"])
def test_the_timeout_fires(fork, server, stage):
    def peer(pipe):
        join(server.connect, 1, 2).run(lambda channel: tell(pipe))
        pipe.recv()

    def member(pipe):
        before, start = resources(), time.monotonic()
        reason_of_breaking(join(server.connect, 0, 2, timeout=1))
        elapsed = time.monotonic() - start
        await_resources(before)
        return elapsed

    if stage == "operation":
        fork(peer)
    assert 0.99 <= fork(member).receive() < 1 + PROMPT_S


def test_an_interrupt_ends_the_wait_for_a_peers_record(fork, server):
    def member(pipe):
        before = resources()
        group = join(server.connect, 0, 2)
        interrupt_on_request(pipe, group)
        tell(pipe, reason_of_breaking(group))
        await_resources(before)

    child = fork(member)
    server.connect().wait(["g/0"])
    assert_interrupted_promptly(child)
    child.receive()


def test_an_interrupt_does_not_wait_for_a_frozen_store(fork, server):
    def member(pipe):
        before = resources()
        group = join(lambda: (tell(pipe), server.connect())[1], 0, 2)
        interrupt_on_request(pipe, group)
        tell(pipe, reason_of_breaking(group))
        await_resources(before)

    server.freeze()
    child = fork(member)
    child.receive()
    assert_interrupted_promptly(child)
    server.thaw()
    child.receive()


def test_successive_groups_can_share_a_client_that_was_frozen_for_a_while(fork, server):
    def member(pipe, rank):
        store = server.connect()
        tell(pipe)
        pipe.recv()
        abandoned = join(lambda: store, rank, 3, prefix="abandoned")
        group = join(lambda: store, rank, 2)
        abandoned.close()
        return group.run(barrier)

    children = [fork(member, rank) for rank in range(2)]
    for child in children:
        child.receive()
    server.freeze()
    for child in children:
        child.send()
    assert children[0].is_silent_for(0.5)
    server.thaw()
    assert [child.receive() for child in children] == [[b"", b""]] * 2


@pytest.mark.parametrize("outcome", ["interrupt", "thaw"])
def test_the_wait_for_a_frozen_peer_to_connect(fork, server, outcome):
    """The end with the lower port listens, and has no socket to shut. The other one freezes just before it calls."""

    def member(pipe, rank):
        def after(request):
            if request == "multi_get":
                tell(pipe, int.from_bytes(port_in(server.connect().get(f"g/{rank}")), "little"))
                if pipe.recv() == "freeze":
                    signal_self(signal.SIGSTOP)
                told.set()

        before, told = resources(), threading.Event()
        group = join(lambda: WatchedStore(server.connect(), after), rank, 2)
        if outcome == "thaw":
            return group.run(barrier)
        # Not in `after`: the group's thread can get there before `join` has returned the group.
        assert told.wait(PATIENCE_S)
        interrupt_on_request(pipe, group)
        tell(pipe, reason_of_breaking(group))
        return await_resources(before)

    def port_in(record):
        start = 8 + record[0] + 8 + 2
        return record[start : start + 2]  # gloo compares ports without swapping their bytes

    children = [fork(member, rank) for rank in range(2)]
    listener, caller = sorted(children, key=lambda child: child.receive())
    caller.send("freeze")
    caller.await_freeze()
    listener.send("go on")
    assert listener.is_silent_for(0.3 if outcome == "interrupt" else 3)
    if outcome == "thaw":
        caller.thaw()
        assert listener.receive() == caller.receive() == [b"", b""]
    else:
        assert_interrupted_promptly(listener)
        listener.receive()


def test_an_interrupt_touches_nothing_else(fork, server, tmp_path):
    def member(pipe, rank):
        listener = socket.create_server(("127.0.0.1", 0))
        near = socket.create_connection(listener.getsockname())
        far, _ = listener.accept()
        store = server.connect()
        locked = (tmp_path / str(rank)).open("w")
        fcntl.lockf(locked, fcntl.LOCK_EX)
        doomed, spared = (join(server.connect, rank, 2, prefix=prefix) for prefix in ("doomed", "spared"))
        doomed.run(barrier)
        spared.run(barrier)
        socket.setdefaulttimeout(5)

        doomed.close()
        assert doomed.wait_released(PATIENCE_S)

        assert spared.run(barrier) == [b"", b""]
        near.sendall(b"x")
        assert far.recv(1) == b"x"
        assert os.get_blocking(near.fileno())
        assert store.num_keys()
        socket.create_connection(listener.getsockname()).close()
        tell(pipe)
        pipe.recv()

    for child in [fork(member, rank) for rank in range(2)]:
        child.receive()
    with (tmp_path / "0").open("w") as file, pytest.raises(BlockingIOError):
        fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


@pytest.mark.parametrize("full_mesh", [True, False])
def test_delete_records_leaves_only_other_keys(fork, server, full_mesh):
    store = server.connect()
    others = store.num_keys()
    store.set("g2/0", "another group's")
    members = [fork(lambda _, r: join(server.connect, r, 3, full_mesh=full_mesh).run(barrier), r) for r in range(3)]
    for child in members:
        child.receive()
    delete_records(store, "g", 3)
    delete_records(store, "g", 3)
    assert store.delete_key("g2/0")
    assert store.num_keys() == others


def test_without_a_host_the_interface_variable_decides(fork, server):
    def member(pipe, rank, interface):
        os.environ["GLOO_SOCKET_IFNAME"] = interface
        group = join(server.connect, rank, 2, host=None, prefix=interface)
        return group.run(barrier) if interface == "lo" else reason_of_breaking(group)

    assert [child.receive() for child in [fork(member, rank, "lo") for rank in range(2)]] == [[b"", b""]] * 2
    assert "nonesuch0" in fork(member, 0, "nonesuch0").receive()


def test_an_interpreter_exits_cleanly_with_groups_still_open():
    script = """
import threading
from torch.distributed import HashStore
from lightning_ft.transport.group import Group

store = HashStore()
def join(prefix, rank):
    return Group(lambda: store, prefix, rank, 2, timeout=2400, fast=True, full_mesh=True)

waiting, idle, constructing = join("a", 0), join("a", 1), join("b", 0)
entered = threading.Event()
def wait():
    try:
        waiting.run(lambda channel: (entered.set(), channel.all_gather(b"")))
    except Exception:
        pass
threading.Thread(target=wait, daemon=True).start()
entered.wait()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
