"""What `ckpt_path` names is checked, may hold the program's own classes, and runs no code."""

import argparse
import collections
import dataclasses
import enum
import functools
import http.server
import io
import os
import pickle
import shutil
import threading
import tracemalloc
import typing
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule, LightningModule
from lightning.pytorch.plugins import TorchCheckpointIO
from omegaconf import OmegaConf
from torch.utils.data import DataLoader

from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy, Snapshot, SnapshotError, latest_snapshot
from lightning_ft.plugin.state import pickle_needs, snapshot_file
from lightning_ft.plugin.state.reader import CheckpointReader
from lightning_ft.snapshots import SnapshotFolder
from tests.harness import make_trainer, read_events, wait_until

RAN = []


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Config:
    @dataclasses.dataclass(frozen=True, slots=True)
    class Inner:
        depth: int = 2

    colour: Colour = Colour.RED
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1])
    name: typing.Optional[str] = None  # noqa: UP045
    table: typing.Dict[str, int] = dataclasses.field(default_factory=dict)  # noqa: UP006


class Score(typing.NamedTuple):
    value: float


class Best:
    def __init__(self, value):
        RAN.append("__init__")
        self.value = value


class Awake:
    def __setstate__(self, state):
        RAN.append("__setstate__")

    def __getstate__(self):
        return 1


def payload(*args):
    RAN.append("payload")


class Reduces:
    """Pickles as the given call. It may be the function of another, which the pickler wants to be callable."""

    __call__ = __name__ = None

    def __init__(self, *how):
        self.how = how

    def __reduce__(self):
        return self.how


class Wrapped:
    def __reduce__(self):
        return pickle.loads, (pickle.dumps(0),)

    def __deepcopy__(self, memo):
        return self


class Line(LightningModule):
    def __init__(self, config=None):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.layer = torch.nn.Linear(2, 1)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


class Holds(Callback):
    def __init__(self, kind, since):
        self.kind, self.since, self.step = kind.__name__, since, 0

    def on_train_batch_start(self, trainer, *args):
        self.step = trainer.global_step

    def state_dict(self):
        return {"held": globals()[self.kind]() if self.step >= self.since else None}


def train(root, *callbacks, model=None, strategy=None, steps=2, **arguments):
    options = {"max_steps": steps, "max_epochs": -1, "accumulate_grad_batches": 1, "limit_val_batches": 0}
    devices = 1 if strategy == "auto" else 2
    trainer = make_trainer(root, strategy=strategy, devices=devices, callbacks=list(callbacks), **options)
    trainer.fit(model or Line(), DataLoader(torch.ones(40, 2)), **arguments)
    return trainer


def reader_for(root, config=None, key=None):
    trainer = make_trainer(root, strategy="auto", devices=1)
    trainer.strategy.connect(Line(config))
    reader = CheckpointReader(trainer, key)
    reader._has_choice = True  # as from Lightning 2.6 on
    return reader


def write(root, value, **more):
    checkpoint = {"pytorch-lightning_version": "2.6.0", "value": value, **more}
    return SnapshotFolder(root).write(checkpoint, run="a", generation=1, step=1, keep=None)


def load(reader, path, plugin=None):
    plugin = plugin or TorchCheckpointIO()
    return reader.load(path, plugin, lambda: plugin.load_checkpoint(path), None)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at(data)] ^= 1
    path.write_bytes(data)


def as_from_hydra():
    OmegaConf.register_new_resolver("remembered", lambda: 1, use_cache=True, replace=True)
    config = OmegaConf.create({"when": "${remembered:}", "layers": [1, {"path": Path("a")}]})
    assert config.when == 1
    return config


# Classes


@pytest.mark.parametrize(
    "make",
    [
        as_from_hydra,
        lambda: OmegaConf.structured(Config),
        lambda: {"a": [Config(), Config.Inner()], "b": argparse.Namespace(path=Path("a"), colour=Colour.BLUE)},
        lambda: [np.float32(1), np.arange(1000), np.dtype("int8"), torch.float16],
        lambda: functools.partial(torch.optim.Adam, lr=0.1),
        lambda: [Awake(), payload, torch.nn.functional.relu, torch.nn.Linear(1, 1), Best(1).__init__],
    ],
    ids=["hydra", "structured", "nested", "numpy", "partial", "code"],
)
def test_the_classes_of_the_hyperparameters_load(tmp_path, make, capsys):
    value, reader = make(), reader_for(tmp_path, make())
    reader.review({"value": value})
    assert not capsys.readouterr().err
    assert type(load(reader, write(tmp_path, value))["value"]) is type(value)


