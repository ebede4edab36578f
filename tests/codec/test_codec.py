import argparse
import enum
import functools
import pickle
import re
import struct
import sys
import tracemalloc
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.fabric.utilities.data import AttributeDict
from lightning.pytorch.trainer.states import RunningStage, TrainerFn, TrainerState
from omegaconf import DictConfig, OmegaConf

from lightning_ft import ConfigurationError, FaultToleranceError
from lightning_ft.codec import Codec, kinds, plain, raw

PLAIN, SIGNED = Codec(None), Codec(b"key")
both = pytest.mark.parametrize("codec", [PLAIN, SIGNED], ids=["plain", "signed"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)
CALLS = []


class Colour(enum.Flag):
    RED = 1
    BLUE = 2


class Pair(NamedTuple):
    left: object
    right: object


@dataclass(frozen=True, slots=True)
class Frozen:
    number: object


@dataclass
class Watched:
    items: object = field(default_factory=lambda: CALLS.append("factory"))

    def __new__(cls, *args):
        CALLS.append("new")
        return super().__new__(cls)

    def __setattr__(self, name, value):
        CALLS.append("setattr")
        super().__setattr__(name, value)

    def __setstate__(self, state):
        CALLS.append("setstate")

    def __hash__(self):
        CALLS.append("hash")
        return 0

    def __index__(self):
        CALLS.append("index")
        return 0


@dataclass
class Finalised:
    def __del__(self):
        CALLS.append("del")


class Label(str):
    pass


VALUES = [
    [None, True, 0, -(2**63), 2**63, -(10**30), -0.0, float("inf"), 1 - 2j, "é", "\udc80", b"", b"a", bytearray(b"b")],
    {(1, "a"): {2}, None: frozenset({b"x"}), Frozen((1, 2)): (), Pair(1, 2): range(1, 9, 2), Colour.RED: slice(3)},
    [OrderedDict(b=1, a=2), defaultdict(list, a=[1]), defaultdict(None), Counter("aab"), deque([1], 3), deque()],
    [torch.bfloat16, torch.Size([2, 3]), torch.device("cuda:1"), Path("a/b"), timedelta(-1, 2, 3), DictConfig, int],
    [np.float32(1.5), np.float64(2), np.bool_(True), np.str_(""), np.datetime64("2020-01-02"), np.dtype(">i2")],
    [np.arange(6).reshape(2, 3).T, np.empty((0, 2)), np.array(3), np.array(["a", "bc"]), np.arange(9.0)[::4]],
    [Colour.RED | Colour.BLUE, Colour(0), TrainerState(fn=TrainerFn.FITTING, stage=RunningStage.TRAINING)],
    [argparse.Namespace(rate=0.1), SimpleNamespace(a=[1]), AttributeDict(a=AttributeDict(b=1)), Label("text")],
    [OmegaConf.create({"a": [1, {"b": None}], "c": "???"}), OmegaConf.create([1, "x"])],
    [torch.nn.Parameter(torch.ones(2)), torch.nn.Parameter(torch.ones(2), requires_grad=False), torch.eye(2)],
]
TENSORS = [
    torch.tensor(1.5),
    torch.empty(0, 3),
    torch.arange(12).reshape(3, 4).t(),
    torch.arange(10.0)[3::20],
    torch.ones(1).expand(4),
    torch.tensor([True, False]),
    torch.tensor([1 + 2j]).conj(),
    torch.arange(5.0).bfloat16(),
    torch.eye(3).to_sparse(),
]


def message_of(*tokens, bulk=b""):
    encoded = msgspec.msgpack.encode(tokens)
    return struct.pack("<4sQ", plain.MARK, len(encoded)) + encoded + bulk


@both
@pytest.mark.parametrize("value", VALUES)
def test_values_arrive_with_their_types(codec, value):
    codec.check(value)
    copy = codec.loads(codec.dumps(value))
    assert repr(copy) == repr(value)
    assert list(map(type, copy)) == list(map(type, value))


@both
@pytest.mark.parametrize("tensor", TENSORS)
def test_tensors_arrive_whole(codec, tensor):
    torch.testing.assert_close(codec.loads(codec.dumps({"value": [tensor]})), {"value": [tensor]}, rtol=0, atol=0)


@both
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_plain_dtype_keeps_its_bits(codec):
    for dtype in {dtype for name, dtype in raw.DTYPES.items() if not name.startswith("torch.q")}:
        bits = (torch.arange(32) % 2).to(torch.uint8)
        copy = codec.loads(codec.dumps(bits.view(dtype)))
        assert copy.dtype == dtype and torch.equal(copy.view(torch.uint8), bits)


@both
def test_what_arrives_can_be_changed_and_resized(codec):
    tensor, array = codec.loads(codec.dumps((torch.ones(2), np.ones(2))))
    array += 1
    assert tensor.resize_(100)[:2].tolist() == [1, 1] and array.tolist() == [2, 2]


@both
def test_tensors_can_travel_apart(codec):
    state, aside = torch.nn.BatchNorm1d(10_000).state_dict(), []
    message = codec.dumps(state, lambda tensor: aside.append(tensor) or len(aside) - 1)
    copy = codec.loads(message, aside)
    assert len(message) < 1000
    assert all(copy[name] is state[name] for name in state)
    assert copy._metadata == state._metadata


def test_a_pickle_without_the_runs_signature_is_not_opened(tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "opened"), "w")

    for message in (Codec(b"another key").dumps(Touches()), bytes(32) + pickle.dumps(Touches()), PLAIN.dumps(1), b""):
        with pytest.raises(FaultToleranceError, match="not signed"):
            SIGNED.loads(message)
    with pytest.raises(FaultToleranceError, match="LIGHTNING_FT_TOKEN"):
        PLAIN.loads(SIGNED.dumps(Touches()))
    with pytest.raises(FaultToleranceError, match="malformed"):
        PLAIN.loads(pickle.dumps(Touches()))
    assert not (tmp_path / "opened").exists()


