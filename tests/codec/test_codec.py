import argparse
import enum
import functools
import pickle
import re
import subprocess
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
from lightning_ft.codec import Codec, classes, kinds, plain, raw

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


def node(class_name, *args, keys=(), items=(), data=b""):
    return kinds.Node(args, keys, items, [data], class_name)


message_of = msgspec.msgpack.encode
NODE, EMPTY = b"\x95", b"\x90"  # How MessagePack starts a list of five, and of none.


def nested_tuples(levels):
    return (NODE + 2 * EMPTY + b"\x91") * levels + message_of(None) + (EMPTY + message_of("tuple")) * levels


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
    for tree in (
        node("set", keys=[node("tuple", items=[node(name)])]),
        node("dict", keys=[node(name)], items=[1]),
        node("range", node(name)),
        node("ListConfig", node("list", items=[node(name)])),
        node(f"{__name__}:Finalised"),
        node("pathlib:Path"),
    ):
        with pytest.raises(FaultToleranceError, match="malformed"):
            PLAIN.loads(message_of(tree))
    assert CALLS == []


def test_a_message_imports_nothing():
    with pytest.raises(FaultToleranceError, match="imported no such class"):
        PLAIN.loads(message_of(node("this:Anything")))
    assert "this" not in sys.modules


def test_interpolations_are_resolved_by_the_sender_alone():
    root = OmegaConf.create({"size": 3, "model": {"width": "${size}", "broken": "${nowhere}"}})
    assert OmegaConf.to_container(PLAIN.loads(PLAIN.dumps(root.model))) == {"width": 3, "broken": "???"}
    for text in ("${size}", "\\${size}", "a\\\\${b} \\ ${", "C:\\data"):
        assert PLAIN.loads(message_of(node("ListConfig", node("list", items=[text]))))[0] == text


@pytest.mark.parametrize(
    "message",
    [
        b"\xdd\xff\xff\xff\xff",
        NODE + b"\xdd\xff\xff\xff\xff",
        NODE + b"\x91\xdb\xff\xff\xff\xff",
        NODE + 3 * EMPTY + b"\x91\xc6\xff\xff\xff\xff",
        NODE + 2 * EMPTY + b"\xdd\xff\xff\xff\xff",
        (NODE + b"\xdd\x00\x00\x40\x00") * 99 + bytes(2**14),
        nested_tuples(5000),
        message_of(kinds.Node(chunks=[2**33], class_name="bytes")),
        message_of(node("ndarray", "<f8", 2**30)),
        message_of(node("ndarray", "|O8", 1, data=bytes(8))),
        message_of(node("Tensor", "torch.float32", 2**30)),
        message_of(node("Size", node("range", 2**30))),
        message_of(node("aside", 0)),
        message_of(node("no kind")),
        message_of(1) + message_of(2),
    ],
    ids=range(15),
)
def test_a_small_message_cannot_ask_for_much(message):
    tracemalloc.start()
    try:
        with pytest.raises(FaultToleranceError, match="malformed"):
            PLAIN.loads(message)
        assert tracemalloc.get_traced_memory()[1] < 2**21
    finally:
        tracemalloc.stop()


def test_both_ends_allow_the_same_depth():
    deepest = PLAIN.loads(nested_tuples(plain.MOST_LEVELS))
    assert PLAIN.dumps(deepest) == nested_tuples(plain.MOST_LEVELS)
    with pytest.raises(ConfigurationError, match="levels deep"):
        PLAIN.dumps((deepest,))
    with pytest.raises(FaultToleranceError, match="malformed"):
        PLAIN.loads(nested_tuples(plain.MOST_LEVELS + 1))


def test_a_deep_message_is_refused_whatever_the_recursion_limit():
    program = (
        "import sys; from lightning_ft.codec import Codec; sys.setrecursionlimit(10**7); "
        "Codec(None).loads(sys.stdin.buffer.read())"
    )
    ended = subprocess.run([sys.executable, "-c", program], input=nested_tuples(10**6), capture_output=True)
    assert ended.returncode == 1 and b"malformed" in ended.stderr


def test_data_longer_than_messagepack_allows_travels_in_chunks(monkeypatch):
    monkeypatch.setattr(kinds, "_MOST_CHUNK_BYTES", 3)
    value = [b"abcdefg", bytearray(b"abcdef"), "\udc80é", np.arange(3), torch.arange(3.0)]
    message = PLAIN.dumps(value)
    assert b"abcd" not in message
    assert repr(PLAIN.loads(message)) == repr(value)


def test_an_attribute_may_have_the_name_of_a_method():
    state = OrderedDict(a=1)
    state.keys = state.values = state.items = 2
    copy = PLAIN.loads(PLAIN.dumps(state))
    assert copy == state and vars(copy) == vars(state)


def test_no_two_classes_share_a_name():
    assert len(kinds.BY_NAME) == len(kinds.BY_CLASS)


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


def spelt(parts):
    names = [*kinds.BY_NAME, *map(classes.name_of, (Colour, Pair, Frozen, Label, AttributeDict)), "aside"]
    lists = st.lists(parts, max_size=4)
    return st.builds(kinds.Node, lists, lists, lists, st.lists(st.binary(max_size=8)), st.sampled_from(names))


atoms = st.sampled_from([None, True, -1, 0, 2, 2**62, 1.5, "a", "int", "<f4", "torch.int64", "left", "RED"])


@seeded
@given(st.recursive(atoms, spelt, max_leaves=6))
def test_kinds_with_the_wrong_parts_open_or_are_refused(tree):
    opens_or_is_refused(message_of(tree))
