import inspect
import re
from collections.abc import Callable
from pathlib import Path
from unittest.mock import ANY

import pytest
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.utils import instantiate
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ProgressBar
from lightning.pytorch.strategies import DDPStrategy
from omegaconf import DictConfig, OmegaConf

import lightning_ft.conf
from examples.mingpt.cli import quote_paths
from examples.mingpt.data import TextData
from examples.mingpt.folders import folder_name, register_resolvers
from examples.mingpt.model import GPT
from examples.mingpt.progress import Progress
from examples.mingpt.resume import RunIdentity
from examples.mingpt.train import CONF_DIR, build_trainer
from lightning_ft import FaultTolerantModelParallelStrategy, FaultTolerantStrategy, GuardedDDPStrategy

LIBRARY_CONF_DIR = Path(lightning_ft.conf.__file__).parent
CHOICES = sorted(f"{f.parent.name}={f.stem}" for root in (CONF_DIR, LIBRARY_CONF_DIR) for f in root.glob("*/*.yaml"))


@pytest.fixture
def build(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., tuple[DictConfig, Trainer]]:
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # to put the singleton back afterwards
    register_resolvers()

    def build(*overrides: str) -> tuple[DictConfig, Trainer]:
        with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
            cfg = compose("train", list(overrides), return_hydra_config=True)
        cfg.hydra.runtime.output_dir = str(tmp_path)
        HydraConfig.instance().set_config(cfg)
        data = instantiate(cfg.data)
        model = instantiate(cfg.model, vocab_size=len(data.alphabet))
        return cfg, build_trainer(cfg, RunIdentity(model, data, cfg.seed))

    return build


@pytest.mark.parametrize("choice", CHOICES)
def test_every_config_instantiates(choice: str, build: Callable) -> None:
    cfg, trainer = build(choice, *(["trainer.accelerator=cpu", "trainer.devices=2"] if choice == "trainer=gpu" else []))
    assert trainer.world_size == cfg.trainer.devices


@pytest.mark.parametrize(
    ("override", "refresh_rates"),
    [
        ("callbacks.progress.every_n_steps=7", [7]),
        ("trainer.enable_progress_bar=false", [20]),
        ("trainer.enable_progress_bar=true", [ANY]),
        ("~callbacks.progress", []),
        ("callbacks.progress=null", []),
    ],
)
def test_the_progress_keys_give_at_most_one_bar(override: str, refresh_rates: list, build: Callable) -> None:
    _, trainer = build(override)
    assert [bar.refresh_rate for bar in trainer.callbacks if isinstance(bar, ProgressBar)] == refresh_rates


def test_progress_works_in_a_plain_script(capsys: pytest.CaptureFixture[str]) -> None:
    data = TextData(block_size=8, batch_size=2)
    model = GPT(len(data.alphabet), block_size=8, n_layer=1, n_head=1, n_embd=8)
    off = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "limit_val_batches": 0}
    Trainer(accelerator="cpu", max_steps=2, callbacks=[Progress(every_n_steps=1)], **off).fit(model, data)
    assert re.search("2/2 .*train/loss=", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("file", "target"),
    [
        (LIBRARY_CONF_DIR / "strategy/fault_tolerant.yaml", FaultTolerantStrategy),
        (LIBRARY_CONF_DIR / "strategy/fault_tolerant_model_parallel.yaml", FaultTolerantModelParallelStrategy),
        (LIBRARY_CONF_DIR / "strategy/guarded_ddp.yaml", GuardedDDPStrategy),
        (CONF_DIR / "model/small.yaml", GPT),
    ],
)
def test_configs_repeat_the_constructors_defaults(file: Path, target: type) -> None:
    values = {name: value for name, value in dict(OmegaConf.load(file)).items() if name not in ("_target_", "defaults")}
    parameters = inspect.signature(target).parameters
    if target is GuardedDDPStrategy:
        del values["start_method"]  # an argument of DDPStrategy, whose default does not suit Hydra
    assert values == {name: parameters[name].default for name in values}


def test_the_strategys_config_lists_its_own_arguments() -> None:
    own = inspect.signature(FaultTolerantStrategy).parameters.keys() - inspect.signature(DDPStrategy).parameters.keys()
    listed = dict(OmegaConf.load(LIBRARY_CONF_DIR / "strategy/fault_tolerant.yaml"))
    assert own - listed.keys() == {"stop_signal", "find_unused_parameters", "ddp_arguments"}


@pytest.mark.parametrize("choice", ["fault_tolerant_model_parallel", "sharded"])
def test_a_sharded_config_lists_the_arguments_of_both_strategies(choice: str, build: Callable) -> None:
    cfg, trainer = build(f"strategy={choice}")
    own = inspect.signature(FaultTolerantModelParallelStrategy).parameters.keys() - {"kwargs"}
    assert cfg.strategy.keys() == own | build()[0].strategy.keys()
    assert type(trainer.strategy) is FaultTolerantModelParallelStrategy


@pytest.mark.parametrize("url", ["tcp://[::1]:29500/run", "etcd://h1:2379,h2:2379/run", "null"])
@pytest.mark.parametrize("mode", [[], ["-m"]])
def test_a_coordinator_is_one_value_and_names_no_folder(url: str, mode: list[str]) -> None:
    *_, override = quote_paths([*mode, f"strategy.coordinator={url}"])
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        cfg = compose("train", [override], return_hydra_config=True)
    assert (cfg.strategy.coordinator or "null", cfg.hydra.job.override_dirname) == (url, "")


def test_folder_names_are_single_short_and_distinct() -> None:
    names = [folder_name(text) for text in ("", "seed=0", "p=../a/b", "p=.._a_b", "a" + "x" * 300, "b" + "x" * 300)]
    assert names[:2] == ["default", "seed=0"]
    assert len(set(names)) == len(names)
    assert all("/" not in name and len(name) < 100 for name in names)


@pytest.mark.parametrize("path", ["a.txt", "Bücher (1), it's.txt", "007", "~/a=b"])
def test_paths_reach_the_config_as_typed(path: str) -> None:
    with initialize_config_dir(str(CONF_DIR), version_base="1.3"):
        cfg = compose("train", quote_paths([f"data.path={path}", f"run_dir={path}"]))
    assert cfg.data.path == cfg.run_dir == path
