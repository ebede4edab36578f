"""docs/compatibility.md is only as true as the tests that it names."""

import re
from pathlib import Path

TESTS = Path(__file__).parents[1]


def rows():
    """The rows of every table that has a column of tests."""
    text = (TESTS.parent / "docs" / "compatibility.md").read_text(encoding="utf-8")
    tables = re.findall(r"^\|.*\| tests \|\n\|[-|]+\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [row for table in tables for row in table.splitlines()]


def test_each_row_names_tests_that_exist():
    sources = (file.read_text(encoding="utf-8") for file in TESTS.rglob("test_*.py"))
    defined = {name for source in sources for name in re.findall(r"^def (test_\w+)", source, re.MULTILINE)}
    named = {row: re.findall(r"`(test_\w+)`", row.split("|")[-2]) for row in rows()}
    assert named and not [row for row, names in named.items() if not names]
    assert not {name for names in named.values() for name in names} - defined
