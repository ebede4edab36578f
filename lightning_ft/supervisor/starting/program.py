"""The command that runs this program again."""

import os
import sys
from dataclasses import dataclass, replace
from typing import Any

from lightning_ft.lifetime import FIRST_FOLDER

_HYDRAS_OWN_RUN = ("hydra.mode", "hydra.run.dir", "hydra.output_subdir", "hydra.launcher", "hydra.sweep", "hydra/")
_HYDRAS_FLAGS = ("--config-path", "-cp", "--config-name", "-cn", "--config-dir", "-cd")


@dataclass(frozen=True)
class Program:
    """A script, or a module that is run with `-m`."""

    target: str
    is_module: bool
    arguments: tuple[str, ...]
    folder: str

    @classmethod
    def of_this_process(cls) -> "Program | None":
        """None in a notebook or a shell, under a test runner, and in a process that multiprocessing has started."""
        main = sys.modules["__main__"]
        file, spec = getattr(main, "__file__", None) or "", getattr(main, "__spec__", None)
        target = spec.name.removesuffix(".__main__") if spec and spec.name != "__main__" else file
        is_interactive = hasattr(sys, "ps1") or "ipykernel.zmqshell" in sys.modules
        workers: Any = sys.modules.get("multiprocessing")
        if not os.path.isfile(file) or is_interactive or (workers and workers.parent_process()):
            return None
        if os.path.basename(target) in ("pytest", "py.test", "unittest", "ipython"):
            return None
        # Programs edit sys.argv, such as to hide their own flags from a second parser.
        words = [os.path.basename(word) for word in sys.orig_argv]
        name = os.path.basename(target)
        arguments = sys.orig_argv[words.index(name, 1) + 1 :] if name in words[1:] else sys.argv[1:]
        return _as_one_hydra_job(cls(target, target != file, tuple(arguments), FIRST_FOLDER))


def _as_one_hydra_job(program: Program) -> Program:
    """It gets the caller's output folder, and only the present job of a sweep."""
    hydra: Any = sys.modules.get("hydra.core.hydra_config")
    if hydra is None or not hydra.HydraConfig.initialized():
        return program
    config, words = hydra.HydraConfig.get(), program.arguments
    if "output_dir" not in config.runtime or config.runtime.output_dir is None:
        return program  # The program composes its config itself.
    if config.mode.name == "MULTIRUN":
        flags = [
            word
            for before, word in zip(("", *words), words, strict=False)
            if before in _HYDRAS_FLAGS or word.partition("=")[0] in _HYDRAS_FLAGS
        ]
        kept = [each for each in config.overrides.hydra if not each.lstrip("+~").startswith(_HYDRAS_OWN_RUN)]
        job = f"++hydra.job.num={config.job.num}", f"++hydra.job.id={_quoted(config.job.id)}"
        words = (*flags, *config.overrides.task, *kept, *job)
    own_run = "hydra.mode=RUN", f"hydra.run.dir={_quoted(config.runtime.output_dir)}", "hydra.output_subdir=null"
    # Its parser takes overrides only in one stretch.
    end = max((index + 1 for index, word in enumerate(words) if "=" in word and word[0] != "-"), default=len(words))
    return replace(program, arguments=(*words[:end], *own_run, *words[end:]), folder=config.runtime.cwd)


def _quoted(text: str) -> str:
    escaped = str(text).replace("'", "\\'").replace("${", "\\${")
    return f"'{escaped}'"
