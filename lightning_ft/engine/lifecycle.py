"""A replica's life, from the start of its work to what it tells its supervisor at the end."""

from collections.abc import Callable

from lightning_ft.engine.exits import Abandoned, JoinedAtTheEnd, Left, Stopped
from lightning_ft.engine.member import Member
from lightning_ft.engine.training import Training
from lightning_ft.ipc.messages import Leaving


def take_part(member: Member, work: Callable[[], None], flush: Callable[[], None], training: Training | None) -> None:
    """Returns only if this replica leaves the run. Otherwise its supervisor ends it, after asking for the result."""
    stopped = False
    try:
        work()
        member.gather("the end of the run", lambda: None)
    except JoinedAtTheEnd:
        pass
    except Stopped:
        stopped = True
    except Abandoned:
        if training is None or not training.abandon():
            member.tell_supervisor(Leaving("it could not save the last step"))  # Another may be able to.
            return
        stopped = True
    except Left as reason:
        flush()
        member.tell_supervisor(Leaving(str(reason)))
        return
    flush()
    member.linger(stopped=stopped, heal=training.healer.heal_at_the_end if training else lambda: None)
