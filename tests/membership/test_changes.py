"""The machines of a large run read what has changed, and end up with the very state that the controller has stored."""

from contextlib import closing
from itertools import pairwise
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from benchmarks.light_members import Crowd
from lightning_ft.coordinator.connect import connect
from lightning_ft.coordinator.url import CoordinatorUrl
from lightning_ft.membership import changes, sealing
from lightning_ft.membership.records import Change, Host, RunSpec, State
from lightning_ft.membership.rules import assign_shards
from lightning_ft.membership.sealing import STATE, Sealer
from lightning_ft.membership.views import ReplicaId, View
from tests.cluster.servers import Etcd
from tests.coordinator.test_contract import Embedded
from tests.membership.test_sealing import SEALER, Absurdities, Keys

SIZE = 6


class Watched:
    """Counts how often a machine that does not control reads the whole state."""

    def __init__(self, coordinator):
        self.swap, self._read, self.whole_reads = coordinator.swap, coordinator.read, 0

    def read(self, keys):
        self.whole_reads += keys == [STATE]
        return self._read(keys)

    def stored(self):
        return Sealer(b"a token").open(STATE, self._read([STATE])[0], State)


@pytest.fixture(autouse=True)
def every_state_is_large(monkeypatch):
    monkeypatch.setattr(sealing, "LARGEST_READ_WHOLE", 0)


def running(coordinator):
    watched = Watched(coordinator)
    crowd = Crowd(SIZE, watched)
    crowd.settle(SIZE)
    watched.whole_reads = 0
    return crowd, watched


def all_agree(crowd, watched):
    return {msgspec.msgpack.encode(member.state) for member in crowd.members if member.is_up} == {
        msgspec.msgpack.encode(watched.stored())
    }


@pytest.mark.parametrize("kind", ["tcp", "etcd"])
def test_only_a_newcomer_and_a_new_controller_read_the_whole_state(kind, tmp_path):
    with (
        Embedded() if kind == "tcp" else Etcd(tmp_path) as server,
        closing(connect(CoordinatorUrl.parse(server.url()), timeout=30)) as coordinator,
    ):
        crowd, watched = running(coordinator)
        crowd.members[3].has_replica = False
        crowd.settle(SIZE - 1)
        assert (watched.whole_reads, all_agree(crowd, watched)) == (0, True)

        spare = crowd.add(SIZE)
        spare.replace_replica()
        crowd.settle(SIZE)
        assert (watched.whole_reads, spare.state.guests, all_agree(crowd, watched)) == (1, (3,), True)

        crowd.members[0].is_up = False  # the controller
        crowd.members[2].has_replica = False
        crowd.settle(SIZE - 2)
        assert 0 not in spare.state.hosts
        assert (watched.whole_reads, all_agree(crowd, watched)) == (2, True)


@pytest.mark.parametrize(("kept", "whole_reads"), [(32, 0), (2, 1)])
def test_a_machine_that_has_missed_changes_catches_up(kept, whole_reads, monkeypatch):
    monkeypatch.setattr(sealing, "_CHANGES_KEPT", kept)
    crowd, watched = running(Keys())
    spare = crowd.add(SIZE)
    crowd.run(1.0)
    spare.is_up = False
    for lost in (1, 2, 3):
        crowd.members[lost].has_replica = False
        crowd.settle(SIZE - lost)
    spare.is_up, watched.whole_reads, old = True, 0, spare.state
    crowd.run(1.0, until=lambda: spare.state is not old)
    assert (watched.whole_reads, all_agree(crowd, watched)) == (whole_reads, True)


@pytest.mark.parametrize("token", [b"a token", b"another"], ids=["a rival controller's", "a stranger's"])
def test_a_change_that_leads_to_another_state_is_not_followed(token):
    class Overwritten(Keys):
        def swap(self, key, expected, value):
            if key.startswith("change/"):
                value = Sealer(token).seal(key, Change({"too_few": True, "version": int(key[7:])}, {}, None))
            return super().swap(key, expected, value)

    crowd, watched = running(Overwritten())
    crowd.members[3].has_replica = False
    crowd.settle(SIZE - 1)
    assert all_agree(crowd, watched) and watched.whole_reads >= SIZE - 1


def test_a_change_turns_any_state_into_any_other():
    absurd = Absurdities(Random(0))
    sealed = [SEALER.seal(STATE, state) for _ in range(1500) if (state := absurd.state()).view]
    records = sealing.RunRecords(Keys(), SEALER, RunSpec(4, 2, 0, True, True))
    states = [state for each in sealed if isinstance(state := records.open(STATE, each, State), State)]
    assert len(states) > 100
    for old, new in pairwise(states):
        change = SEALER.open("key", SEALER.seal("key", changes.between(old, new)), Change)
        assert changes.digest_of(changes.apply(old, change)) == changes.digest_of(new)


@pytest.mark.parametrize("within_a_step", [False, True])
def test_the_change_for_one_loss_is_as_small_after_many(within_a_step):
    def state_of(size, slots, owners=()):
        members = tuple(ReplicaId(slot, slot % 3) for slot in slots)
        view = View(len(slots), 0, members, (), slots[0], assign_shards(size, slots, owners))
        hosts = {slot: Host(f"id {slot}", f"host-{slot}", "10.0.0.1", 1, 2) for slot in slots}
        return State("x", RunSpec(size, 1, 0, True, True), size, view=view, hosts=hosts, incarnations=dict(members))

    for size in (16, 2048):
        slots = sorted(Random(0).sample(range(size), size * 3 // 4))
        old = state_of(size, slots[:-1])
        new = state_of(size, slots[:1] + slots[2:-1], old.view.owners if within_a_step else ())
        change = changes.between(old, replace(new, interrupted=True))
        assert len(msgspec.msgpack.encode(change)) < 120
