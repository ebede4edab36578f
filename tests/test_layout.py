"""The rules of docs/architecture.md."""

import ast
import graphlib
import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "lightning_ft"
LIGHTNING = {"lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "torchmetrics"}


def layers():
    """By name, counted from the bottom. Modules that the picture leaves out, such as `errors`, are below all."""
    picture = re.search(r"```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)[1]
    rows = [re.findall(r"(\w+)/", line) for line in reversed(picture.splitlines())]
    return {name: height for height, row in enumerate(rows, start=1) for name in row}


def imports(folder=PACKAGE):
    """Each module with each name that it imports, inside functions and for type checking too."""
    for path in folder.rglob("*.py"):
        if path == PACKAGE / "__init__.py":
            continue
        module = path.relative_to(ROOT).with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                for alias in node.names:
                    yield module, tuple(".".join(filter(None, (getattr(node, "module", None), alias.name))).split("."))


def between_packages():
    return {(module[1], name[1]) for module, name in imports() if name[0] == "lightning_ft" and name[1] != module[1]}


def test_the_picture_has_every_folder():
    folders = {path.parent.name for path in PACKAGE.glob("*/__init__.py")} - {"conf"}
    assert folders == layers().keys()


def test_imports_point_downward():
    height, ours = layers(), between_packages()
    assert ("plugin", "engine") in ours
    assert not [(a, b) for a, b in ours if height.get(b, 0) >= max(height.get(a, 0), 1)]


def test_only_the_plugin_imports_lightning():
    assert {module[1] for module, name in imports() if name[0] in LIGHTNING} == {"plugin"}


def test_the_simulator_runs_the_engine_without_the_plugin():
    packages = {name[1] for _, name in imports(ROOT / "simulation") if name[0] == "lightning_ft"}
    assert "engine" in packages and "plugin" not in packages


def test_no_modules_import_each_other_in_a_cycle():
    graph = defaultdict(set)
    for module, name in (*imports(), *imports(ROOT / "simulation")):
        graph[module] |= {name, name[:-1]}
    order = list(graphlib.TopologicalSorter(graph).static_order())
    assert order.index(("simulation", "oracle")) < order.index(("simulation", "world"))


def test_the_plugin_patches_through_its_list_alone():
    ways = re.compile(r"vars\([\w.]+\)\[\"[a-z_]+\"\] = |\.__class__ = |_getframe|method-assign\]")
    found = {path.name for path in PACKAGE.glob("plugin/**/*.py") if ways.search(path.read_text())}
    # The others change only what is ours: a closure that one has made, and the class of our strategy.
    assert found == {"patches.py", "loops.py", "namespaces.py"}
