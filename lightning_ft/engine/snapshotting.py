"""Where a snapshot is written: the leader copies the state between two steps, and a thread saves the copy."""

import threading
import time

from lightning_ft.engine.host_copy import HostCopier
from lightning_ft.engine.member import Flag
from lightning_ft.events import say
from lightning_ft.plugin.callbacks.snapshot import Snapshot
from lightning_ft.plugin.context import Context
from lightning_ft.plugin.state.checkpoint import Checkpoint


class Snapshots:
    def __init__(self, context: Context, callback: Snapshot) -> None:
        self.callback = callback
        self.unconfirmed = False
        """Whether the last snapshot may still be lost with its writer. The same on every member."""
        self._context = context
        self._copier = HostCopier()
        self._writer: threading.Thread | None = None

    def begin(self) -> None:
        """Checks the folder and names the run, before any step."""

        def on_leader() -> dict[str, object] | None:
            if not self._context.member.leads:
                return None
            self.callback.begin(self._context.trainer.global_step)
            return self.callback.state_dict()

        states = self._context.member.gather("the snapshot folder's check", on_leader).values()
        self.callback.load_state_dict(next(state for state in states if state is not None))

    def own_flags(self) -> Flag:
        if self._writer is not None and self._writer.is_alive():
            return Flag.SAVING
        saved = Flag.NONE if self._writer is None else Flag.SAVED
        return saved | (Flag.SNAPSHOT if self.callback.due_by_time() else Flag.NONE)

    def is_due(self, flags: Flag) -> bool:
        """Depends only on what all members know."""
        step = self._context.trainer.global_step
        if Flag.SAVED in flags:
            self.unconfirmed = False
        writer_was_lost = self.unconfirmed and Flag.SAVING not in flags
        timed = Flag.SNAPSHOT in flags and Flag.SAVING not in flags and not self.is_current
        return writer_was_lost or timed or self.callback.due_by_step(step)

    @property
    def is_current(self) -> bool:
        return self.callback.last_step == self._context.trainer.global_step

    def take(self, checkpoint: Checkpoint, *, wait: bool) -> None:
        """Call `callback.mark_saved` before dumping the checkpoint, so that it records itself."""
        step = self._context.trainer.global_step

        def start_writing() -> None:
            self.finish_writing()
            started = time.monotonic()
            frozen = checkpoint if wait else self._copier.copy(checkpoint)
            arguments = (frozen, step, time.monotonic() - started)
            self._writer = threading.Thread(target=self._write, args=arguments, name="lightning-ft-snapshot")
            self._writer.start()
            if wait:
                self.finish_writing()

        self._context.member.leader_does(f"the snapshot of step {step}", start_writing)
        self.unconfirmed = not wait

    def finish_writing(self) -> None:
        # The deadline is the supervisor's: a leader that hangs here is dropped after stall_timeout.
        if self._writer is not None:
            self._writer.join()

    def _write(self, checkpoint: Checkpoint, step: int, copy_s: float) -> None:
        started = time.monotonic()
        try:
            path = self.callback.write(checkpoint, step)
        except Exception as error:
            # The live replicas still hold everything, so ending the run would lose more than going on.
            say(f"step {step}: SNAPSHOT FAILED; older snapshots are kept, and the run goes on: {error}")
            self._context.event("snapshot_failed", step=step, cause=str(error))
        else:
            seconds = time.monotonic() - started
            self._context.event("snapshot", step=step, path=str(path), seconds=seconds, copy_seconds=copy_s)