def test_a_mapped_file_is_not_read_for_its_classes(tmp_path):
    small, large = (np.memmap(tmp_path / str(size), np.uint8, "w+", shape=size) for size in (1, 1 << 24))
    tracemalloc.start()
    try:
        assert pickle_needs.needs_of_value(large) == pickle_needs.needs_of_value(small)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_table_is_passed_over_unless_it_holds_an_object(monkeypatch):
    table = {f"word {index}": (index, [0.5]) for index in range(999)}
    for odd in ({"last": (0, [Colour.BLUE])}, {Colour.BLUE: 0}):
        assert pickle_needs.needs_of_value(table | odd) == pickle_needs.needs_of_value(Colour.BLUE)
    monkeypatch.setattr(pickle_needs, "needs_of_pickle", len)
    assert pickle_needs.needs_of_value(table) < 99


def test_classes_that_come_later_load_if_that_runs_no_code(tmp_path):
    late = [Config(), Config.Inner(), Score(1), Colour.BLUE, np.float64(2), Path("a"), as_from_hydra()]
    late += [collections.deque([1], 3), collections.defaultdict(list, a=[1]), 2**3000]
    optimizer = torch.optim.Adam([torch.zeros(1)])
    path = write(tmp_path, late, best=Best(3), after=torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 7))
    RAN.clear()
    checkpoint = load(reader_for(tmp_path), path)
    assert (checkpoint["value"], checkpoint["best"].value, checkpoint["after"].T_max, RAN) == (late, 3, 7, [])


@pytest.mark.parametrize(
    "planted",
    [
        Reduces(payload, ()),
        Reduces(os.getenv, ("HOME",)),
        Reduces(Best, (1,)),
        Awake(),
        Reduces(Reduces(functools.partial, (payload,)), ()),
        Reduces(getattr, (payload, "__globals__")),
        Reduces(torch._tensor._rebuild_from_type_v2, (payload, torch.Tensor, (), {})),
        Reduces(np.random.default_rng().__reduce__()[0], ("PCG64", payload)),
        Reduces(pickle.loads, (pickle.dumps(Reduces(payload, ())),)),
    ],
    ids=["function", "library", "constructor", "setstate", "partial", "getattr", "torch", "numpy", "inner pickle"],
)
def test_a_planted_snapshot_runs_no_code(tmp_path, planted):
    """Though the program holds that very function, and objects whose own pickles use `getattr` and `loads`."""
    own = [functools.partial(payload), Config.Inner(), Colour.RED, Wrapped()]
    reader, path = reader_for(tmp_path, own), write(tmp_path, planted)
    RAN.clear()
    with pytest.raises(SnapshotError, match=f"{path.name} was not loaded.*weights_only=False"):
        load(reader, path)
    assert not RAN


def test_a_state_cannot_plant_a_method_for_the_unpickler_to_call(tmp_path):
    name = f"c{__name__}\n".encode()
    first = b"\x80\x02" + name + b"Best\n)\x81}X\x0c\0\0\0__setstate__" + name + b"payload\nsb"
    torch.save({}, buffer := io.BytesIO())
    with zipfile.ZipFile(buffer) as old, zipfile.ZipFile(tmp_path / "a.ckpt", "w") as new:
        for record in old.namelist():
            new.writestr(record, first + b"K\1b." if record.endswith("data.pkl") else old.read(record))
    RAN.clear()
    with pytest.raises(SnapshotError, match="was not loaded"), snapshot_file.opened(str(tmp_path / "a.ckpt")) as file:
        reader_for(tmp_path, payload)._unpickle(file, "a.ckpt")
    assert not RAN
    torch.load(tmp_path / "a.ckpt", weights_only=False)
    assert RAN == ["payload"]


