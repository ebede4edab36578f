"""A replica's side of the protocol: numbered rounds that end alike on every survivor.

A round ends with an all-gather. Whoever completes it knows that everyone has contributed, so members are never more
than one round apart. After a fault, the first thing that the new view does is compare round counts: those behind get
the outcome from those ahead, and if nobody completed the round it is attempted again.

Members may learn of a new view at different points of the program. So whatever they must do alike has to depend on
the outcomes of rounds alone, never on `view`.

Within a *phase*, members may also make plain transfers, which fail at different calls on different members, or not at
all. One that cannot finish the phase breaks the group and says so when the round counts are compared. From then on no
member completes another round of that phase: each raises `PhaseLost`, and they meet in the first round after it.

Where a replica has several workers, each is a member. Siblings make such transfers in every phase.
"""

import functools
import itertools
import operator
import signal
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from enum import IntFlag
from typing import Any, NamedTuple, NoReturn, TypeVar

from lightning_ft.codec import Codec
from lightning_ft.engine.exits import Abandoned, Left, PhaseLost
from lightning_ft.errors import CollectiveMismatch, QuorumTimeout
from lightning_ft.ipc.config import ReplicaConfig
from lightning_ft.ipc.link import Link
from lightning_ft.ipc.messages import Abandon, Claim, Done, Granted, Leaving, Result, SendResult, Started
from lightning_ft.membership.records import Saved
from lightning_ft.membership.replicas import any_is_broken, in_whole_replicas, name_of
from lightning_ft.membership.views import Patience, Report, View
from lightning_ft.transport.channel import Channel, GroupBroken
from lightning_ft.transport.group import Group
from lightning_ft.transport.headers import describe_header

T = TypeVar("T")
Connect = Callable[[View], Group]
"""Makes this replica's end of a view's process group."""

_MOST_FRUITLESS_VIEWS = 20


class Flag(IntFlag):
    """What a member asks the others to do at the next step boundary. Flags ride on every round."""

    NONE = 0
    ADMIT = 1
    LEAVE = 2
    STOP = 4
    SNAPSHOT = 8
    SAVING = 16
    """Not a request: this member is writing the last snapshot."""
    SAVED = 32
    """Not a request: this member has written the last snapshot."""
    SIGHUP = 64
    SIGUSR1 = 128
    SIGUSR2 = 256
    UNSAVED = 512
    """Not a request: this member has failed to write the last snapshot."""
    HEIRS = 1024
    """Not a request: a replacement is on its way."""
    WRITTEN = 2048
    """Not a request: this member has written all the checkpoints that were left to it in the background."""


_SIGNAL_FLAGS: dict[int, Flag] = {
    signal.SIGHUP: Flag.SIGHUP,
    signal.SIGUSR1: Flag.SIGUSR1,
    signal.SIGUSR2: Flag.SIGUSR2,
}


class _Held(NamedTuple):
    """The product of a `commit`'s work, and the view that produced it."""

    view: int
    product: Any


