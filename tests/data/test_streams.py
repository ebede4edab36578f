"""A stream that is given a bookmark goes on as the one that made it would have."""

import io
import itertools
import os
import random
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import torch.distributed as dist
import webdataset as wds
from lightning.pytorch import Trainer
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils.data import DataLoader, IterableDataset

from lightning_ft.codec import Codec
from lightning_ft.data import reader, seeking
from lightning_ft.data.streams import END, Stream
from lightning_ft.transport.digests import fingerprint
from tests.data import loaders
from tests.data.loaders import BATCH, KINDS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::ResourceWarning")

WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("streams")
    loaders.write(folder)
    dist.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    yield folder
    dist.destroy_process_group()


def stored(bookmark):
    file = io.BytesIO()
    torch.save(Codec(None).loads(Codec(None).dumps(bookmark)), file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def start_hook(kind, loader, epoch):
    if "set_epoch" in kind:
        loader.dataset.set_epoch(epoch)


@dataclass
class Run:
    """Some epochs as the training loop reads them. `limit` is known ahead; `cut` is a shorter stream elsewhere."""

    build: object
    kind: str = ""
    epochs: int = 4
    limit: int | None = None
    cut: int | None = None

    def __call__(self, *replaced_at):
        """All batches. At each of these places a new process takes over."""
        self.flaws, batches, stream = set(), [], self._stream()
        for epoch in range(self.epochs):
            start_hook(self.kind, stream.loader, epoch)
            for position in itertools.count():
                if (epoch, position) in replaced_at:
                    stream = self._replacement(stream.bookmark, epoch)
                batch = stream.batch(epoch, position, last=position + 1 == self.limit)
                batches.append((epoch, None if batch is END else fingerprint(batch)))
                self.flaws |= {stream.flaw} - {None}
                if not stream.has_more or position + 1 == self.cut:
                    break
        return batches

    def _stream(self):
        torch.manual_seed(0)  # As in the hook that builds a loader.
        return Stream(self.build(), seed=7)

    def _replacement(self, bookmark, epoch):
        stream = self._stream()
        for earlier in range(epoch + 1):
            start_hook(self.kind, stream.loader, earlier)
        stream.bookmark = stored(bookmark)
        return stream

    def assert_exact(self, *replaced_at):
        assert self() == self(*replaced_at)
        assert not self.flaws


def run_of(folder, kind, options=None, **more):
    return Run(lambda: KINDS[kind](folder, batch_size=BATCH, **options or {}), kind, **more)


# The others draw from the global generators, which a stream seeds in its own way.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if "noisy" not in kind and "map-style" not in kind])
def test_an_uninterrupted_stream_gives_what_iterating_gives(folder, kind):
    run = run_of(folder, kind, epochs=3)
    loader, plain = run.build(), []
    for epoch in range(3):
        start_hook(kind, loader, epoch)
        plain += [(epoch, fingerprint(batch)) for batch in loader]
    assert run() == plain
    assert "in order" in kind or [b for e, b in plain if e == 0] != [b for e, b in plain if e == 1]


@pytest.mark.parametrize(
    ("ending", "places"),
    [
        ({}, [(0, 0), (1, 0), (2, 1), (2, 5)]),
        ({"limit": 6}, [(0, 5), (2, 0), (3, 0)]),
        ({"limit": 3}, [(0, 1), (2, 0), (2, 2)]),
        ({"cut": 3}, [(1, 0), (1, 1), (3, 0)]),
    ],
    ids=["to the end", "to its length", "to a limit", "to the end of a shorter one"],
)
@pytest.mark.parametrize("kind", KINDS)
def test_replacements_go_on_exactly(folder, kind, ending, places):
    run_of(folder, kind, **ending).assert_exact(*places)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("litdata", WORKERS),
        ("litdata", PERSISTENT),
        ("WebLoader", PERSISTENT),
        ("Hugging Face, set_epoch", PERSISTENT),
        ("Hugging Face, stateful, set_epoch", WORKERS),
        ("Hugging Face, stateful, in order", PERSISTENT),
        ("stateful, noisy", WORKERS),
        ("generators", PERSISTENT),
    ],
    ids=lambda value: value if isinstance(value, str) else ["workers", "persistent"][value == PERSISTENT],
)
def test_replacements_go_on_exactly_with_workers(folder, kind, options):
    # With two workers, the batch after the first is right even by a state that has lost the first worker's place.
    run_of(folder, kind, options, epochs=3, limit=6).assert_exact((1, 1 if "Face" in kind else 4), (2, 0))


