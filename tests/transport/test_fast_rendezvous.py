import ctypes
import os
import random
import signal
import threading

import psutil
import pytest
import torch

from lightning_ft.transport import gloo_flags
from lightning_ft.transport.channel import GroupBroken
from lightning_ft.transport.group import Group
from lightning_ft.transport.records import Record
from tests.transport.processes import FOREVER_S, WatchedStore, await_resources, resources, signal_self, tell
from tests.transport.store_traffic import measure

VIEWS = int(os.environ.get("LIGHTNING_FT_SOAK_VIEWS", "200"))
SIZE = 4


def test_it_cuts_store_traffic():
    stock, plain, mesh, lazy = (measure(name, 24) for name in ("torch", "plain", "fast mesh", "fast lazy"))
    assert mesh[0] < stock[0]
    assert mesh[1] < 0.7 * min(plain[1], stock[1])
    assert lazy[1] < 0.5 * mesh[1]


def environment():
    """As Python sees it, and as gloo and child processes do."""
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return dict(os.environ), [
        getenv(name.encode()) for name in (gloo_flags.RANK_AS_SEQUENCE_NUMBER, gloo_flags.LAZY_INIT)
    ]


@pytest.mark.parametrize(
    ("fast", "full_mesh", "variables", "sends_numbers", "connections"),
    [
        (True, True, {}, False, 3),
        (True, False, {}, False, 2),
        (False, False, {}, True, 3),
        (True, True, {gloo_flags.RANK_AS_SEQUENCE_NUMBER: "0"}, True, 3),
        (False, True, {gloo_flags.RANK_AS_SEQUENCE_NUMBER: "1"}, False, 3),
        (True, False, {gloo_flags.LAZY_INIT: "0"}, False, 3),
        (False, False, {gloo_flags.LAZY_INIT: "1"}, False, 2),
    ],
)
def test_the_users_environment_wins_and_stays(fork, server, fast, full_mesh, variables, sends_numbers, connections):
    def member(pipe, rank):
        def connected():
            return {each for each in psutil.Process().net_connections() if each.raddr}

        os.environ.update(variables)
        store = server.connect()
        before, inherited = environment(), connected()
        group = Group(lambda: store, "g", rank, SIZE, timeout=FOREVER_S, fast=fast, full_mesh=full_mesh)
        group.run(lambda channel: channel.all_gather(b""))
        assert environment() == before
        tell(pipe, (Record.parse(store.get(f"g/{rank}")).has_sequence_numbers, len(connected() - inherited)))
        pipe.recv()

    for child in [fork(member, rank) for rank in range(SIZE)]:
        assert child.receive() == (sends_numbers, connections)


def test_the_environment_is_restored_while_waiting_and_after_a_failure(fork, server):
    def member(pipe):
        before = environment()
        Group(server.connect, "waits", 0, 2, timeout=FOREVER_S, fast=True, full_mesh=True)
        server.connect().wait(["waits/0"])
        assert environment() == before
        os.environ["GLOO_SOCKET_IFNAME"] = "nonesuch0"
        before = environment()
        with pytest.raises(GroupBroken):
            Group(server.connect, "fails", 0, 2, timeout=FOREVER_S, fast=True, full_mesh=True, host=None).run(print)
        assert environment() == before

    fork(member).receive()


def test_ranks_may_differ_in_the_sequence_number_flag(fork, server):
    def member(pipe, rank):
        group = Group(server.connect, "g", rank, SIZE, timeout=FOREVER_S, fast=rank % 2 == 0, full_mesh=True)
        return len(group.run(lambda channel: channel.all_gather(b"")))

    assert [child.receive() for child in [fork(member, rank) for rank in range(SIZE)]] == [SIZE] * SIZE


def exercise(channel):
    assert channel.all_gather(bytes([channel.rank]) * 100_000) == [bytes([rank]) * 100_000 for rank in range(SIZE)]
    opposite, received = (channel.rank + SIZE // 2) % SIZE, torch.zeros(1000)
    channel.transfer([(opposite, torch.ones(1000))], [(opposite, received)])
    channel.confirm([opposite])
    assert received.all()


def victim(pipe, server, view, rank, full_mesh, moment, delay_s):
    """Dies after a store request, or from a timer started there, which lands among gloo's connects and messages."""

    def after(request):
        if request == moment and delay_s:
            signal.setitimer(signal.ITIMER_REAL, delay_s)
        elif request == moment:
            signal_self(signal.SIGKILL)

    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # as abrupt as SIGKILL, and the kernel can time it
    after("start")
    store = WatchedStore(server.connect(), after)
    Group(lambda: store, view, rank, SIZE, timeout=FOREVER_S, fast=True, full_mesh=full_mesh).run(exercise)
    signal_self(signal.SIGKILL)


def survivor(pipe, server, full_mesh):
    """Follows orders: (view, rank, whether to fork a loader worker), then a notice that the view is over."""

    def take_part(group):
        try:
            group.run(exercise)
            tell(pipe, "done")
        except GroupBroken:
            tell(pipe, "broken")

    before, variables = resources(), environment()
    while order := pipe.recv():
        view, rank, forks = order
        group = Group(server.connect, view, rank, SIZE, timeout=FOREVER_S, fast=True, full_mesh=full_mesh)
        runner = threading.Thread(target=take_part, args=(group,))
        runner.start()
        pipe.recv()
        if forks and os.fork() == 0:
            signal.alarm(1)  # it keeps copies of the sockets while the group is destroyed
            signal.pause()
        group.close()
        runner.join()
    await_resources(before)
    assert environment() == variables


@pytest.mark.parametrize("full_mesh", [True, False], ids=["mesh", "lazy"])
def test_it_holds_across_view_changes_with_kills_during_set_up(fork, server, full_mesh):
    def quiet_survivor(pipe):
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # reaps the workers
        return survivor(pipe, server, full_mesh)

    draw = random.Random(0)
    survivors = [fork(quiet_survivor) for _ in range(SIZE)]
    outcomes = []
    for number in range(VIEWS):
        view, ranks, healthy = f"view/{number}", draw.sample(range(SIZE), SIZE), number % 5 == 4
        members = survivors if healthy else survivors[:-1]
        for member, rank in zip(members, ranks, strict=False):
            member.send((view, rank, draw.random() < 0.2))
        if healthy:
            assert [member.receive() for member in members] == ["done"] * SIZE
        else:
            moment = draw.choice(["start", "set", "multi_get", "multi_get", "multi_get"])
            delay_s = draw.choice([0, draw.uniform(0, 0.001), draw.uniform(0, 0.005)])
            doomed = fork(victim, server, view, ranks[-1], full_mesh, moment, delay_s)
            assert doomed.await_death() in (signal.SIGKILL, signal.SIGALRM)
            doomed.end()
        for member in members:
            member.send("the view is over")
        if not healthy:
            outcomes += [member.receive() for member in members]
        # Records stay: a broken group may be between seeing one and fetching it, and this client would wait for it.
    assert outcomes.count("broken") > len(outcomes) / 2
    for member in survivors:
        member.send(None)
        member.receive()