def test_any_changed_or_missing_byte_of_a_signed_message_is_noticed():
    message = SIGNED.dumps(["text", torch.ones(3)])
    for index in range(len(message)):
        for damaged in (message[:index], message[:index] + bytes([message[index] ^ 1]) + message[index + 1 :]):
            with pytest.raises(FaultToleranceError, match=r"not signed|damaged"):
                SIGNED.loads(damaged)


def local_dataclass():
    @dataclass
    class Local:
        pass

    return Local()


def endless_list():
    items = []
    items.append(items)
    return items


@pytest.mark.parametrize(
    ("make", "place", "words"),
    [
        (lambda: {"a": [1, torch.nn.ReLU()]}, "['a'][1]", "torch.nn.modules.activation.ReLU"),
        (lambda: Pair(0, Frozen(functools.partial(int))), ".right.number", "functools.partial"),
        (lambda: argparse.Namespace(kind=torch.optim.SGD), ".kind", "torch.optim.sgd.SGD"),
        (lambda: defaultdict(lambda: 0), ".default_factory", "function"),
        (lambda: OrderedDict(a=np.array([None])), "['a']", "object values"),
        (lambda: {object(): 1}, ".keys()", "object"),
        (lambda: [{Watched(1): 1}], "[0]", "__hash__"),
        (lambda: deque([torch.ones(1, device="meta")]), "[0]", "without data"),
        (lambda: OmegaConf.create({"a": object()}, flags={"allow_objects": True}), "", "holds objects"),
        (local_dataclass, "", "top level"),
        (Finalised, "", "Finalised"),
        (endless_list, "[0]" * 16 + "...", "contains itself"),
    ],
)
def test_what_is_not_plain_is_refused_by_type_and_place(make, place, words):
    for attempt in (PLAIN.dumps, PLAIN.check):
        with pytest.raises(ConfigurationError, match=rf"^state{re.escape(place)} cannot .*{words}.*LIGHTNING_FT_TOKEN"):
            attempt(make(), name="state")


