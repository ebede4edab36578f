"""Why a run cannot go on, in words. It tells accidents, which a replacement cures, from bugs, which it does not."""

from collections import Counter
from collections.abc import Collection, Sequence

from lightning_ft.membership.records import Ending, Failure, Machine, State
from lightning_ft.membership.replicas import name_of
from lightning_ft.membership.views import Statuses
from lightning_ft.settings import Settings
from lightning_ft.transport.roll_call import describe_absence, format_ranks

_MOST_CRASHES = 3
_MOST_NAMED = 8
_SEE_EVENTS = "See the event log, in ft_events, for the causes"


def recurring_failure(failures: Sequence[Failure], workers: int = 1) -> Ending | None:
    firsts: dict[object, Failure] = {}
    crashes: Counter[object] = Counter()
    for failure in failures:
        if failure.fatal:
            message = f"{_name(failure.slot, workers)} raised:\n\n{failure.traceback}"
            return Ending("failed", message, failure.error, failure=failure.id)
        if failure.led and failure.origin and failure.is_past_training:
            finding = "The leader has raised after the last step, where its followers are past that hook"
            return _bug(finding, failure, workers)
        key = failure.location, failure.origin
        if failure.traceback is None:
            crashes[failure.location] += 1
            if crashes[failure.location] >= _MOST_CRASHES:
                message = (
                    f"{_MOST_CRASHES} {_kind(workers)} crashed or stalled at {failure.location}; the last: "
                    f"{failure.cause}. Check that batch and the code that handles it, or raise stall_timeout if it is "
                    "merely slow."
                )
                return Ending("failed", message, "ReplicaFailed")
        elif failure.origin and (first := firsts.setdefault(key, failure)) is not failure:
            return _bug(f"The same exception was raised twice at {failure.location}", first, workers)
    by_leaders = [failure for failure in failures if failure.led and failure.origin]
    for origin, count in Counter(failure.origin for failure in by_leaders).most_common(1):
        if count >= _MOST_CRASHES:
            first = next(failure for failure in by_leaders if failure.origin == origin)
            return _bug(f"The same exception was raised by {count} leaders, one soon after another", first, workers)
    return None


def common_failure(failures: Sequence[Failure], step: int, workers: int = 1, *, can_restart: bool) -> Ending | None:
    """An ordinary bug raises in every replica at once, each on its own shard, so no location fails twice."""
    recent = [failure for failure in failures if failure.traceback is not None and failure.location.step == step]
    origins = Counter(failure.origin for failure in recent if failure.origin)
    is_common = max(origins.values(), default=0) > 1
    if recent and workers > 1 and not (can_restart or is_common):
        lack = "the run has no Snapshot callback, or no working device, to start again with"
        return _bug(f"{loss_of_the_state(workers)} at step {step}, and {lack}", recent[0], workers)
    if recent and (not can_restart or is_common):
        return _bug(f"No replica got past step {step}", recent[0], workers)
    return None


def _bug(finding: str, failure: Failure, workers: int) -> Ending:
    verdict = f"{finding}, so replacing {_kind(workers)} will not help."
    return Ending("failed", f"{verdict} {_name(failure.slot, workers)}:\n\n{failure.traceback}", "ReplicaFailed")


def _name(slot: int, workers: int) -> str:
    return name_of(slot, workers).capitalize()


def _kind(workers: int) -> str:
    return "replicas" if workers == 1 else "workers"


def loss_of_the_state(workers: int) -> str:
    return "Every replica was lost" if workers == 1 else "Every worker that held one part of the model was lost"


def missed_start(
    expected: Collection[int], present: Collection[Machine], settings: Settings, workers: int = 1
) -> Ending | None:
    """None until a replica has waited as long as it may for one that has not come."""
    if not any(machine.overdue for machine in present):
        return None
    arrived = {slot for machine in present for slot in machine.present}
    if not (missing := set(expected) - arrived):
        return None
    hosts = [machine.host.name for machine in present if machine.present]
    message = describe_absence(missing, arrived, settings.start_timeout, hosts, settings.start_timeout_name)
    failing = [s for machine in present for s in machine.statuses if s.id.slot in missing and s.last_loss]
    return start_overdue(" ".join([message, *_describe_losses(failing, workers)[:_MOST_NAMED]]), settings)


def start_overdue(message: str, settings: Settings) -> Ending:
    return Ending("failed", message, "PreBarrierTimeout" if settings.pre_barrier else "QuorumTimeout")


def cannot_start(state: State, statuses: Statuses, settings: Settings) -> Ending:
    """Founders keep failing, and `initial_replicas` does not allow a start without them."""
    lost = [s for s in statuses if s.last_loss and not s.report and s.id.slot not in state.unclaimed]
    lines = _describe_unclaimed(state, settings) + _describe_losses(lost, state.spec.workers)
    kind = _kind(state.spec.workers)
    message = (
        f"The run cannot start, since it needs {state.needed} of its {state.spec.size} {kind} for that. "
        f"{' '.join(lines[:_MOST_NAMED])} Mend the cause, start a spare, or lower initial_replicas. {_SEE_EVENTS}."
    )
    return Ending("failed", message, "ReplicaFailed")


def snapshot_is_stranded(machine: Machine) -> Ending:
    message = (
        f"The newest snapshot, of step {machine.checkpoint[0]}, is on {machine.host.name}, where no replica starts "
        f"any more, and the spare has not found it. Copy it there, and start the job again. {_SEE_EVENTS}."
    )
    return Ending("failed", message, "ReplicaFailed")


def _describe_losses(statuses: Statuses, workers: int) -> list[str]:
    return [
        f"{_name(s.id.slot, workers)} has not come back. Its last loss: {s.last_loss.rstrip('.')}." for s in statuses
    ]


def _describe_unclaimed(state: State, settings: Settings) -> list[str]:
    return [
        f"{_name(slot, state.spec.workers)} on {last.host} is given up after max_respawns={settings.max_respawns}. "
        f"Its last loss: {last.cause.rstrip('.')}."
        for slot, last in sorted(state.unclaimed.items())
    ]


def too_few(
    step: int, missing: Collection[int], settings: Settings, workers: int = 1, *, replaceable: bool, all_: bool
) -> Ending:
    lack = "The run needs every rank" if all_ else f"Fewer than min_replicas={settings.min_replicas} are left"
    message = (
        f"{lack} at step {step}: {_kind(workers)} "
        f"[{format_ranks(missing)}] {'did not come back in time' if replaceable else 'are not replaced any more'} "
        f"(max_respawns={settings.max_respawns}, quorum_timeout={settings.quorum_timeout:g} s). {_SEE_EVENTS}."
    )
    return Ending("failed", message, "QuorumTimeout", resumable=True)


def nothing_to_resume_from(step: int, workers: int) -> Ending:
    problem = f"{loss_of_the_state(workers)} at step {step}, and the run has no Snapshot callback to resume from."
    message = f"{problem} Add one. {_SEE_EVENTS}."
    return Ending("failed", message, "ReplicaFailed")


def keeps_dying(state: State, furthest_step: int, settings: Settings) -> Ending:
    message = (
        f"{loss_of_the_state(state.spec.workers)}, and after max_respawns={settings.max_respawns} replacements the "
        f"run has not got past step {furthest_step}. {_SEE_EVENTS}; SIGKILL often means that the machine ran out of "
        "memory."
    )
    named = _describe_unclaimed(state, settings)[:_MOST_NAMED]
    return Ending("failed", " ".join([message, *named]), "ReplicaFailed", resumable=True)
