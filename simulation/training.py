"""Stands in for the Lightning loop. It makes the rounds that `lightning_ft.plugin` makes, for the same reasons."""

import functools
import operator
from typing import Any, NamedTuple

from lightning_ft.engine.member import Abandoned, Flag, Member
from lightning_ft.errors import QuorumTimeout, SnapshotError, UnrelatedFailure
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.messages import Failed, Leaving, Started
from lightning_ft.membership.records import Start
from simulation.oracle import Model
from simulation.replicas import Replica
from simulation.scenario import Point

RUN = "simulated"
_SETUP = b"notes"
_KEPT_SNAPSHOTS = 2


class _Saving(NamedTuple):
    """What all members know alike about snapshots."""

    generation: int = 0
    last_step: int = 0
    revision: int = 0
    unconfirmed: bool = False


class _Stopped(BaseException):
    pass


class _Left(BaseException):
    pass


class _JoinedAtTheEnd(BaseException):
    pass


class _PassThrough:
    """A codec for messages that nobody changes."""

    dumps = loads = staticmethod(lambda message: message)


class Training:
    def __init__(self, replica: Replica, config: ReplicaConfig) -> None:
        self._replica = replica
        self._config = config
        self._site, self._world = replica.site, replica.site.world
        self._every = self._world.scenario.snapshot_every
        link: Any = replica.link
        connect: Any = replica.connect
        codec: Any = _PassThrough
        self._member = Member(config.replica_id, link, connect, codec, healed=config.setup is None)
        self._member.own_flags = self._own_flags
        self._model = Model()
        self._saving = _Saving()
        self._is_writing = self._has_written = self._has_started = False

    def main(self) -> None:
        try:
            self._run()
        except (QuorumTimeout, UnrelatedFailure, FileNotFoundError) as error:
            summary = f"{type(error).__name__}: {error}"
            origin = "loading" if isinstance(error, FileNotFoundError) else None
            self._replica.link.send(Failed(summary, summary, origin, None, False))
            self._replica.end(1)
        else:
            self._replica.end(1, by_accident=False)

    def _run(self) -> None:
        member, stopped = self._member, False
        try:
            (self._evaluate if self._site.call else self._fit)()
            member.gather("the end of the run", lambda: None)
        except _JoinedAtTheEnd:
            pass
        except _Stopped:
            stopped = True
            self._world.oracle.stops(self._replica, self._model)
        except Abandoned:
            stopped = True
            if not (self._every and self._has_started):
                self._replica.link.send(Leaving("it could not save the last step"))
                return
            self._finish_writing()
            self._mark_saved()
            self._write(self._checkpoint(), keep=None)
            self._world.oracle.abandons(self._replica)
        except _Left:
            self._replica.link.send(Leaving("left on SIGTERM"))
            return
        self._world.faults.passes(Point.FINISHING)
        try:
            member.linger(stopped=stopped, result=self._model.to_bytes, heal=lambda: self._hand_over(over=True))
        except Abandoned:
            raise UnrelatedFailure("abandoned") from None

    def _fit(self) -> None:
        if self._member.healed:
            self._found()
        else:
            self._world.fetch_setup(self._config.setup, self._site)
            self._admit()
        self._has_started, self._replica.vitals.step = True, self._model.step
        start = Start(self._model.step, RUN if self._every else None, self._saving.generation)
        self._replica.link.send(Started(start, _SETUP))
        while not self._model.is_final:
            self._cross_boundary()
            self._step()
        if self._every:
            self._snapshot(wait=True)

    def _evaluate(self) -> None:
        member = self._member

        def own_shards() -> list[int]:
            self._world.faults.passes(Point.COMPUTING)
            self._world.kernel.sleep(self._world.scenario.step_s)
            return member.view.shards_of(member.replica_id.slot)

        member.gather("the pre-barrier", lambda: None)
        self._replica.link.send(Started(Start(0), _SETUP))
        shares = member.gather("the evaluation", own_shards).values()
        self._world.oracle.evaluates(self._replica, sorted(shard for share in shares for shard in share))

    def _found(self) -> None:
        member, restart, disk = self._member, self._config.restart, self._site.disk
        member.gather("the pre-barrier", lambda: None)
        if path := (restart and restart.checkpoint) or self._site.ckpt_path:
            if path not in disk.files.contents:
                raise FileNotFoundError(path)
            self._model, self._saving = disk.files.contents[path]["model"], disk.files.contents[path]["saving"]
        # As `init_sync` does. Two disks can hold different attempts at one step under one name.
        self._model = max(member.gather("the initial sync", lambda: (member.leads, self._model)).values())[1]

        def next_generation() -> int:
            return max(self._saving.generation, disk.highest_generation()) + 1 if member.leads else 0

        self._saving = _Saving(max(member.gather("the folder's check", next_generation).values()), self._model.step)
        self._world.oracle.founds(self._replica, self._model)

    def _step(self) -> None:
        member, world, model, banked = self._member, self._world, self._model, []

        def compute(shard: int) -> None:
            replica, vitals = self._replica, self._replica.vitals
            vitals.batch, vitals.shard, vitals.progress = model.step, shard, vitals.progress + 1
            world.faults.passes(Point.COMPUTING)
            replica.is_stalled, stall_s, replica.stall_s = replica.stall_s > 0, replica.stall_s, 0.0
            share = 1 if shard == member.replica_id.slot else 0.2
            world.kernel.sleep(stall_s + share * world.scenario.step_s * (0.7 + 0.3 * world.kernel.rng.random()))
            replica.is_stalled = False
            banked.append((shard, model.step))

        def attempt() -> tuple[int, dict[int, Any]]:
            for shard in member.view.shards_of(member.replica_id.slot):
                if (shard, model.step) not in banked:
                    compute(shard)
            is_last = world.kernel.now >= world.scenario.train_until
            return member.view.number, member.exchange(f"step {model.step}", (tuple(banked), is_last))

        compute(member.replica_id.slot)
        view, offers = member.commit(f"the agreement on step {model.step}", attempt)
        batches = sorted(batch for batches, _ in offers.values() for batch in batches)
        # With the view in it, sums from different attempts differ, as they do under native reduction.
        digest = hash((model.digest, view, *batches))
        self._model = Model(model.step + 1, digest, any(is_last for _, is_last in offers.values()))
        self._replica.vitals.has_committed, self._replica.vitals.step = True, self._model.step
        world.oracle.commits(self._replica, model, self._model, batches)
        world.faults.passes(Point.COMMITTED)

    def _cross_boundary(self) -> None:
        member = self._member
        while True:
            flags = functools.reduce(operator.or_, set(member.flags.values()))
            leaving = [slot for slot, flag in member.flags.items() if flag and Flag.LEAVE in flag]
            staying = len(member.flags) - len(leaving)
            is_current = self._saving.last_step == self._model.step
            if Flag.STOP in flags or not staying:
                if self._every and (self._saving.unconfirmed or not is_current):
                    self._snapshot(wait=True)
                raise _Stopped
            too_few = staying < self._config.settings.min_replicas
            if self._every and (self._is_due(self._every, flags) or (leaving and too_few and not is_current)):
                self._snapshot(wait=False)
            elif member.replica_id.slot in leaving:
                self._finish_writing()
                raise _Left
            elif leaving or too_few or Flag.ADMIT in flags:
                self._admit()
            else:
                return

    def _own_flags(self) -> Flag:
        saving = Flag.SAVING if self._is_writing else Flag.SAVED if self._has_written else Flag.NONE
        return saving | Flag.LEAVE if self._replica.asked_to_leave else saving

    # Healing

    def _admit(self) -> None:
        self._member.gather("the admission of joiners", lambda: self._hand_over(over=False), admitting=True)

    def _hand_over(self, *, over: bool) -> None:
        member, view = self._member, self._member.view
        if not view.joiners:
            return
        joins = member.replica_id.slot in view.joiners
        own = (self._model, self._saving, over) if member.leads else None
        state = member.exchange("the state for the joiners", own)[view.leader]
        if state is None:
            raise RuntimeError(f"Replica {view.leader} leads, and has offered no state.")
        model, saving, over = state
        if joins:
            # Tensors arrive in place, so a broken transfer leaves a mixture.
            self._model, self._saving = model._replace(digest=~model.digest), saving
        self._world.faults.passes(Point.TRANSFER)
        member.exchange("the digest of the state", None)
        if joins:
            self._model = model
            member.mark_healed()
            self._world.oracle.holds(self._replica, model)
            self._world.faults.passes(Point.HEALED)
            if over:
                raise _JoinedAtTheEnd

    # Snapshots

    def _is_due(self, every: int, flags: Flag) -> bool:
        if self._saving.unconfirmed and Flag.SAVED in flags:
            self._saving = self._saving._replace(unconfirmed=False)
        writer_was_lost = self._saving.unconfirmed and Flag.SAVING not in flags
        return writer_was_lost or self._model.step // every > self._saving.last_step // every

    def _mark_saved(self) -> None:
        saving, step = self._saving, self._model.step
        self._saving = saving._replace(last_step=step, revision=(saving.revision + 1) * (step == saving.last_step))

    def _checkpoint(self) -> dict[str, Any]:
        return {"model": self._model, "saving": self._saving}

    def _snapshot(self, *, wait: bool) -> None:
        self._mark_saved()
        checkpoint = self._checkpoint()

        def write() -> None:
            self._write(checkpoint, keep=_KEPT_SNAPSHOTS)
            self._is_writing, self._has_written = False, True
            self._world.kernel.wake(self._replica.threads[0])

        def start_writing() -> None:
            self._finish_writing()
            self._world.oracle.starts_snapshot(self._replica)
            self._is_writing = True
            self._world.kernel.spawn(self._replica, write)
            if wait:
                self._finish_writing()

        self._member.leader_does(f"the snapshot of step {self._model.step}", start_writing)
        self._saving = self._saving._replace(unconfirmed=not wait)

    def _finish_writing(self) -> None:
        while self._is_writing:
            self._world.kernel.wait(1.0)

    def _write(self, checkpoint: dict[str, Any], keep: int | None) -> None:
        generation, step, revision, _ = checkpoint["saving"]
        try:
            self._site.disk.write(checkpoint, run=RUN, generation=generation, step=step, revision=revision, keep=keep)
        except SnapshotError as error:
            self._world.kernel.note(str(error))