def test_rebuilding_runs_none_of_a_classs_code():
    message, name = PLAIN.dumps(Watched([1])), f"{__name__}:Watched"
    CALLS.clear()
    assert PLAIN.loads(message).items == [1]
    for tokens in (
        [("set", 1), ("tuple", 1), ("dataclass", 1), name],
        [("range", 1), ("dataclass", 1), name],
        [("config", 1), ("list", 1), ("dataclass", 1), name],
        [("dataclass", 1), f"{__name__}:Finalised"],
        [("dataclass", 1), "pathlib:Path"],
    ):
        with pytest.raises(FaultToleranceError, match="malformed"):
            PLAIN.loads(message_of(*tokens))
    assert CALLS == []


def test_a_message_imports_nothing():
    with pytest.raises(FaultToleranceError, match="imported no such class"):
        PLAIN.loads(message_of(("dataclass", 1), "this:Anything"))
    assert "this" not in sys.modules


def test_interpolations_are_resolved_by_the_sender_alone():
    root = OmegaConf.create({"size": 3, "model": {"width": "${size}", "broken": "${nowhere}"}})
    assert OmegaConf.to_container(PLAIN.loads(PLAIN.dumps(root.model))) == {"width": 3, "broken": "???"}
    for text in ("${size}", "\\${size}", "a\\\\${b} \\ ${", "C:\\data"):
        assert PLAIN.loads(message_of(("config", 1), ("list", 1), text))[0] == text


@pytest.mark.parametrize(
    "message",
    [
        struct.pack("<4sQ", plain.MARK, 5) + b"\xdd\xff\xff\xff\xff",
        struct.pack("<4sQ", plain.MARK, 6) + b"\x91\xdd\xff\xff\xff\xff",
        struct.pack("<4sQ", plain.MARK, 6) + b"\x91\xdb\xff\xff\xff\xff",
        struct.pack("<4sQ", plain.MARK, 2**63),
        message_of(("list", 2**40)),
        message_of(*[("tuple", 1)] * 5000, None),
        message_of(("bytes", 1), 2**33),
        message_of(("array", 3), "<f8", ("", 0), 2**30),
        message_of(("array", 3), "|O8", ("", 8), 1, bulk=bytes(8)),
        message_of(("tensor", 3), "torch.float32", ("", 0), 2**30),
        message_of(("Size", 1), ("range", 1), 2**30),
        message_of(("aside", 0)),
        message_of(1, 2),
    ],
    ids=range(13),
)
def test_a_small_message_cannot_ask_for_much(message):
    tracemalloc.start()
    try:
        with pytest.raises(FaultToleranceError, match="malformed"):
            PLAIN.loads(message)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary() | st.complex_numbers()
keys = st.integers() | st.text(max_size=3) | st.tuples(st.none(), st.binary(max_size=2))


@seeded
@given(st.recursive(scalars, lambda it: st.lists(it) | st.tuples(it, it) | st.dictionaries(keys, it), max_leaves=8))
def test_nested_builtins_arrive_unchanged(value):
    assert repr(PLAIN.loads(PLAIN.dumps(value))) == repr(value)


def opens_or_is_refused(message):
    try:
        value = PLAIN.loads(message)
    except FaultToleranceError as error:
        assert len(str(error)) < 500
    else:
        PLAIN.check(value)  # Nothing comes out that could not have gone in.


@seeded
@given(st.data())
def test_damaged_bytes_open_or_are_refused(data):
    message = bytearray(PLAIN.dumps(data.draw(st.sampled_from([*VALUES, TENSORS]))))
    for _ in range(data.draw(st.integers(1, 3))):
        message[data.draw(st.integers(0, len(message) - 1))] = data.draw(st.integers(0, 255))
    opens_or_is_refused(bytes(message))


def spelt(kind, parts):
    return [(kind, len(parts)), *(token for part in parts for token in part)]


atoms = st.sampled_from(
    [None, True, -1, 0, 2, 2**62, 1.5, "a", "int", "<f4", "torch.int64", f"{__name__}:Pair", ("", 0)]
)
trees = st.recursive(
    atoms.map(lambda atom: [atom]),
    lambda it: st.builds(spelt, st.sampled_from(sorted(kinds.BY_NAME)), st.lists(it, max_size=4)),
    max_leaves=6,
)


@seeded
@given(trees)
def test_kinds_with_the_wrong_parts_open_or_are_refused(tokens):
    opens_or_is_refused(message_of(*tokens))