class Member:
    """This replica as one of a view: it makes rounds with the others, and moves on to the next view if one breaks."""

    def __init__(
        self, config: ReplicaConfig, size: int, link: Link, connect: Connect, codec: Codec, workers: int = 1
    ) -> None:
        self.id = config.id
        self.slot = config.id.slot
        self.size = size
        """The number of slots, and of shards."""
        self.workers = workers
        """How many slots make a replica."""
        self.vitals = link.vitals
        self.codec = codec
        self.flags: dict[int, Flag] = {}
        """By slot, from everyone who took part in the last round."""
        self.own_flags: Callable[[], Flag] = lambda: Flag.NONE
        self.on_view: Callable[[], None] = lambda: None
        self.before_round: Callable[[], None] = lambda: None
        self.after_round: Callable[[], None] = lambda: None
        self.patience: Callable[[], Patience] = lambda: "none"
        self.in_phase = self.needs_everyone = False
        self.phase_is_lost = False
        """Go by this, and not by the exception, which a library may have swallowed or wrapped."""
        self.abandonment: Abandon | None = None
        """The supervisor's request, until it is answered."""
        self.is_on_its_own = False
        """Whether it has begun to save for a run that is ending. Nobody answers it any more."""
        self._link = link
        self._connect = connect
        self._view: View | None = None
        self._group: Group | None = None
        self._group_lock = threading.Lock()
        self._started: tuple[Group, Callable[[], None]] | None = None
        self._intact = False
        self.rounds = 0
        self._last_outcome: dict[int, bytes] = {}
        self._view_of_last_round = -1
        self._held: _Held | None = None
        self._fruitless_views = 0
        self.last_error = ""
        self.result: Callable[[], Iterable[bytes]] = tuple
        self._is_done = False
        self.healed = link.vitals.holds_state = config.setup is None
        link.on_interrupt = self._interrupt_if_over

    @property
    def view(self) -> View:
        if self._view is None:
            raise RuntimeError("This replica has not been given a view yet.")
        return self._view

    @property
    def leads(self) -> bool:
        return self._view is not None and self._view.leader == self.slot

    @property
    def live(self) -> list[int]:
        """The last round's members, on which all agree, unlike on the view."""
        return list(self.flags)

    @property
    def name(self) -> str:
        return name_of(self.slot, self.workers)

    def is_twin(self, slot: int) -> bool:
        """Whether that slot holds the same part of the model. It may be this one."""
        return slot % self.workers == self.slot % self.workers

    @property
    def sees_broken_replica(self) -> bool:
        """As of the last round."""
        return any_is_broken(self.flags, self.workers)

    def leave_if_broken(self) -> None:
        """After a round, where its siblings are needed and cannot be waited for."""
        if self.slot not in in_whole_replicas(self.flags, self.workers):
            raise Left("another worker of its replica was lost where that cannot be waited for")

    @property
    def is_in_line(self) -> bool:
        """Whether it made the last round in this view. If not, no member gets an answer here before the next round."""
        return self._intact and self._view_of_last_round == self.view.number

    @property
    def is_stopping(self) -> bool:
        """As of the last round, and so alike on all members."""
        return any(Flag.STOP in flags for flags in self.flags.values())

    @property
    def signals(self) -> list[int]:
        """Those for which some member of the last round has asked that the program's handler run."""
        raised = functools.reduce(operator.or_, map(int, self.flags.values()), 0)
        return [signum for signum, flag in _SIGNAL_FLAGS.items() if raised & flag.value]

    @property
    def waited_s(self) -> float:
        """For peers and for views, in all."""
        return self._link.waited_s

    def mark_healed(self) -> None:
        self.healed = self.vitals.holds_state = True

    def begin_phase(self, *, needs_everyone: bool) -> None:
        """With `needs_everyone`, any change of the view loses it. End it only after a round, or once it is lost."""
        self.in_phase, self.needs_everyone = True, needs_everyone

    def end_phase(self) -> None:
        self.in_phase = self.needs_everyone = False

    def need_everyone(self) -> None:
        self.needs_everyone = self.vitals.needs_everyone = True
        self._check_phase()

    def spare_lost_work(self) -> None:
        """Before work that the end of the view has made vain already. The phase's next round would lose it."""
        if self._is_fragile and self._link.interrupted_view == self.view.number:
            self.lose_phase("the view has ended")

    def lose_phase(self, reason: str) -> NoReturn:
        self.phase_is_lost = True
        self._give_up_group(GroupBroken(reason))
        raise PhaseLost

    def transfer(self, work: Callable[[Channel], T]) -> T:
        """Uses the process group outside any round, in a phase that any change of the view loses."""
        self._check_phase()
        try:
            return self.run(work)
        except GroupBroken as error:
            reason = str(error)
        self.lose_phase(reason)

    def try_transfer(self, work: Callable[[Channel], T]) -> T | None:
        """The same where nothing can be done again. After one has failed, so do all until the next round."""
        try:
            return self.run(work) if self.is_in_line else None
        except GroupBroken as error:
            self._give_up_group(error)
            return None

    def gather(self, purpose: str, contribute: Callable[[], T], *, admitting: bool = False) -> dict[int, T]:
        """One round: every live member's contribution, by slot.

        `contribute` is called again for each view in which the round is attempted, and may use `run` and `exchange`.
        With `admitting`, the round begins with a new view, into which waiting joiners are taken.
        """
        if admitting:
            self._intact = False
        self._check_phase()
        while True:
            try:
                outcome = None if self._intact else self._regroup(admitting)
                if outcome is None:
                    if self.in_phase and self.phase_is_lost:
                        raise PhaseLost
                    contribution = contribute()
                    self.before_round()
                    outcome = self._all_gather(purpose, contribution)
                    self.phase_is_lost, self._view_of_last_round = False, self.view.number
                break
            except GroupBroken as error:
                self._give_up_group(error)
        self.rounds += 1
        self._last_outcome = outcome
        self._fruitless_views = 0
        self.flags, contributions = self._open(purpose, outcome)
        self.after_round()
        return contributions

    def commit(self, purpose: str, work: Callable[[], T]) -> T:
        """Runs `work` until all live members hold its product from the same view, and returns that product."""

        def hold() -> None:
            if self._held is None:
                self._held = _Held(self.view.number, work())

        self.gather(purpose, hold)
        held, self._held = self._held, None
        if held is None:
            raise RuntimeError(f"A peer committed {purpose} without this replica's agreement.")
        return held.product

    def leader_does(self, purpose: str, action: Callable[[], object]) -> None:
        """Returns once a leader has done it. If it is lost first, the next one does it (perhaps again)."""
        done = False

        def attempt() -> None:
            nonlocal done
            if self.leads and not done:
                action()
                done = True

        self.gather(purpose, attempt)

    def ask_leader(self, purpose: str, answer: Callable[[], T]) -> T:
        answers = self.gather(purpose, lambda: [answer()] if self.leads else [])
        return next(value for values in answers.values() for value in values)

    def exchange(self, purpose: str, contribution: T) -> dict[int, T]:
        """An all-gather within one attempt at a round. It raises `GroupBroken` if the view ends."""
        return self._open(purpose, self._all_gather(purpose, contribution))[1]

    def exchange_within(self, view: View, purpose: str, channel: Channel, contribution: T) -> dict[int, T]:
        """The same, for work that has been given the channel of `view`."""
        messages = channel.all_gather(self.codec.dumps((purpose, 0, contribution)))
        return self._open(purpose, dict(zip(view.slots, messages, strict=True)))[1]

    def run(self, work: Callable[[Channel], T]) -> T:
        """Uses the view's process group within one attempt at a round. It raises `GroupBroken` if the view ends."""
        self.settle()
        with self._link.waiting():
            return self._current_group.run(work)

    def start(self, work: Callable[[Channel], None], hurry: Callable[[], None]) -> None:
        """Leaves `work` to run beside this thread. `hurry` is called when the group is needed for anything else."""
        self.settle()
        self._started = self._current_group, hurry
        self._current_group.start(work)

    def settle(self) -> None:
        """Waits for the end of what was started. If the view has ended, the group's next use says so."""
        started, self._started = self._started, None
        if started is not None:
            started[1]()
            with self._link.waiting(), suppress(GroupBroken):
                started[0].finish()

    def tell_supervisor(self, message: Started | Leaving | Saved) -> None:
        self._link.send(message)

    def claim(self, key: str, step: int) -> bool:
        self._link.send(Claim(key, step))
        return self._await(Granted).granted

    def linger(self, *, stopped: bool, heal: Callable[[], object]) -> None:
        """Stays until the supervisor ends the process: a peer may be a round behind, or die with the result.

        `heal` hands the final state to the view's joiners, whose machines have no other way to the result.
        """
        self._is_done = True
        self._link.send(Done(stopped))
        while True:
            if self._intact and self._link.interrupted_view < self.view.number:
                self._receive()
            else:
                try:
                    self._regroup(admitting=not stopped)
                    if self.view.joiners:
                        heal()
                except GroupBroken as error:
                    self._give_up_group(error)

    def await_the_end(self) -> None:
        """Outside any view. The supervisor ends the process, and may first ask for its state."""
        self._give_up_group(GroupBroken("this replica takes no more part"))
        while True:
            self._receive()

    @property
    def _current_group(self) -> Group:
        if self._group is None:
            raise RuntimeError("This replica has not been given a view yet.")
        return self._group

    @property
    def _is_fragile(self) -> bool:
        """Whether a change of the view loses the phase under way."""
        return self.needs_everyone or (self.in_phase and self.workers > 1)

    def _check_phase(self) -> None:
        if self.in_phase and self.phase_is_lost:
            raise PhaseLost
        if self.needs_everyone and min(len(self.flags), len(self.view.members)) < self.size:
            self.lose_phase("a replica is missing")
        is_sharded_phase = self.in_phase and self.workers > 1
        if is_sharded_phase and (self.sees_broken_replica or not self.is_in_line):
            self.lose_phase("a worker may be missing")

    def _regroup(self, admitting: bool) -> dict[int, bytes] | None:
        """Moves to the next view. Returns the outcome of the current round if a peer has completed it."""
        previous = self._view
        patience = self.patience() if admitting and not self._is_done else "none"
        self._link.send(Report(previous.number if previous else -1, self.healed, self.rounds, admitting, patience))
        view = self._await(View)
        self._count_view(previous, view)
        group = self._connect(view)
        with self._group_lock:
            old_group, self._group, self._view = self._group, group, view
        self._interrupt_if_over()
        if old_group is not None:
            old_group.close()
        self.on_view()
        outcome = self._compare_rounds()
        self._intact = True
        return outcome

    def _compare_rounds(self) -> dict[int, bytes] | None:
        held = self._held and self._held.view
        own = (self.rounds, held, self.phase_is_lost or self._is_fragile) if self.healed else None
        progress = {slot: s for slot, s in self.exchange("a new view", own).items() if s is not None}
        furthest = max(rounds for rounds, _, _ in progress.values())
        if not self.healed:
            self.rounds = furthest
        # One that is behind first gets its outcome, which may close its phase: then it is the next that is lost.
        self.phase_is_lost = any(is_lost for rounds, _, is_lost in progress.values() if rounds == furthest)
        if all(rounds == furthest for rounds, _, _ in progress.values()):
            # A lost member may have committed only if all of these hold the same product; then they must, too.
            if len({held for _, held, _ in progress.values()}) > 1:
                self._held = None
            self.phase_is_lost &= self._held is None
            return None
        if self.rounds == furthest:
            self._held = (
                None  # Work among siblings or twins needs no word from those behind, so some may have ended it.
            )
        source = min(slot for slot, (rounds, _, _) in progress.items() if rounds == furthest)
        outcomes = self.exchange("the last round", self._last_outcome if source == self.slot else None)
        return outcomes[source] if self.rounds < furthest else None

    def _all_gather(self, purpose: str, contribution: object) -> dict[int, bytes]:
        message = self.codec.dumps((purpose, int(self._current_flags()), contribution))
        return dict(zip(self.view.slots, self.run(lambda channel: channel.all_gather(message)), strict=True))

    def _open(self, purpose: str, outcome: dict[int, bytes]) -> tuple[dict[int, Flag], dict[int, Any]]:
        flags, contributions = {}, {}
        for slot, message in outcome.items():
            if isinstance(message, bytes) and (call := describe_header(message)):
                their_purpose, flag = f"torch.distributed's {call}", 0
            else:
                their_purpose, flag, contributions[slot] = self.codec.loads(message)
            flags[slot] = Flag(flag)
            if their_purpose != purpose:
                raise CollectiveMismatch(
                    f"Replica {self.slot} is at {purpose}, but replica {slot} is at {their_purpose}. Every "
                    "replica has to make the same collective calls in the same order, and stop at the same step: "
                    "look for code that depends on the rank or on a replica's own data."
                )
        return flags, contributions

    def _current_flags(self) -> Flag:
        vitals = self.vitals
        admit = Flag.ADMIT if vitals.joiners_waiting else Flag.NONE
        flags = self.own_flags() | admit | (Flag.STOP if vitals.stop else Flag.NONE)
        if vitals.asked_to_leave:
            flags |= Flag.LEAVE | (Flag.HEIRS if vitals.heirs_coming else Flag.NONE)
        for signum in self._link.signals - self._link.ends:
            flags |= _SIGNAL_FLAGS[signum]
        return flags

    def _give_up_group(self, error: GroupBroken) -> None:
        self._intact = False
        self.last_error = str(error)
        if self._group is not None:
            self._group.interrupt(str(error))

    def _interrupt_if_over(self) -> None:
        with self._group_lock:
            if self._group and self._view and self._view.number <= self._link.interrupted_view:
                self._group.interrupt("the view has ended")

    def _count_view(self, previous: View | None, view: View) -> None:
        self._fruitless_views = self._fruitless_views + 1 if previous and previous.members == view.members else 0
        if self._fruitless_views > _MOST_FRUITLESS_VIEWS:
            raise QuorumTimeout(
                f"Replicas {view.slots} are alive, but failed to talk to each other {_MOST_FRUITLESS_VIEWS} times in "
                f"a row. The last error: {self.last_error}\nMend its cause, and run the same command again."
            )

    def _receive(self) -> object:
        message = self._link.receive()
        if isinstance(message, Abandon):
            self.abandonment = message
            raise Abandoned
        if isinstance(message, SendResult):  # At once: the view that it waits for may never come.
            for part in itertools.chain(self.result(), [None]):
                self._link.send(Result(part, message.at_once))
        return message

    def _await(self, kind: type[T]) -> T:
        while not isinstance(message := self._receive(), kind):
            pass
        return message
