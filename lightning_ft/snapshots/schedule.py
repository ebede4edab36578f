"""When a run's snapshots are due, and under which name they go into their folder."""

import os
import secrets
import time
from pathlib import Path
from typing import Annotated, Any

import msgspec

from lightning_ft.errors import SnapshotError
from lightning_ft.settings import Duration, check_count, to_seconds
from lightning_ft.snapshots.folder import SnapshotFolder
from lightning_ft.snapshots.format import MAX_DIGITS, RUN_PATTERN, Label, folder_name

_DEFAULT_INTERVAL_S = 600.0

_Count = Annotated[int, msgspec.Meta(ge=0, lt=10**MAX_DIGITS)]


class _State(msgspec.Struct):
    run: Annotated[str, msgspec.Meta(pattern=rf"\A{RUN_PATTERN}\Z")] | None
    generation: _Count
    last_step: _Count
    revision: _Count = 0


class SnapshotSchedule:
    """The `Snapshot` callback without its hooks. Each replica has a copy, and no method involves another process."""

    def __init__(
        self,
        dirpath: str | os.PathLike[str],
        *,
        every_n_steps: int | None = None,
        train_time_interval: Duration | None = None,
        keep: int = 3,
    ) -> None:
        if every_n_steps is None and train_time_interval is None:
            train_time_interval = _DEFAULT_INTERVAL_S
        self.folder = SnapshotFolder(dirpath)
        self.every_n_steps = None if every_n_steps is None else check_count("every_n_steps", every_n_steps, least=1)
        interval = train_time_interval
        self.interval_s = None if interval is None else to_seconds("train_time_interval", interval)
        self.keep = check_count("keep", keep, least=1)

        self.run: str | None = None
        self.generation = 0
        self.last_step = 0
        self._revision = 0
        self._clock_started: float | None = None

    @property
    def state_key(self) -> str:
        # Without the arguments, so that a run stays the same run when its folder moves or its schedule changes.
        return "lightning_ft.Snapshot"

    def state_dict(self) -> dict[str, Any]:
        return {"run": self.run, "generation": self.generation, "last_step": self.last_step, "revision": self._revision}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        try:
            state = msgspec.convert(state_dict, _State)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise SnapshotError(
                f"The checkpoint's record of the Snapshot callback is damaged: {error}. Resume from another snapshot."
            ) from error
        self.run, self.generation, self.last_step, self._revision = msgspec.structs.astuple(state)
        self._clock_started = self._now()

    def begin(self, step: int) -> None:
        """Opens a new generation in the folder. Call it on the writer, once any checkpoint has been loaded."""
        # Back at step 0 after saving later ones: the object is being reused for a fresh run.
        run = None if step == 0 < self.last_step else self.run
        self._refuse_another_runs_folder(run)
        self.folder.probe()
        self.folder.check_lease()
        self.run = run or self._new_run()
        self.generation = max(self.generation, self.folder.highest_generation()) + 1
        self.last_step = step
        self._revision = 0
        self._clock_started = self._now()

    def due_by_step(self, step: int) -> bool:
        # "Has passed a multiple", since with several optimizers the step can jump over one.
        return self.every_n_steps is not None and step // self.every_n_steps > self.last_step // self.every_n_steps

    def due_by_time(self) -> bool:
        if self.interval_s is None or self._clock_started is None:
            return False
        return self._now() - self._clock_started >= self.interval_s

    def mark_saved(self, step: int) -> None:
        """Call it on every replica before the checkpoint is dumped, so that the checkpoint records it."""
        self._revision = self._revision + 1 if step == self.last_step else 0
        self.last_step = step
        self._clock_started = self._now()

    def write(self, checkpoint: dict[str, Any], step: int, prune: bool = True) -> Path | str:
        """Returns when the file is durable. One background thread may call it.

        With `prune=False` it deletes nothing, and any number of replicas may write the same step at once.
        """
        # Training may have moved on since the dump, so what the checkpoint says of itself comes first.
        state = checkpoint.get("callbacks", {}).get(self.state_key)
        if state is None or (state["run"], state["last_step"]) != (self.run, step):
            state = self.state_dict()
        if state["run"] is None:
            raise SnapshotError("Cannot write a snapshot before the run has begun.")
        return self.folder.write(
            checkpoint,
            run=state["run"],
            generation=state["generation"],
            step=step,
            revision=state.get("revision", 0),
            keep=self.keep if prune else None,
        )

    def name_parts(self, token: str) -> str:
        """Of the snapshot that has just been marked, for a sharded model. `token` is 16 digits that no other has."""
        return folder_name(Label(self.last_step, self.generation, self._revision, 0, self.run or ""), token)

    def write_part(self, name: str, checkpoint: dict[str, Any], index: int, workers: int) -> None:
        if not index:
            self.folder.make_room(name, workers)
        self.folder.write_part(name, checkpoint, index, workers)

    def publish_parts(self, name: str, workers: int) -> Path | str:
        return self.folder.publish_parts(name, workers, self.keep)

    def _refuse_another_runs_folder(self, run: str | None) -> None:
        if not (others := self.folder.latest_of_each_run(besides=run)):
            return
        other, this = others[0], "is a fresh run" if run is None else f"is run {run}"
        if len(runs := self.folder.latest_of_each_run()) > 1:
            listed = "".join(f"\n  run {entry.run}, files *-run-{entry.run}-*, newest {entry.path}" for entry in runs)
            raise SnapshotError(
                f"{self.folder.path} holds snapshots of {len(runs)} runs, and this {this}. Move the files of all runs "
                "but one out of the folder, and resume from the newest that is left. Or give Snapshot another folder, "
                f"and pass one run's newest file as ckpt_path.{listed}"
            )
        raise SnapshotError(
            f"{self.folder.path} holds snapshots of run {other.run} (up to step {other.step}), and this {this}. "
            f"To resume, pass ckpt_path=latest_snapshot({str(self.folder.path)!r}) to fit. "
            "Otherwise choose another folder, or move those files away."
        )

    def _now(self) -> float:
        return time.monotonic()

    def _new_run(self) -> str:
        return secrets.token_hex(4)  # not `random`, which the user has seeded
