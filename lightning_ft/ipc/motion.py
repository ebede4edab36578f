"""Tells a replica that is slow from one that hangs, by where its threads are.

A thread that waits for a hung kernel stays at one instruction. One that samples from a model for minutes does not.
"""

import gc
import itertools
import re
import sys
import threading
import traceback
from types import CodeType, FrameType

_TAKES_ITS_TIME = re.compile(
    r"torch\._dynamo\.(convert_frame:|backends\.common:_wrapped_bw_compiler)"
    r"|torch\._inductor\.(compile_fx:compile_fx_inner|runtime\.benchmarking:)"
    r"|torch\.utils\.cpp_extension:|triton\.(compiler\.|testing:)"
    r"|lightning_ft\.transport\.device_group:_poll"
)
"""Of `module:function`, on any thread: a GPU's backward pass has its own. None is on the stack of compiled code.

A collective beside the backward pass has a deadline of its own, and holds up whoever waits for the whole device.
"""

_WAITS_FOR_NO_KERNEL = re.compile(
    r"(importlib\._bootstrap|subprocess|socket|ssl|shutil|torch\.serialization):|(fsspec|torch\.utils\.data)\."
    r"|lightning_ft\.(engine\.(snapshot_writer|healing):|\w+\.failover\.)|.*:_?(save|remove)_checkpoint$"
)
"""On the main thread. These take as long as a disk, a server or another program does."""

_OUTERMOST = "lightning_ft.engine.lifecycle"
"""What lies beyond has called `fit`, perhaps in the course of an import."""


class Motion:
    """Another thread's view of the one that has made this object."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._place: list[tuple[CodeType, int]] = []

    def has_moved(self) -> bool:
        """Since the last call. Work that is known to take its time counts as moving."""
        stacks = {thread: _stack(top) for thread, top in _top_frames().items()}
        main = stacks.get(self._thread, [])
        before, self._place = self._place, [(frame.f_code, frame.f_lasti) for frame in main]
        return (
            before != self._place
            or _is_in(_WAITS_FOR_NO_KERNEL, main)
            or any(_is_in(_TAKES_ITS_TIME, stack) for stack in stacks.values())
        )


def _is_in(functions: re.Pattern[str], stack: list[FrameType]) -> bool:
    return any(functions.match(f"{frame.f_globals.get('__name__')}:{frame.f_code.co_name}") for frame in stack)


def _stack(top: FrameType) -> list[FrameType]:
    frames = (frame for frame, _ in traceback.walk_stack(top))
    return list(itertools.takewhile(lambda frame: frame.f_globals.get("__name__") != _OUTERMOST, frames))


def _top_frames() -> dict[int, FrameType]:
    """Of the other threads. This one's would keep all frames, and so their tensors, alive in a cycle."""
    # Before Python 3.12, a collection can start within this call, under a lock that finalizers may need.
    if pauses_collector := sys.version_info < (3, 12) and gc.isenabled():
        gc.disable()
    try:
        frames = sys._current_frames()
    finally:
        if pauses_collector:
            gc.enable()
    del frames[threading.get_ident()]
    return frames
