"""The words for a run that cannot go on."""

from collections.abc import Collection

from lightning_ft.membership.records import Ending, Machine
from lightning_ft.settings import Settings
from lightning_ft.transport.roll_call import describe_absence, format_ranks

_SEE_EVENTS = "See the event log, in ft_events, for the causes"


def missed_start(expected: Collection[int], present: Collection[Machine], settings: Settings) -> Ending | None:
    """None until a replica has waited as long as it may for one that has not come."""
    if not any(machine.overdue for machine in present):
        return None
    arrived = {slot for machine in present for slot in machine.present}
    if not (missing := set(expected) - arrived):
        return None
    hosts = [machine.host.name for machine in present if machine.present]
    message = describe_absence(missing, arrived, settings.start_timeout, hosts, settings.start_timeout_name)
    return start_overdue(message, settings)


def start_overdue(message: str, settings: Settings) -> Ending:
    return Ending("failed", message, "PreBarrierTimeout" if settings.pre_barrier else "QuorumTimeout")


def too_few(step: int, missing: Collection[int], settings: Settings, *, replaceable: bool) -> Ending:
    message = (
        f"Fewer than min_replicas={settings.min_replicas} are left at step {step}: replicas "
        f"[{format_ranks(missing)}] {'did not come back in time' if replaceable else 'are not replaced any more'} "
        f"(max_respawns={settings.max_respawns}, quorum_timeout={settings.quorum_timeout:g} s). {_SEE_EVENTS}."
    )
    return Ending("failed", message, "QuorumTimeout", resumable=True)


def nothing_to_resume_from(step: int) -> Ending:
    message = (
        f"Every replica was lost at step {step}, and the run has no Snapshot callback to resume from. "
        f"Add one. {_SEE_EVENTS}."
    )
    return Ending("failed", message, "ReplicaFailed")


def keeps_dying(furthest_step: int, settings: Settings) -> Ending:
    message = (
        f"Every replica was lost, and after max_respawns={settings.max_respawns} replacements the run has not "
        f"got past step {furthest_step}. {_SEE_EVENTS}; SIGKILL often means that the machine ran out of memory."
    )
    return Ending("failed", message, "ReplicaFailed", resumable=True)