def test_a_voucher_holds_for_its_run_and_its_classes_alone(tmp_path):
    checkpoint = {"value": Awake(), "lightning_ft": {}}
    reader_for(tmp_path, key=b"run").review(checkpoint)
    own = write(tmp_path, **checkpoint)
    assert type(load(reader_for(tmp_path, key=b"run"), own)["value"]) is Awake
    planted = write(tmp_path, Reduces(payload, ()), lightning_ft=checkpoint["lightning_ft"])
    for key, path in ((b"other", own), (None, own), (b"run", planted)):
        with pytest.raises(SnapshotError, match="was not loaded"):
            load(reader_for(tmp_path, key=key), path)


def test_a_lightning_without_weights_only_unpickles_aloud(tmp_path, capsys):
    reader = reader_for(tmp_path)
    reader._has_choice = False
    assert type(load(reader, write(tmp_path, Awake()))["value"]) is Awake
    assert "WITHOUT RESTRICTION" in capsys.readouterr().err


def decay(step):
    return 0.5**step


class Decays(torch.optim.lr_scheduler.LRScheduler):
    def __init__(self, optimizer, function):
        self.function = function
        super().__init__(optimizer)

    def get_lr(self):
        return [rate * self.function(self.last_epoch) for rate in self.base_lrs]


class WithObjects(Line):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [Decays(optimizer, decay)]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["extra"] = Awake()


class Data(LightningDataModule):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(logger=False)

    def train_dataloader(self):
        return DataLoader(torch.ones(40, 2))


@pytest.mark.parametrize("strategy", [None, "auto"], ids=["ours", "lightning's"])
def test_the_same_command_resumes_with_objects_all_over_its_state(tmp_path, strategy, capfd):
    for steps in (2, 4):
        callbacks = [Snapshot(tmp_path / "s"), Holds(Config, since=1)]
        devices = 1 if strategy else 2
        trainer = make_trainer(tmp_path, strategy=strategy, devices=devices, max_steps=steps, callbacks=callbacks)
        data = Data(functools.partial(payload, OmegaConf.structured(Config)))
        trainer.fit(WithObjects(as_from_hydra()), datamodule=data, ckpt_path=latest_snapshot(tmp_path / "s"))
        assert type(trainer.strategy.checkpoint_io) is TorchCheckpointIO
    assert "step-00000004" in latest_snapshot(tmp_path / "s")
    assert "RESUME" not in capfd.readouterr().err


def test_what_cannot_resume_is_said_at_the_start_and_still_outlives_all_replicas(tmp_path, capfd):
    class MakesItLate(Callback):
        held = None

        def on_train_start(self, *args):
            self.held = Awake()

        def state_dict(self):
            return {"held": self.held}

        def on_train_batch_start(self, trainer, *args):
            wait_until(lambda: trainer.global_step < 2 or read_events(tmp_path, "snapshot"))

    faults = FaultInjector([Fault(0, 3), Fault(1, 3)])
    train(tmp_path, Snapshot(tmp_path / "s", every_n_steps=2), MakesItLate(), faults, steps=4)
    assert [event["step"] for event in read_events(tmp_path, "generation")] == [2]
    if CheckpointReader(make_trainer(tmp_path))._has_choice:
        said = capfd.readouterr().err
        assert f"step 0: THE SAME COMMAND WILL NOT RESUME from this run's snapshots: they hold {__name__}.Awake" in said
        assert "this run has signed for it" in said


# Damage


@pytest.fixture
def weights(tmp_path):
    return write(tmp_path / "s", [torch.full((400_000,), float(index)) for index in range(1, 9)])


def test_a_snapshot_is_read_about_once(tmp_path, weights, monkeypatch):
    counts = []

    class Counted(io.FileIO):
        def read(self, size):
            self.count(len(data := super().read(size)))
            return data

        def readinto(self, buffer):
            return self.count(super().readinto(buffer))

        def count(self, size):
            counts.append(size)
            return size

    monkeypatch.setattr(snapshot_file, "_open", Counted)
    assert load(reader_for(tmp_path), weights)["value"][7][0] == 8
    assert 1 <= sum(counts) / weights.stat().st_size < 1.05


@pytest.mark.parametrize("place", [0, 100, 5_000_000, -30], ids=["header", "pickle", "tensor", "index"])
def test_a_flipped_bit_is_found_anywhere(tmp_path, weights, place):
    flip(weights, lambda data: place)
    with pytest.raises(SnapshotError, match=f"{weights.name} is truncated or damaged"):
        load(reader_for(tmp_path), weights)


