"""Attributes are found, put back, and given to another process's objects."""

import random
import threading
from collections import Counter, deque

import numpy as np
import pytest
import torch
from torch import nn

from lightning_ft.attributes import records
from lightning_ft.attributes.records import MOST_BYTES, is_stand_in, rebuild, record_of
from lightning_ft.attributes.tracker import Tracker
from lightning_ft.attributes.walk import Walk


class Helper:
    def __init__(self):
        self.count, self.generator = 0, np.random.RandomState(1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.helpers, self.lock = nn.Dropout(), [Helper()], threading.Lock()
        self.window, self.seen, self.log, self.array = deque(maxlen=2), Counter(), [], np.zeros(2)
        self.first = self.current = torch.zeros(2)
        self.queue, self.lazy, self.doomed = torch.ones(2), None, 1

    def step(self):
        self.inner.p /= 2
        self.helpers[0].count += self.helpers[0].generator.randint(99)
        self.window.append(len(self.log))
        self.seen["a"] += 1
        self.log.append(torch.tensor(len(self.log)))
        self.array += 1
        self.current = self.current + 1
        self.queue.data.mul_(2)
        self.lazy = self.lazy or random.Random(2)
        self.new = self.lazy.random()
        vars(self).pop("doomed", None)

    def values(self):
        helper = self.helpers[0]
        simple = self.inner.p, helper.count, self.window, self.seen, getattr(self, "new", 0), hasattr(self, "doomed")
        return repr((*simple, self.log, self.array, self.first, self.current, self.queue))


class Followed:
    def __init__(self):
        self.layer, self.tracker = Layer(), Tracker()
        self.look()

    def look(self, thorough=True):
        self.walk = Walk(self.layer, lambda owner: ())
        return self.tracker.look(list(self.walk.cells({}, lambda name, part: False)), thorough=thorough)

    def step(self, count=1):
        for _ in range(count):
            self.layer.step()
            self.look(thorough=False)
        return self.layer.values()


@pytest.mark.parametrize("before", [0, 2])
def test_a_step_that_is_taken_back_leaves_no_trace(before):
    ours, oracle = Followed(), Followed()
    ours.step(before)
    records, forget, log = ours.tracker.records, ours.tracker.remember(), ours.layer.log
    ours.step(2)
    forget()
    assert ours.layer.values() == oracle.step(before) and ours.layer.log is log
    assert not ours.look() and ours.tracker.records == records
    assert ours.step(2) == oracle.step(2)


def test_a_fresh_object_goes_on_where_another_was():
    predecessor, successor = Followed(), Followed()
    predecessor.step(3)
    assert successor.tracker.adopt(predecessor.tracker.records, successor.walk.holders) == []
    assert successor.step(2) == predecessor.step(2)
    assert successor.tracker.records == predecessor.tracker.records


def test_a_growing_list_is_encoded_item_by_item(monkeypatch):
    followed, encoded = Followed(), []
    followed.layer.log += range(1000, 2000)
    followed.look()
    stock = records.begin_dumps
    monkeypatch.setattr(records, "begin_dumps", lambda value, *more: encoded.append(value) or stock(value, *more))
    followed.layer.log.append(2000)
    assert followed.look(thorough=False) == {"self.log"}
    assert [value for value in encoded if type(value) is int] == [2000]


@pytest.mark.parametrize(
    "value",
    [torch.zeros(MOST_BYTES // 4 + 1), [np.zeros(MOST_BYTES // 8)] * 2, random.SystemRandom(), [threading.Lock()]],
    ids=["a large tensor", "a large list", "the system's generator", "a lock"],
)
def test_what_is_too_large_or_not_plain_is_only_described(value):
    record = record_of(value)
    assert is_stand_in(record) and len(record[1]) < 40


def test_records_in_snapshots_keep_their_meaning():
    """These bytes are stored. Never change them."""
    stored = {
        (b"blank", b"\x00"): 0,
        (
            b"data",
            b"\x95\x90\x91\xa1a\x91\x95\x90\x90\x92\xcb?\xf8\x00\x00\x00\x00\x00\x00\xc0\x90\xa5tuple\x90\xa4dict",
        ): {"a": (1.5, None)},
        (b"list", b"\x95\x92\xadtorch.float32\x01\x90\x90\x91\xc4\x04\x00\x00\x80?\xa6Tensor", b"\xa1b"): [
            torch.ones(1),
            "b",
        ],
        (b"data", b"\x95\x92\xa3|i1\x01\x90\x90\x91\xc4\x01\x01\xa7ndarray"): np.ones(1, "int8"),
        (b"data", b"\x95\x91\x02\x90\x91\x01\x90\xa5deque"): deque([1], 2),
    }
    for record, value in stored.items():
        assert repr(rebuild(record)) == repr(value)
