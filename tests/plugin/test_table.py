"""Every row of docs/compatibility.md is backed by tests, which compatibility.yaml names."""

import re
from pathlib import Path

import yaml

TESTS = Path(__file__).parents[1]
BACKING = yaml.safe_load(Path(__file__).with_name("compatibility.yaml").read_text(encoding="utf-8"))


def features():
    """The first cell of each row, in every table of the page."""
    text = (TESTS.parent / "docs" / "compatibility.md").read_text(encoding="utf-8")
    bodies = re.findall(r"^\|[-:| ]+\n((?:\|.*\n?)+)", text, re.MULTILINE)
    return [row.split("|")[1].strip() for body in bodies for row in body.splitlines()]


def test_each_row_has_tests():
    assert features() == [feature for feature, names in BACKING.items() if names]


def test_each_named_test_exists():
    sources = (file.read_text(encoding="utf-8") for file in TESTS.rglob("test_*.py"))
    defined = {name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE)}
    assert not {name for names in BACKING.values() for name in names} - defined
