"""Keeps a console that is redirected to a full disk from ending the replica that prints or draws a bar on it."""

import functools
import sys
from collections.abc import Callable

from lightning_ft.plugin.failover.outages import Outages
from lightning_ft.plugin.patches import Patch


def guard_console(outages: Outages) -> None:
    """The streams stay the same objects, since bars and handlers already hold them."""
    for label, stream in (("stdout", sys.stdout), ("stderr", sys.stderr)):
        for name in Patch.CONSOLE.names if hasattr(stream, "__dict__") else ():
            guarded = functools.partial(_call, outages, f"{label}.{name}", getattr(stream, name))
            Patch.CONSOLE.replace(guarded, on=stream, name=name)


def _call(outages: Outages, part: str, method: Callable[..., int | None], *text: str) -> int | None:
    with outages.surviving("the console", part):
        return method(*text)
    return sum(map(len, text))
