"""Whatever is in the coordinator, reading it gives a record or `Unreadable`, and no record crashes the controller."""

import hmac
import itertools
import zlib
from contextlib import suppress
from random import Random

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lightning_ft.membership.client import CallIsOver, MembershipClient
from lightning_ft.membership.records import (
    ControllerRecord,
    Ending,
    Failure,
    Host,
    Location,
    Machine,
    RunSpec,
    Start,
    State,
)
from lightning_ft.membership.sealing import MAX_RECORD_BYTES, PROTOCOL, Sealer, Unreadable
from lightning_ft.membership.views import ReplicaId, Report, SlotStatus, View
from simulation.scenario import draw

seeded = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))

SPEC = RunSpec(4, 2, 0, True, True)
SEALER = Sealer(None)
KINDS = st.sampled_from([State, Machine, ControllerRecord])
HOSTS = [Host(name, name, "127.0.0.1", 1, 2) for name in "abc"]
VIEW = View(1, 0, (ReplicaId(0, 0), ReplicaId(2, 0)), (), 0, (0, 0, 2, 2))
STATE = State("x", SPEC, 4, view=VIEW, hosts={0: HOSTS[0], 1: HOSTS[1]})


def signed(body):
    """Without a token, anyone can make a signature that holds."""
    return b"LFT" + bytes([PROTOCOL, 0]) + hmac.digest(b"", b"record key\0" + body, "sha256") + body


def packed(value):
    return signed(zlib.compress(msgspec.msgpack.encode(value)))


def test_these_tests_sign_as_the_sealer_does():
    assert SEALER.open("key", packed(STATE), State) == STATE


@seeded
@given(
    st.binary(max_size=80), st.sampled_from([bytes, b"LFT".__add__, signed, lambda b: signed(zlib.compress(b))]), KINDS
)
def test_noise_is_unreadable(noise, wrap, kind):
    with pytest.raises(Unreadable, match=r"\w+ \w+"):
        SEALER.open("key", wrap(noise), kind)


@seeded
@given(st.data(), st.sampled_from([None, b"token"]))
def test_a_changed_or_shortened_record_is_unreadable(data, token):
    sealer = Sealer(token)
    sealed = bytearray(sealer.seal("key", STATE))
    index = data.draw(st.integers(0, len(sealed) - 1))
    shortened = sealed[:index]
    sealed[index] ^= data.draw(st.integers(1, 255))
    for damaged in (sealed, shortened):
        with pytest.raises(Unreadable):
            sealer.open("key", bytes(damaged), State)


@seeded
@given(st.data())
def test_a_damaged_body_with_a_good_signature_is_read_or_refused(data):
    body = bytearray(msgspec.msgpack.encode(STATE))
    for index, byte in data.draw(st.lists(st.tuples(st.integers(0, len(body) - 1), st.integers(0, 255)), max_size=4)):
        body[index] = byte
    with suppress(Unreadable):
        assert isinstance(SEALER.open("key", signed(zlib.compress(body)), State), State)


@pytest.mark.parametrize(
    "body",
    [
        msgspec.msgpack.encode(State("x" * MAX_RECORD_BYTES, SPEC, 4)),
        b"\x81\xa1x" + b"\x91" * 100_000 + b"\x00",
        b"\x81\xa6absent\xdd\x00\xff\xff\xff",
    ],
    ids=["too long", "nested", "claims a long list"],
)
def test_a_record_past_the_limits_is_refused(body):
    with pytest.raises(Unreadable, match="malformed or over"):
        SEALER.open("key", signed(zlib.compress(body, 1)), State)


def test_a_record_counts_only_under_its_own_key_and_token():
    sealed = Sealer(b"one").seal("key", STATE)
    for sealer, key in ((Sealer(b"two"), "key"), (Sealer(None), "key"), (Sealer(b"one"), "other")):
        with pytest.raises(Unreadable, match="LIGHTNING_FT_TOKEN"):
            sealer.open(key, sealed, State)


