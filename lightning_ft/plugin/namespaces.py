"""Names the import to change when a program uses `pytorch_lightning`.

That package is a second copy of `lightning.pytorch`, with classes of its own. We never import it.
"""

import sys
from collections.abc import Iterable
from typing import NoReturn

from lightning_ft.errors import ConfigurationError

_OLD = "pytorch_lightning"
_FIX = f"Change `{_OLD}` to `lightning.pytorch` in your imports, as in `import lightning.pytorch as pl`."


def refuse_old_objects(objects: Iterable[object]) -> None:
    """Lightning lets some through, but its checks of their types, and ours, would pass them over in silence."""
    for item in objects:
        for base in type(item).__mro__:
            if base.__module__.partition(".")[0] == _OLD:
                raise ConfigurationError(
                    f"{type(item).__name__} is built on {_OLD}'s {base.__name__}, and this Trainer is "
                    f"lightning.pytorch's. {_FIX}"
                )


def describe_strategy(strategy: object) -> str:
    """A strategy's repr. The other package's Trainer quotes it when it rejects one, and calls nothing else of ours."""
    if _OLD not in sys.modules:
        return object.__repr__(strategy)
    return f"<{type(strategy).__name__}, which needs lightning.pytorch's Trainer. {_FIX}>"


def explain_strategy_names(*names: str) -> None:
    """If the other package is loaded, lists `names` in its public registry, where choosing one raises the advice."""
    registry = getattr(sys.modules.get(f"{_OLD}.strategies"), "StrategyRegistry", None)
    for name in names:
        if registry is not None and name not in registry:
            registry.register(name, _refuse_name, description="Needs lightning.pytorch", chosen=name)


def _refuse_name(chosen: str) -> NoReturn:
    raise ConfigurationError(f"strategy={chosen!r} needs lightning.pytorch's Trainer. {_FIX}")
