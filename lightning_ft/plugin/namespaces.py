"""Lets the same public classes serve `lightning.pytorch` and `pytorch_lightning`.

The second is a copy of the first, with classes of its own. So this package is loaded once more against it, as its
*twin* (see `import_hook`), and a strategy takes on its twin's behaviour when such a Trainer takes it. We never import
that package before the program does.
"""

import functools
from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import Any

from lightning_ft.errors import ConfigurationError
from lightning_ft.import_hook import OLD_NAME, PLUGIN, TWIN

NEW_NAME = "lightning.pytorch"


def register(package: str, strategies: Mapping[str, type], callbacks: Iterable[type] = ()) -> None:
    """Has that package's Trainer accept the strategies, also by name, and the callbacks."""
    module = import_module(f"{package}.strategies")
    for name, strategy in strategies.items():
        module.DDPStrategy.register(strategy)  # Lightning lets only such a strategy have a compiled model.
        module.StrategyRegistry.register(name, strategy, (strategy.__doc__ or "").partition("\n")[0], override=True)
    base = import_module(f"{package}.callbacks").Callback
    for callback in callbacks:
        if not issubclass(callback, base):
            callback.__bases__ += (base,)


def suit_to_its_trainer(strategy: Any) -> bool:
    """Goes by the accelerator that the Trainer has given it. Returns whether that has changed its class."""
    before = type(strategy)
    public = vars(before).get("public_class", before)
    strategy.__class__ = _with_twin(public) if _base_from(OLD_NAME, strategy.accelerator) else public
    return type(strategy) is not before


def refuse_mixed_objects(trainer: object, objects: Iterable[object]) -> None:
    """Lightning lets some through, but its checks of their types, and ours, would pass them over in silence."""
    own, other = (OLD_NAME, NEW_NAME) if _base_from(OLD_NAME, trainer) else (NEW_NAME, OLD_NAME)
    for item in objects:
        if (base := _base_from(other, item)) and not _base_from(own, item):
            raise ConfigurationError(
                f"{type(item).__name__} is built on {other}'s {base.__name__}, and this Trainer is {own}'s. Import "
                "all from the same one of the two."
            )


def _base_from(package: str, item: object) -> type | None:
    return next((base for base in type(item).__mro__ if base.__module__.startswith(f"{package}.")), None)


@functools.cache
def _with_twin(public: type) -> type:
    """Its order of methods is: the user's subclass, the twin, the old package's classes, and then what they hide."""
    ours = next(base for base in public.__mro__ if base.__module__.startswith(f"{PLUGIN}."))
    twin = getattr(import_module(ours.__module__.replace(PLUGIN, TWIN, 1)), ours.__name__)

    def reduce(strategy: object, protocol: int) -> tuple[Any, ...]:
        return _new_with_twin, (public,), object.__reduce_ex__(strategy, max(protocol, 2))[2]

    bases = (twin, ours) if public is ours else (public, _with_twin(ours))
    names = {"__module__": public.__module__, "public_class": public, "__reduce_ex__": reduce}
    return type(public.__name__, bases, names)


def _new_with_twin(public: type) -> object:
    """A checkpoint names this, if its hyperparameters hold the strategy."""
    return object.__new__(_with_twin(public))
