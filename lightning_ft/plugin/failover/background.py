"""Checkpoints that `AsyncCheckpointIO` writes while training goes on, and that another member writes if that is lost.

Each save, link and removal is a round, after which every member notes it as *owed*. The members stand in a line, with
the leader in front. The first who is alive is the *writer*, and does what is owed, in order, on a thread. The first
three keep a copy of each checkpoint. A flag on any later round shows that nothing is owed any more.

While something is owed, newcomers go to the end of the line, even one that leads. So nobody knows or keeps more than
the writer, and no older checkpoint can overwrite a newer one.
"""

import functools
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

from lightning.fabric.utilities.cloud_io import get_filesystem
from lightning.pytorch.plugins import AsyncCheckpointIO, CheckpointIO, TorchCheckpointIO

from lightning_ft.engine.exits import PhaseLost
from lightning_ft.engine.log import ReplicaLog
from lightning_ft.engine.member import Flag
from lightning_ft.errors import ReplicaFailed
from lightning_ft.membership.views import ReplicaId
from lightning_ft.plugin.collectives.live_members import Collectives
from lightning_ft.plugin.patches import Patch
from lightning_ft.transport.memory import HostCopier

_KEEPERS = 3
_CLOCK_SLACK_S = 1.0

_Verb = Literal["saving", "linking", "removing"]


@dataclass
class _Owed:
    round: int
    verb: _Verb
    path: str
    action: Callable[[], object] | None
    """None for a checkpoint of which this member has no copy."""
    asked_at: float
    doing: Future[None] | None = None


def layers_of(plugin: CheckpointIO) -> list[CheckpointIO]:
    """The plugin, and those that it wraps."""
    inner = getattr(plugin, "_checkpoint_io", None)
    return [plugin, *(layers_of(inner) if isinstance(inner, CheckpointIO) else ())]


