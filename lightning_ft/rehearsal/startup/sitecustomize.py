"""Python runs this before a rehearsed program.

The program may open a logger before it imports lightning_ft, or train without ever doing so. So lightning_ft is
imported along with Lightning: no earlier, since the program may first change `sys.path` or the environment.
"""

import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from typing import Any


class _Finder:
    def __init__(self) -> None:
        self._awaited = {"lightning", "pytorch_lightning"}

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        with suppress(ModuleNotFoundError):  # A helper in another environment
            import_module("lightning_ft")
        self._awaited.clear()
        return find_spec(name)  # through the hook that the import has added


def _keep_temporary_folders_in(folder: str) -> None:
    """The program is killed, and removes none itself. `TMPDIR` stays as it is, since a job's data is often there."""
    stock = tempfile.mkdtemp

    def mkdtemp(suffix: Any = None, prefix: Any = None, dir: Any = None) -> Any:
        is_ours = dir is None and not isinstance(suffix, bytes) and not isinstance(prefix, bytes)
        return stock(suffix, prefix, folder if is_ours else dir)

    tempfile.mkdtemp = mkdtemp


def _run_the_one_that_this_hides() -> None:
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    spec = PathFinder.find_spec(__name__)
    if spec is not None and spec.loader is not None:
        sys.modules[__name__] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    if stage := os.environ.get("LIGHTNING_FT_REHEARSAL"):
        _keep_temporary_folders_in(stage)
    sys.meta_path.insert(0, _Finder())
    _run_the_one_that_this_hides()
