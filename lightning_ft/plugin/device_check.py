"""What a replica passes before it asks to be let in, so that bad hardware never holds the others up."""

from collections.abc import Callable

import torch

from lightning_ft.errors import UnrelatedFailure

DeviceCheck = Callable[[torch.device], object]
"""Fails by raising, or by returning `False`."""

_SIDE = 128


def check_device(device: torch.device, *checks: DeviceCheck | None) -> None:
    for check in filter(None, checks):
        try:
            passed = check(device)
        except Exception as error:
            raise UnrelatedFailure(f"{device} has failed its check: {type(error).__name__}: {error}") from error
        if passed is not None and not passed:
            raise UnrelatedFailure(f"{device} has failed its check: {_name(check)} returned {passed!r}")


def multiplies_rightly(device: torch.device) -> bool:
    """There and back again, with whole numbers so small that every precision is exact."""
    if device.type == "cpu":
        return True
    matrix = (torch.arange(_SIDE * _SIDE, device="cpu") % 7 % 3 - 1).view(_SIDE, _SIDE).float()
    on_device = matrix.to(device)
    return torch.equal((on_device @ on_device).cpu(), matrix @ matrix)


def _name(check: DeviceCheck) -> str:
    return getattr(check, "__name__", None) or repr(check)
