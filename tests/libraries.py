"""Other people's libraries that a plain import does not reach."""

import importlib
import importlib.util
import sys
from types import ModuleType


def lightly_losses():
    """`lightly.loss`, unmodified.

    It imports two names from torchvision, for dense losses and vision transformers. Where torchvision is missing they
    raise when called, and are there only during the import, so that no other library takes it to be installed.
    """
    if "lightly.loss" in sys.modules or importlib.util.find_spec("torchvision"):
        return importlib.import_module("lightly.loss")
    ops = ModuleType("torchvision.ops")
    ops.roi_align = ops.StochasticDepth = _needs_torchvision
    sys.modules["torchvision.ops"] = ops
    try:
        return importlib.import_module("lightly.loss")
    finally:
        del sys.modules["torchvision.ops"]


def _needs_torchvision(*args, **kwargs):
    raise ModuleNotFoundError("This part of lightly needs torchvision.")