@pytest.mark.parametrize(
    ("kind", "place", "distance"),
    [
        ("litdata", (2, 4), 0),
        ("litdata", (2, 0), 0),
        ("stateful", (2, 4), 0),
        ("Hugging Face, stateful, in order", (2, 4), 0),
        ("webdataset", (2, 4), 4),
        ("generators", (2, 0), 1),
    ],
)
def test_no_more_is_read_again_than_is_needed(folder, monkeypatch, kind, place, distance):
    reads, read_ahead = [], reader.Reader.read_ahead
    monkeypatch.setattr(reader.Reader, "read_ahead", lambda self: reads.append(1) or read_ahead(self))
    run = run_of(folder, kind, epochs=3)
    run()
    uninterrupted = len(reads)
    run(place)
    # In the middle of an epoch, the batch that was read ahead is lost with its process.
    assert len(reads) - 2 * uninterrupted == distance + bool(place[1])


def test_the_distance_is_known_ahead(folder):
    for kind, distance in [("stateful", 1), ("webdataset", 4)]:
        first, second = (Stream(KINDS[kind](folder, batch_size=BATCH), 7) for _ in range(2))
        first.batch(0, 2)
        second.bookmark = first.bookmark
        assert second.distance_to(0, 4) == distance
        assert torch.equal(second.batch(0, 4), first.batch(0, 4))
        assert second.distance_to(0, 5) == 0


@pytest.mark.parametrize("place", [(0, 3), (1, 0), (2, 0)])
def test_a_shuffle_without_a_seed_is_a_flaw(folder, place):
    run = Run(lambda: DataLoader(loaders.web(folder).compose(wds.shuffle(8)), batch_size=BATCH), epochs=3)
    assert [epoch for epoch, _ in run(place)] == [0] * 6 + [1] * 6 + [2] * 6
    assert run.flaws == {"the stream gave other batches when it was read again; does it shuffle without a seed?"}


@pytest.fixture
def long_run(monkeypatch):
    for module in (reader, seeking):
        monkeypatch.setattr(module, "MOST_REPEATED_BATCHES", 8)


def test_persistent_workers_that_count_epochs_are_restored_however_long_the_run(folder, long_run):
    run_of(folder, "a counter at the start", PERSISTENT).assert_exact((2, 3))


@pytest.mark.parametrize(("kind", "exact_epochs"), [("generators", 2), ("stateful", 3)])
def test_other_state_in_persistent_workers_is_a_flaw_after_a_long_run(folder, long_run, kind, exact_epochs):
    run = run_of(folder, kind, PERSISTENT)
    assert run()[: 6 * exact_epochs] == run((2, 3))[: 6 * exact_epochs]
    (flaw,) = run.flaws
    assert "persistent workers" in flaw


def test_batches_that_cannot_be_compared_or_copied_are_flaws():
    run = Run(lambda: [(number, {"lock": threading.Lock()}) for number in range(3)], epochs=1)
    assert len(run((0, 1))) == 3
    assert "cannot be compared" in run.flaws.pop()
    stream = Stream([{"lock": threading.Lock()}], 7)
    stream.mark()
    batch = stream.batch(0, 0)
    stream.rewind()
    assert stream.batch(0, 0) is batch
    assert "cannot be copied" in stream.flaw


def test_an_attribute_that_no_start_hook_sets_is_a_flaw():
    first, second = (Stream(DataLoader(loaders.SeededByAHook(), batch_size=BATCH), 7) for _ in range(2))
    for epoch in range(2):
        first.batch(epoch, 5)
        first.loader.dataset.epoch.value += 1
    second.bookmark = first.bookmark
    second.batch(2, 0)
    assert "dataset.epoch" in second.flaw


class OpensLate(IterableDataset):
    def __init__(self, path, trainer):
        self.path, self.trainer, self.descriptor, self.is_open, self.epoch = path, trainer, None, False, 0

    def __iter__(self):
        if not self.is_open:
            self.descriptor, self.is_open = os.open(self.path, os.O_RDONLY), True
        self.epoch += 1
        return iter(random.Random(self.epoch).sample(os.pread(self.descriptor, 4, 0), 4))


def test_files_and_the_trainer_are_left_alone(tmp_path):
    (tmp_path / "data").write_bytes(b"abcd")
    first, second = (Stream(OpensLate(tmp_path / "data", Trainer(logger=False)), 7) for _ in range(2))
    first.batch(0, 3)
    first.loader.trainer.fit_loop.max_epochs = 5
    first.batch(1, 1)
    second.bookmark = first.bookmark
    assert (second.batch(1, 2), second.flaw) == (first.batch(1, 2), None)
    assert second.loader.descriptor != first.loader.descriptor
    assert second.loader.trainer.max_epochs != 5
    for stream in (first, second):
        os.close(stream.loader.descriptor)


