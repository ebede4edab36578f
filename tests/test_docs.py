"""The manual's code samples run, its links lead somewhere, and its tables are complete.

tests/test_installed.py runs the samples of hydra.md.
"""

import functools
import inspect
import multiprocessing
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

import lightning_ft
from lightning_ft import FaultToleranceError, FaultTolerantStrategy
from tests.harness import Net, Points
from tests.ports import reserve_port

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"))}


def samples(page):
    return re.findall(r"```python\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def run_samples(page, folder):
    os.chdir(folder)
    os.environ.update(RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(reserve_port()))
    # What the fragments take for granted.
    names = {
        "Trainer": functools.partial(Trainer, accelerator="cpu", max_epochs=1, enable_progress_bar=False),
        "FaultTolerantStrategy": FaultTolerantStrategy,
        "MyModel": Net,
        "model": Net(),
        "loader": DataLoader(Points(), batch_size=4),
        "torch": torch,
    }
    for sample in samples(page):
        exec(compile(sample if torch.cuda.is_available() else sample.replace('"nccl"', '"gloo"'), page, "exec"), names)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if samples(page) and page != "hydra.md"))
def test_samples_run(tmp_path, page):
    if page == "gpus.md" and torch.cuda.device_count() < 8:
        pytest.skip("its samples need 8 GPUs")
    process = multiprocessing.get_context("fork").Process(target=run_samples, args=(page, tmp_path))
    process.start()
    process.join()
    assert process.exitcode == 0


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_links_to_every_page():
    assert [page for page in PAGES if f"{page})" not in PAGES["README.md"].read_text()] == ["README.md"]


def test_every_argument_is_documented_with_its_default():
    text = PAGES["configuration.md"].read_text()
    documented = dict(re.findall(r"^\| `(\w+)` \| `(.*?)` \|", text, re.MULTILINE))
    for name, parameter in inspect.signature(FaultTolerantStrategy).parameters.items():
        if name in documented:
            assert eval(documented[name], vars(signal)) == parameter.default
        elif parameter.kind is not parameter.VAR_KEYWORD:
            assert f"`{name}`" in text


def test_every_error_has_advice():
    errors = [kind for kind in map(vars(lightning_ft).get, lightning_ft.__all__) if inspect.isclass(kind)]
    names = [kind.__name__ for kind in errors if issubclass(kind, FaultToleranceError)]
    assert names
    assert not [name for name in names if f"`{name}`" not in PAGES["troubleshooting.md"].read_text()]
