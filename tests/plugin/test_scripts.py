"""`start_method="script"` and `"spawn"`, in real programs. `make test-script` runs the slow ones."""

import json

import pytest
import torch

from lightning_ft import ConfigurationError
from tests.harness import fit, read_events
from tests.programs import run_python

COMMON = """
import os, signal, sys, tempfile
import {package} as L
import torch
from torch import nn
from torch.utils.data import DataLoader

def note(name, text):
    with open(name, "a") as file:
        file.write(f"{{text}} ")

class Net(L.LightningModule):
    def __init__(self, width: int = 4):
        super().__init__()
        self.net, self._steps = nn.Sequential(nn.Linear(4, width), nn.GELU(), nn.Linear(width, 1)), 0

    def training_step(self, x):
        return (self.net(x) - 1).square().mean()

    def on_train_batch_end(self, *_):
        self._steps += 1

    def test_step(self, x):
        self.log("score", self.net(x).mean(), sync_dist=True)

    def train_dataloader(self):
        return DataLoader(torch.linspace(0, 1, 64).view(16, 4), batch_size=2)

    test_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

QUIET = dict(accelerator="cpu", devices=2, max_epochs=1, logger=False, enable_progress_bar=False)
"""

SEVERAL_CALLS = """
from concurrent.futures import ThreadPoolExecutor
from lightning_ft import Fault, FaultInjector, FaultTolerantStrategy

mode = "ddp" if "ddp" in sys.argv else sys.argv.pop()
L.seed_everything(0)
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
pool = ThreadPoolExecutor(1)
nn.GELU.forward = lambda self, x: pool.submit(lambda: 2).result() * x.tanh()
model, folder = Net(), tempfile.mkdtemp(dir=".")
nn.utils.parametrizations.weight_norm(model.net[0])
model.net(torch.ones(4))

def trainer(*faults):
    ours = FaultTolerantStrategy(start_method="script", batch_policy="wait"), [FaultInjector(faults)]
    strategy, callbacks = ("ddp", []) if mode == "ddp" else ours
    return L.Trainer(strategy=strategy, callbacks=callbacks, default_root_dir=folder, **QUIET)

first = trainer()
if first.is_global_zero:
    nn.init.ones_(model.net[2].weight)
first.fit(torch.compile(model, backend="eager"))
if first.is_global_zero:
    note(mode, "between")
L.utilities.rank_zero_only(note)(mode, "once")
(scores,) = first.test(model, ckpt_path="best")
model.net[2].bias.data += scores["score"] + first.strategy.broadcast(0.5 if first.is_global_zero else None)
second = trainer(Fault(0, 2))
second.fit(model)
if second.is_global_zero:
    note(mode, model._steps)
    note(mode, len(os.listdir(f"{folder}/checkpoints")))
    note(mode + " folder", folder)
    torch.save(model.state_dict(), f"{mode}.pt")
"""


def write(folder, body, package="lightning.pytorch"):
    (folder / "train.py").write_text(COMMON.format(package=package) + body)
    return "train.py"


@pytest.mark.slow_script
def test_a_script_with_several_calls_and_a_replacement_gives_ddps_weights(tmp_path):
    script = write(tmp_path, SEVERAL_CALLS, "pytorch_lightning")
    for mode in ("ddp", "ours"):
        run_python(tmp_path, script, mode)
    torch.testing.assert_close(torch.load(tmp_path / "ours.pt"), torch.load(tmp_path / "ddp.pt"))
    assert (tmp_path / "ours").read_text() == (tmp_path / "ddp").read_text() == "between once 8 2 "
    healed = read_events(tmp_path / (tmp_path / "ours folder").read_text().strip(), "healed")
    assert [event["replica"] for event in healed] == [0]


HYDRA = """
import hydra

@hydra.main(config_path=None, version_base="1.1")
def main(cfg):
    L.utilities.rank_zero_only(note)("runs", "once")
    import lightning_ft

    class Where(L.Callback):
        def on_train_end(self, trainer, module):
            note("runs", cfg.width)

    strategy = lightning_ft.FaultTolerantStrategy(start_method="script")
    L.Trainer(strategy=strategy, callbacks=[Where()], **QUIET | {"devices": 1}).fit(Net(cfg.width))

main()
"""


@pytest.mark.slow_script
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["+width=3", "hydra.run.dir=out/a"], {"a": "once 3 "}),
        (["-m", "+width=3,5", "hydra.sweep.dir=out"], {"0": "once 3 ", "1": "once 5 "}),
    ],
    ids=["a run", "a sweep"],
)
def test_under_hydra_replicas_run_the_callers_job_in_its_folder(tmp_path, arguments, expected):
    run_python(tmp_path, write(tmp_path, HYDRA), *arguments)
    assert {path.parent.name: path.read_text() for path in tmp_path.rglob("runs")} == expected