@pytest.mark.parametrize(("kind", "has_length"), [("litdata", True), ("stateful", False)])
@pytest.mark.parametrize(("epoch", "position"), [(0, 2), (1, 0)])
def test_the_bookmarks_of_the_first_release_load(folder, kind, has_length, epoch, position):
    def rest(stream):
        places = [(e, p) for e in range(3) for p in range(6) if (e, p) >= (epoch, position)]
        return [stream.batch(*place, last=has_length and place[1] == 5).tolist() for place in places]

    loader = KINDS[kind](folder, batch_size=BATCH)
    first, second = (Stream(KINDS[kind](folder, batch_size=BATCH), 7) for _ in range(2))
    list(itertools.islice(loader, position or None))
    second.bookmark = (epoch, position, loader.state_dict())
    if epoch:
        first.batch(0, 5)
    assert rest(second) == rest(first)
    assert "earlier release" in second.flaw


@pytest.mark.parametrize(("marked", "place"), [(None, (0, 2)), ((0, 1), (1, 2)), ((1, 1), (1, 0))])
def test_a_place_that_no_bookmark_describes_is_a_flaw(marked, place):
    first, second = Stream(range(4), 7), Stream(range(4), 7)
    if marked:
        first.batch(*marked)
    second.bookmark = first.bookmark
    assert second.batch(*place) == place[1]
    assert "bookmark" in second.flaw


@pytest.mark.parametrize("kind", ["litdata", "Hugging Face, stateful, set_epoch", "generators"])
def test_a_bookmark_is_small_and_is_not_changed_later(folder, kind):
    stream = Stream(KINDS[kind](folder, batch_size=BATCH), 7)
    stream.batch(0, 1)
    bookmark, message = stream.bookmark, Codec(None).dumps(stream.bookmark)
    stream.batch(0, 5)
    stream.batch(1, 1)
    assert Codec(None).dumps(bookmark) == message
    assert len(Codec(None).dumps(stream.bookmark)) < 30_000  # A Mersenne Twister alone takes 3 to 5 kB.


@dataclass
class Views:
    pixels: torch.Tensor


def records():
    table = torch.arange(400.0).view(100, 4)
    return [{"x": table[n].clone(), "array": np.full(2, n), "views": [Views(table[50 + n])]} for n in range(4)]


def test_an_abandoned_step_gets_its_batches_again():
    stream, expected = Stream(records(), 7), [fingerprint(record) for record in records()]
    stream.mark()
    stream.batch(0, 0)
    at_mark = stream.bookmark
    for attempt in range(3):
        stream.mark()
        for position in [1, 2, 3][: 1 if attempt == 1 else 3]:
            batch = stream.batch(0, position)
            assert (fingerprint(batch), stream.has_more) == (expected[position], position < 3)
            assert stream.bookmark["position"] == position + 1
            assert not attempt or batch["views"][0].pixels.untyped_storage().nbytes() == 16
            batch["x"].data.neg_()
            batch["array"] += 1
            batch["views"][0].pixels.zero_()
            batch["added"] = 1
        stream.rewind()
        assert (stream.bookmark, stream.has_more, stream.flaw) == (at_mark, True, None)


def test_a_replacement_can_abandon_its_first_step():
    first, second = Stream(range(4), 7), Stream(range(4), 7)
    first.batch(0, 1)
    second.mark()
    second.bookmark = first.bookmark
    assert [second.batch(0, position) for position in (2, 3, 4)] == [2, 3, END]
    second.rewind()
    assert second.bookmark == first.bookmark
    assert [second.batch(0, position) for position in (2, 3, 4)] == [2, 3, END]
    assert (second.batch(1, 0), second.flaw) == (0, None)


@pytest.mark.parametrize("marks", [False, True])
def test_batches_are_let_go(marks):
    class Batch:
        alive = 0

        def __new__(cls):
            cls.alive += 1
            return super().__new__(cls)

        def __del__(self):
            type(self).alive -= 1

    stream = Stream((Batch() for _ in range(9)), 7)
    for position in range(6):
        if marks and position % 2 == 0:
            stream.mark()
        stream.batch(0, position)
    assert Batch.alive == 1 + 2 * marks
