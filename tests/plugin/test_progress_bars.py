"""Whoever leads shows the progress bar, and nobody else does."""

from importlib.metadata import version

import lightning
import pytest
from lightning.pytorch.callbacks import ModelCheckpoint, RichProgressBar, TQDMProgressBar
from packaging.version import Version
from torch.utils.data import DataLoader

from lightning_ft import Snapshot, latest_snapshot
from tests.harness import KillIn, Net, Points, assert_bit_equal, fit


class Recorded:
    """Writes down what the bar shows after each batch."""

    def record(self, trainer, line):
        with open(f"{trainer.default_root_dir}/shown", "a") as file:
            file.write(f"{trainer.global_rank}|{line}\n")

    def on_train_batch_end(self, trainer, *args):
        super().on_train_batch_end(trainer, *args)
        if self.is_enabled:
            self.record(trainer, self.shows(self.train_progress_bar))

    def on_test_batch_end(self, trainer, *args):
        super().on_test_batch_end(trainer, *args)
        if self.is_enabled:
            self.record(trainer, self.shows(self.test_progress_bar))


class Tqdm(Recorded, TQDMProgressBar):
    def shows(self, bar):
        return f"{bar.desc.strip(': ')} {bar.n}/{bar.total}"


class Rich(Recorded, RichProgressBar):
    def __init__(self, **options):
        pytest.importorskip("rich")
        if Version(lightning.__version__) < Version("2.5.3") and Version(version("rich")) >= Version("14.1"):
            pytest.skip("this Lightning's own bar raises with this Rich, under any strategy")
        super().__init__(**options)

    def shows(self, task):
        return f"{task.description.strip()} {task.completed}/{task.total}"


class Tested(Net):
    __test__ = False

    def test_step(self, batch, batch_idx):
        pass


def shown(root):
    return [tuple(line.split("|")) for line in (root / "shown").read_text().splitlines()]


def fit_with(root, bar, *callbacks, **options):
    return fit(root, Tested, enable_progress_bar=True, callbacks=[bar, *callbacks], **options)


@pytest.mark.parametrize("kind", [Tqdm, Rich])
def test_the_bar_goes_on_under_a_new_leader(tmp_path, kind, capfd):
    (tmp_path / "ddp").mkdir()
    fit_with(tmp_path / "ddp", kind(), strategy="ddp_fork")
    expected = shown(tmp_path / "ddp")
    checkpoint = ModelCheckpoint(tmp_path / "saved", every_n_train_steps=5, save_top_k=-1)
    fit_with(tmp_path / "unharmed", kind(), checkpoint, enable_checkpointing=True)
    assert shown(tmp_path / "unharmed") == expected
    capfd.readouterr()

    kills = [KillIn(tmp_path, 2, 2), KillIn(tmp_path, 0, 5)]
    run = fit_with(tmp_path / "harmed", kind(), *kills)
    assert len(run.events("lost")) == 2
    # The successor's bar appears at the first step boundary after the one in which it took over.
    assert shown(run.root) == expected[:10] + [("1", line) for _, line in expected[12:]]
    assert "Epoch 2" in capfd.readouterr().out

    fit_with(tmp_path / "resumed", kind(), ckpt_path=tmp_path / "saved" / "epoch=1-step=5.ckpt")
    assert shown(tmp_path / "resumed") == expected[10:]


@pytest.mark.parametrize("kind", [Tqdm, Rich])
@pytest.mark.parametrize(("hook", "step"), [("on_fit_start", 0), ("on_validation_batch_end", 4)])
def test_the_bar_moves_outside_a_step(tmp_path, kind, hook, step):
    run = fit_with(tmp_path, kind(leave=True), KillIn(tmp_path, 0, step, hook))
    assert len(run.events("lost")) == 1
    assert [rank for rank, _ in shown(tmp_path)] == ["0"] * 2 * step + ["1"] * (24 - 2 * step)


@pytest.mark.parametrize("kind", [Tqdm, Rich])
def test_the_bar_moves_during_a_test(tmp_path, kind):
    run = fit_with(tmp_path, kind(), KillIn(tmp_path, 0, 0, "on_test_batch_start"), max_epochs=1)
    loaders = [DataLoader(Points(24), batch_size=4)] * 2
    run.model.test_step = lambda batch, batch_idx, dataloader_idx: None
    run.trainer.test(run.model, loaders)
    assert len(run.events("lost")) == 1
    assert shown(tmp_path)[-1] == ("1", "Testing DataLoader 1 2/2" if kind is Tqdm else "Testing 2/2")


def test_a_disabled_bar_stays_disabled(tmp_path):
    bar = Tqdm()
    bar.disable()
    assert fit_with(tmp_path, bar, KillIn(tmp_path, 0, 2), max_epochs=1).events("lost")
    assert not (tmp_path / "shown").exists()


@pytest.mark.parametrize("bar", [TQDMProgressBar, RichProgressBar])
def test_a_finished_run_resumes_with_a_bar(tmp_path, bar):
    def train():
        callbacks, newest = [bar(), Snapshot(tmp_path / "snapshots")], latest_snapshot(tmp_path / "snapshots")
        return fit(tmp_path, max_epochs=1, enable_progress_bar=True, callbacks=callbacks, ckpt_path=newest)

    assert_bit_equal(train(), train())