class BackgroundCheckpoints:
    """Takes the place of the plugin's own thread, of whose queue no other replica would know."""

    def __init__(self, collectives: Collectives, log: ReplicaLog, plugin: CheckpointIO) -> None:
        Patch.ASYNC_THREAD.check(layers_of(plugin))
        self._collectives = collectives
        self._member = collectives.member
        self._log = log
        self._plugin = plugin
        self._thread = ThreadPoolExecutor(1, "lightning-ft-checkpoint")
        self._owed: deque[_Owed] = deque()
        self._ahead: list[ReplicaId] = []
        self._failure: ReplicaFailed | None = None
        self._lost: set[str] = set()
        self._lacks_the_newest = self._is_ending = False
        Patch.ASYNC_TEARDOWN.replace(functools.partial(self._teardown, plugin.teardown), on=plugin)

    def save(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        def prepare(keeps: bool) -> Callable[[], object] | None:
            if not keeps:
                return None
            return functools.partial(self._write, HostCopier().copy(checkpoint), path, storage_options)

        self._owe("saving", path, prepare)

    def link(self, path: str, action: Callable[[], object]) -> None:
        self._owe("linking", path, lambda keeps: action)

    def remove(self, path: Any) -> None:
        self._owe("removing", path, lambda keeps: lambda: self._plugin.remove_checkpoint(path))

    def will_exist(self, path: Any) -> bool | None:
        """None if the disk is up to date, for all that this member knows."""
        return next((owed.verb != "removing" for owed in reversed(self._owed) if owed.path == str(path)), None)

    def flags(self) -> Flag:
        is_done = self._owed and _is_done(self._owed[-1]) and self._failure is None
        return Flag.WRITTEN if is_done else Flag.NONE

    def take_over(self) -> None:
        """Starts what is owed, if this member is the writer."""
        if self._owed and set(self._member.view.members).isdisjoint(self._ahead):
            for owed in self._owed:
                owed.doing = owed.doing or self._thread.submit(self._do, owed)

    def before_round(self) -> None:
        if self._is_ending:
            self.finish_writing()

    def after_round(self) -> None:
        if self._owed and any(Flag.WRITTEN in flags for flags in self._member.flags.values()):
            self._owed.clear()

    def check(self) -> None:
        """The error is one that ends the run. After any other, a replacement would go on without the file."""
        if self._failure is not None:
            raise self._failure

    def wait(self) -> None:
        """For this member's own writes. The deadline is the supervisor's: it is dropped after stall_timeout."""
        if self._owed and (last := self._owed[-1].doing):
            last.result()

    def finish_writing(self) -> None:
        self.wait()
        self.check()

    def finish_together(self) -> None:
        """Returns once a writer has done all that is owed."""
        self._is_ending = True
        with suppress(PhaseLost):
            self._member.gather("the last checkpoints", lambda: None)

    def report_missing(self, paths: Iterable[str]) -> None:
        """If all who knew of a checkpoint were lost, only its absence tells. Other plugins may write elsewhere."""
        came_late = self._member.id.incarnation or self._member.view.generation or self._collectives.trainer.ckpt_path
        if came_late and isinstance(layers_of(self._plugin)[-1], TorchCheckpointIO):
            for path in paths:
                if not (self.will_exist(path) or get_filesystem(path).exists(path)):
                    self._report_loss(path)

    def _owe(self, verb: _Verb, path: Any, prepare: Callable[[bool], Callable[[], object] | None]) -> None:
        collectives, member, purpose = self._collectives, self._member, f"{verb} a checkpoint"
        self.check()
        if collectives.alone or collectives.guard is not None:  # There can be no round, so nobody else would know.
            return collectives.leader_does(purpose, lambda: self._do_now(prepare(True)))
        asked_at, outcome = time.time(), member.gather(purpose, self._describe_place)
        written = max(written for *_, written in outcome.values())
        while self._owed and self._owed[0].round <= written:
            self._owed.popleft()
        is_new_line = any(Flag.WRITTEN in flags for flags in member.flags.values())
        line = sorted(
            (member.size if is_new_line else place, follows, ReplicaId(slot, incarnation))
            for slot, (place, follows, incarnation, _) in outcome.items()
        )
        members = [replica for *_, replica in line]
        self._ahead = members[: members.index(member.id)]
        self._owed.append(_Owed(member.rounds, verb, str(path), prepare(len(self._ahead) < _KEEPERS), asked_at))
        self.take_over()

    def _describe_place(self) -> tuple[int, bool, int, int]:
        """Ends with the last round whose debt this member has paid, since a writer that lags never raises its flag."""
        member, done = self._member, [owed.round for owed in self._owed if _is_done(owed)]
        place = len(self._ahead) if self._owed else member.size
        return place, not member.leads, member.id.incarnation, 0 if self._failure else max(done, default=0)

    def _do_now(self, action: Callable[[], object] | None) -> None:
        self.finish_writing()
        if action is not None:
            action()

    def _do(self, owed: _Owed) -> None:
        if self._failure is not None:
            return
        if owed.verb == "saving":
            self._lacks_the_newest = owed.action is None and not _has_been_written(owed)
            if self._lacks_the_newest:
                self._report_loss(owed.path)
        if owed.action is None or self._lacks_the_newest:  # What it was to replace stays, and so does the link.
            return
        try:
            owed.action()
        except BaseException as error:
            failure = ReplicaFailed(
                f"{owed.verb.capitalize()} the checkpoint {owed.path} has failed in the background: "
                f"{type(error).__name__}: {error}. Older checkpoints are kept. Mend that, and resume the run."
            )
            failure.__cause__, self._failure = error, failure

    def _write(self, checkpoint: dict[str, Any], path: Any, storage_options: Any) -> None:
        layers = layers_of(self._plugin)
        for layer in layers:
            if isinstance(layer, AsyncCheckpointIO):
                layer._executor = _ThisThread()  # type: ignore[assignment]
        # Lightning's own would only copy the tensors once more. A subclass may do anything.
        first = next(each for each in layers if type(each).save_checkpoint is not AsyncCheckpointIO.save_checkpoint)
        first.save_checkpoint(checkpoint, path, storage_options=storage_options)

    def _report_loss(self, path: str) -> None:
        if path not in self._lost:
            self._lost.add(path)
            self._log.say(f"the checkpoint {path} is missing, and no replica that kept a copy of it is left")
            self._log.event("checkpoint_lost", path=path)

    def _teardown(self, stock: Callable[[], None]) -> None:
        """From here on each round waits for the writer, and the run ends with one."""
        self._is_ending = True
        self.finish_writing()
        stock()


class _ThisThread:
    """An executor for a plugin that is being called in the background already."""

    def submit(self, function: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    def shutdown(self, wait: bool = True) -> None:
        """Nothing is ever queued."""


def _is_done(owed: _Owed) -> bool:
    return owed.doing is not None and owed.doing.done()


def _has_been_written(owed: _Owed) -> bool:
    """An older file may have the same name."""
    with suppress(OSError):
        return os.path.getmtime(owed.path) > owed.asked_at - _CLOCK_SLACK_S
    return False
