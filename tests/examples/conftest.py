import sys
from collections.abc import Callable
from pathlib import Path

import pytest

from examples.mingpt import train
from examples.mingpt.cli import quote_paths
from examples.mingpt.folders import register_resolvers

TEXT = "".join(f"{n} green bottles, hanging on the wall; naïve café.\n" for n in range(100))


@pytest.fixture
def run_here(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Callable[..., None]:
    """Runs the example's `main` in this process and in `tmp_path`, which saves the seconds that imports take."""
    monkeypatch.chdir(tmp_path)
    register_resolvers()

    def run(*arguments: str) -> None:
        monkeypatch.setattr(sys, "argv", [train.__file__, *quote_paths(list(arguments))])
        train.main()

    return run