def test_a_snapshot_is_checked_by_whatever_way_it_is_named(tmp_path, weights):
    class Own(TorchCheckpointIO):
        def load_checkpoint(self, path):
            return super().load_checkpoint(path) | {"own": True}

    (link := tmp_path / "latest.ckpt").symlink_to(weights)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=weights.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            ways = [link, f"file://{weights}", f"http://127.0.0.1:{server.server_port}/{weights.name}?signature=1"]
            reader = reader_for(tmp_path)
            assert all(load(reader, way) for way in ways) and load(reader, weights, Own())["own"]
            flip(weights, lambda data: len(data) // 2)
            for way, plugin in (*((way, None) for way in ways), (weights, Own())):
                with pytest.raises(SnapshotError, match="do not match the checksum"):
                    load(reader, way, plugin)
        finally:
            server.shutdown()


@pytest.mark.parametrize(
    "make",
    [
        lambda path, whole: path.touch(),
        lambda path, whole: path.mkdir(),
        lambda path, whole: path.write_text("version https://git-lfs.github.com/spec/v1"),
        lambda path, whole: path.write_bytes(whole.read_bytes()[:9000]),
        lambda path, whole: path.write_bytes(whole.read_bytes()[:-100]),
        lambda path, whole: torch.save(Line().state_dict(), path),
        lambda path, whole: torch.save(torch.ones(1), path),
    ],
    ids=["empty", "folder", "text", "short", "truncated", "state_dict", "tensor"],
)
def test_a_foreign_file_is_named(tmp_path, weights, make):
    make(tmp_path / "foreign.ckpt", weights)
    with pytest.raises(SnapshotError, match=r"foreign\.ckpt"):
        load(reader_for(tmp_path), tmp_path / "foreign.ckpt")


@pytest.fixture(scope="module")
def snapshot(tmp_path_factory):
    root = tmp_path_factory.mktemp("snapshot")
    train(root, Snapshot(root / "s"), strategy="auto").save_checkpoint(root / "weights.ckpt", weights_only=True)
    return Path(latest_snapshot(root / "s"))


@pytest.mark.parametrize("strategy", [None, "auto"], ids=["ours", "lightning's"])
def test_an_evaluation_refuses_a_damaged_snapshot_once(tmp_path, snapshot, strategy):
    path = Path(shutil.copy(snapshot, tmp_path))
    flip(path, lambda data: data.index(torch.load(snapshot)["state_dict"]["layer.weight"].numpy().tobytes()))
    trainer = make_trainer(tmp_path, strategy=strategy, devices=1, callbacks=[Snapshot(tmp_path / "s")])
    with pytest.raises(SnapshotError, match=path.name):
        trainer.validate(Line(), DataLoader(torch.ones(4, 2)), ckpt_path=path)
    assert len(read_events(tmp_path, "started")) == (strategy is None)


def test_weights_alone_cannot_be_resumed(tmp_path, snapshot):
    with pytest.raises(SnapshotError, match=r"weights\.ckpt holds only weights"):
        train(tmp_path, ckpt_path=snapshot.parents[1] / "weights.ckpt")


def test_only_a_model_that_does_not_fit_is_said_not_to(tmp_path):
    class Unfit(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().__torch_function__(function, types, args, kwargs)

    def hook(*args):
        raise RuntimeError("the hook's own")

    strategy, model = FaultTolerantStrategy(), Line()
    model.trainer = make_trainer(tmp_path, strategy=strategy)
    strategy.connect(model)
    state = model.state_dict()
    with pytest.raises(SnapshotError, match=r"(?s)does not fit.*layer\.bias"):
        strategy.load_model_state_dict({"state_dict": state | {"layer.bias": torch.ones(3)}})
    with pytest.raises(RuntimeError, match="CUDA out of memory"):
        strategy.load_model_state_dict({"state_dict": state | {"layer.bias": torch.ones(1).as_subclass(Unfit)}})
    model.register_load_state_dict_pre_hook(hook)
    with pytest.raises(RuntimeError, match="the hook's own"):
        strategy.load_model_state_dict({"state_dict": state})
