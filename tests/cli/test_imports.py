"""Torch takes seconds to load, and only `coordinator` needs it."""

from pathlib import Path

import pytest

from tests.programs import run_python

RUN = Path(__file__).parents[1] / "releases/f0c9a78"
PROGRAM = """
import sys
from lightning_ft.cli.main import main
try:
    assert not main(sys.argv[1:])
finally:
    assert not {"torch", "lightning", "numpy"} & sys.modules.keys()
"""


@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        *([command, "--help"] for command in ("status", "report", "rehearse", "snapshots", "coordinator")),
        ["status", RUN],
        ["report", RUN, "--output", "report.html"],
        ["snapshots", RUN / "snapshots"],
    ],
    ids=lambda arguments: " ".join(argument for argument in arguments if isinstance(argument, str)),
)
def test_a_command_loads_no_torch(tmp_path, arguments):
    assert run_python(tmp_path, "-c", PROGRAM, *arguments).stdout
