"""The rules of docs/architecture.md."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_ft"


def layers():
    """By name, counted from the bottom. Modules that the picture leaves out, such as `errors`, are below all."""
    picture = re.search(r"```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    rows = [re.findall(r"(\w+)(?:/|\.py)", line) for line in reversed(picture.splitlines())]
    return {name: height for height, row in enumerate(rows, start=1) for name in row}


def imports():
    for path in PACKAGE.rglob("*.py"):
        if path == PACKAGE / "__init__.py":
            continue
        owner = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    yield owner, [*(getattr(node, "module", None) or "").split("."), *alias.name.split(".")]


def test_the_picture_has_every_folder():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"conf"}
    assert folders <= layers().keys()


def test_imports_point_downward():
    height = layers()
    ours = {(owner, name[1]) for owner, name in imports() if name[0] == "lightning_ft" and name[1] != owner}
    assert ("strategy", "loop") in ours
    assert not [(a, b) for a, b in ours if height.get(b, 0) >= max(height.get(a, 0), 1)]


def test_lightning_is_imported_at_the_top_and_its_private_names_in_loop_alone():
    height = layers()
    lightning = [(owner, name) for owner, name in imports() if "lightning" in name[:2]]
    assert min(height.get(owner, 0) for owner, _ in lightning) == height["callbacks"]
    assert {owner for owner, name in lightning if any(part.startswith("_") for part in name)} == {"loop"}