class Absurdities:
    """Well-typed records whose fields are unrelated, but often match by chance."""

    def __init__(self, rng):
        self.rng = rng

    def pick(self, *options):
        return self.rng.choice(options)

    def flag(self):
        return self.pick(False, True)

    def number(self):
        return self.pick(-(2**63), -1, 7, 2**64 - 1) if self.rng.random() < 0.02 else self.pick(0, 0, 0, 1)

    def several(self, make):
        return tuple(make() for _ in range(self.pick(0, 0, 1, 2)))

    def maybe(self, make):
        return make() if self.rng.random() < 0.3 else None

    def host(self):
        return self.pick(*HOSTS)

    def id(self):
        return self.host().id

    def state(self):
        number, pick = self.number, self.pick
        slots = sorted(self.rng.sample(range(4), pick(1, 2, 4)))
        members, owners = tuple(ReplicaId(slot, number()) for slot in slots), tuple(pick(*slots) for _ in range(4))
        view = pick(
            None, *[View(number(), number(), members, self.several(lambda: pick(*slots)), pick(*slots), owners)] * 4
        )
        ending = Ending(pick("completed", "stopped", "failed"))
        return State(
            pick("x", "x", "x", "y"),
            SPEC,
            view=view,
            hosts={slot // 2: pick(HOSTS[slot // 2], self.host()) for slot in slots},
            vacant=dict(self.several(lambda: (number(), self.id()))),
            openings=dict(self.several(lambda: (number(), self.id()))),
            annexes=self.several(lambda: pick(*SPEC.annexes)),
            **{name: self.several(lambda: self.rng.randrange(4)) for name in ("lent", "wanted")},
            incarnations=dict(self.several(lambda: (number(), number()))),
            start=self.maybe(lambda: Start(number())),
            stop=self.maybe(lambda: self.maybe(lambda: ending)),
            ending=self.maybe(lambda: self.maybe(lambda: ending)),
            **{name: self.several(number) for name in ("absent", "keepers", "latecomers")},
            **{name: self.flag() for name in ("interrupted", "joiners_waiting", "too_few", "is_short")},
            **{name: number() for name in ("needed", "version", "generation", "next_view", "fruitless_generations")},
        )

    def machine(self, block):
        number, flag, maybe = self.number, self.flag, self.maybe

        def status(slot):
            report = self.pick(None, *[Report(number(), flag(), number(), flag())] * 3)
            return SlotStatus(ReplicaId(slot, number()), self.pick(False, True, True), flag(), report)

        def failure():
            return Failure("f", number(), Location(number(), flag(), 0, 0), "", maybe(str), maybe(self.id))

        return Machine(
            self.pick(HOSTS[block], self.host()),
            SPEC,
            lineage=self.pick(None, "x", "x", "x", "y"),
            statuses=tuple(map(status, SPEC.slots_of(block))),
            checkpoint=(number(), number()),
            start=maybe(lambda: Start(number())),
            present=self.several(number),
            cut_from=self.several(self.id),
            refused_by=self.several(self.id),
            failures=self.several(failure),
            done=maybe(lambda: self.pick("completed", "stopped", "failed")),
            gone=bool(maybe(flag)),
            memory=maybe(self.state),
            **{name: flag() for name in ("veteran", "holds", "keeps", "stuck", "overdue", "has_result")},
            **{name: number() for name in ("generation", "view_seen", "step", "beat")},
        )


class Keys(dict):
    def read(self, keys):
        return [self.get(key) for key in keys]

    def swap(self, key, expected, value):
        if self.get(key) == expected:
            self[key] = value
        return self.get(key)


@settings(seeded, max_examples=1500)
@given(st.integers(0, 2**32))
def test_absurd_records_do_not_crash_the_chair(seed):
    rng, keys, ids = Random(seed), Keys(), map(str, itertools.count())
    absurd = Absurdities(rng)
    # A spare, so that every block's record is a stranger's.
    client = MembershipClient(
        keys, SEALER, HOSTS[2], SPEC, draw(rng).settings, node=2, needed=4, new_id=lambda: next(ids)
    )
    for turn in range(12):
        records = {"state": absurd.state(), "machine/0": absurd.machine(0), "machine/1": absurd.machine(1)}
        keys |= {key: SEALER.seal(key, record) for key, record in records.items() if not turn or rng.random() < 0.15}
        with suppress(CallIsOver):
            client.exchange(lambda block: Machine(HOSTS[2], SPEC), None, {}, rng.choice((0.01, 0.2, 3.0)))
        assert client.block in (None, *SPEC.blocks, *SPEC.annexes)