def test_lightning_cli_as_a_module(tmp_path):
    write(tmp_path, "from lightning.pytorch.cli import LightningCLI\nLightningCLI(Net, trainer_defaults=QUIET)")
    arguments = {"start_method": "script", "static_graph": True}
    strategy = json.dumps({"class_path": "lightning_ft.FaultTolerantStrategy", "init_args": arguments})
    run_python(tmp_path, "-m", "train", "fit", "--trainer.strategy", strategy, "--trainer.devices=1", "--model.width=3")
    (checkpoint,) = tmp_path.glob("checkpoints/*.ckpt")
    assert torch.load(checkpoint)["state_dict"]["net.0.bias"].shape == (3,) and (tmp_path / "config.yaml").exists()


ANOTHER_WAY = """
import lightning_ft

strategy = lightning_ft.FaultTolerantStrategy(start_method="script")
trainer = L.Trainer(strategy=strategy, **QUIET | {"devices": 1})
if trainer.is_global_zero:
    trainer.callbacks.append(L.callbacks.LambdaCallback(on_train_end=lambda *_: print("the callback has run")))
if trainer.is_global_zero or sys.argv[1] == "callback":
    try:
        trainer.fit(Net())
    except lightning_ft.ConfigurationError as error:
        print(error)
"""


@pytest.mark.parametrize(
    ("guarded", "words"),
    [
        ("call", "it ended before it came to the caller's present call"),
        pytest.param("callback", "the callback has run", marks=pytest.mark.slow_script),
    ],
)
def test_what_a_script_does_on_rank_zero_alone_is_carried_or_named(tmp_path, guarded, words):
    assert words in run_python(tmp_path, write(tmp_path, ANOTHER_WAY), guarded).stdout


def test_without_a_script_it_is_refused(tmp_path):
    with pytest.raises(ConfigurationError, match="has none to run"):
        fit(tmp_path, strategy={"start_method": "script"})


SPAWNED = """
import lightning_ft

class Settings:
    depth = 2

class Saves(Net):
    def __init__(self, settings):
        super().__init__()
        self.save_hyperparameters()

    def setup(self, stage):
        self.made = Settings()

model = Saves(Settings())
L.Trainer(strategy=lightning_ft.FaultTolerantStrategy(start_method="spawn"), **QUIET | {"devices": 1}).fit(model)
saved = torch.load(model.trainer.checkpoint_callback.best_model_path, weights_only=False)
assert type(saved["hyper_parameters"]["settings"]) is type(model.made) is Settings and model._steps == 8
"""


def test_spawned_replicas_know_the_scripts_classes_and_say_what_they_lack(tmp_path):
    assert "They lack the program's patches" in run_python(tmp_path, write(tmp_path, SPAWNED)).stderr


WARM = """
import glob, json, time
from lightning_ft import FaultTolerantStrategy

def events(name):
    lines = (line for path in glob.glob("ft_events/*") for line in open(path) if line.endswith("\\n"))
    return [event for event in map(json.loads, lines) if event["event"] == name]

def await_warm(count):
    while len(events("warm")) < count:
        time.sleep(0.05)
    return events("warm")[count - 1]["process"]

class Strikes(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        losses = len(events("lost"))
        if os.environ["RANK"] == "0" and trainer.global_step == losses + 1 < len(sys.argv):
            warm = await_warm(losses + 1)
            if sys.argv[1 + losses] == "both":
                os.kill(warm, signal.SIGKILL)
                await_warm(losses + 2)
            os.kill(os.getpid(), signal.SIGKILL)

class Ranked(Net):
    def training_step(self, x):
        return super().training_step(x + noise + int(os.environ["LOCAL_RANK"]) + torch.rand(()))

def fit(method, *callbacks):
    torch.manual_seed(0)
    model, strategy = Ranked(), FaultTolerantStrategy(start_method=method, batch_policy="wait")
    options = QUIET | {"logger": L.loggers.CSVLogger(method), "enable_checkpointing": False}
    trainer = L.Trainer(strategy=strategy, callbacks=list(callbacks), **options)
    trainer.logger.log_hyperparams({"folder": trainer.log_dir})
    trainer.fit(model)
    return list(model.parameters())

L.seed_everything(0)
noise = torch.rand(4)
print("the data is built")
assert all(map(torch.equal, fit("script", Strikes()), fit("fork")))
"""


@pytest.mark.parametrize(
    "victims", [["replica"], pytest.param(["replica", "both"], marks=pytest.mark.slow_script)], ids=" then ".join
)
def test_a_warm_process_becomes_the_replacement_and_its_own_death_is_harmless(tmp_path, victims):
    run = run_python(tmp_path, write(tmp_path, WARM), *victims)
    warm = read_events(tmp_path, "warm")
    first, *later = [event["pid"] for event in read_events(tmp_path, "started") if event["incarnation"]]
    assert (warm[0]["process"], warm[0]["obstacle"]) == (first, None)
    assert len(read_events(tmp_path, "lost")) == len(read_events(tmp_path, "healed")) == len(victims)
    assert run.stdout.count("the data is built") == 3 + len(victims)
    if later:
        assert [event["ended"] for event in warm[1:3]] == [False, True] and warm[1]["process"] not in later
        assert run.stderr.count("the next replacement starts cold") == 1
