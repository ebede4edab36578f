"""A replica's life, from the start of its work to what it tells its supervisor at the end."""

from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from lightning_ft.engine.exits import Abandoned, JoinedAtTheEnd, Left, Stopped
from lightning_ft.engine.member import Member
from lightning_ft.engine.training import Training
from lightning_ft.ipc.messages import Leaving
from lightning_ft.membership.records import Saved


def take_part(member: Member, work: Callable[[], None], flush: Callable[[], None], training: Training | None) -> None:
    """Returns only if this replica leaves the run. Otherwise its supervisor ends it, after asking for the result."""
    try:
        stopped = _work(member, work)
        flush()
        member.linger(stopped=stopped, heal=training.healer.heal_at_the_end if training else lambda: None)
    except Left as reason:
        flush()
        member.tell_supervisor(Leaving(str(reason)))
        return
    except Abandoned:
        flush()
    stand_by(member, training)


def stand_by(member: Member, training: Training | None) -> NoReturn:
    """Once it has raised or been abandoned, this replica may still be the last that holds the state."""
    while True:
        if (request := member.abandonment) is not None:
            member.abandonment = None
            member.tell_supervisor(training.abandon(request) if training else Saved(-1))
        with suppress(Abandoned):
            member.await_the_end()


def _work(member: Member, work: Callable[[], None]) -> bool:
    """Returns whether the run was stopped."""
    try:
        work()
        member.gather("the end of the run", lambda: None)
    except JoinedAtTheEnd:
        pass
    except Stopped:
        return True
    return False
