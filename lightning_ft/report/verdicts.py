"""Whether a run has kept its bits. Where the logs leave a doubt, the answer is the less favourable one."""

from lightning_ft.report.model import Launch, Verdict
from lightning_ft.report.reader import Event


def own_verdict(events: list[Event]) -> Verdict | None:
    """Of one launch. Nothing undoes a loss of exactness, and a "yes" holds only for the steps before it."""
    for event in events:
        if event.event == "inexact":
            return Verdict(False, event.cause, event.step)
    verdicts = [event for event in events if event.event == "verdict" and event.exact is not None]
    for event in verdicts:
        if not event.exact:
            return Verdict(False, event.cause, event.since)
    if not verdicts:
        return None
    last = verdicts[-1]
    went_on = any(e.time > last.time and (e.step > last.step or e.event == "generation") for e in events)
    return None if went_on else Verdict(True)


def starts_afresh(events: list[Event]) -> bool:
    """A machine with no checkpoint may have joined others that had one, so the first leader's file has to be here."""
    resumes = [event.resumes for event in events if event.event == "launch"]
    return set(resumes) == {False} and any(event.event == "init_sync" for event in events)


def carry_over(launches: list[Launch]) -> None:
    """Lowers each verdict to what the launches before it allow. They are given oldest first."""
    fits = [launch for launch in launches if launch.is_fit]
    in_doubt: set[int] = set()
    for number, launch in enumerate(fits):
        for earlier in _continued_by(launch, fits[:number]):
            if earlier.verdict and not earlier.verdict.exact:
                launch.verdict = earlier.verdict
                break
            if id(earlier) in in_doubt or _trained_without_a_claim(earlier):
                in_doubt.add(id(launch))
        if id(launch) in in_doubt and launch.verdict and launch.verdict.exact:
            launch.verdict = None


def _continued_by(launch: Launch, earlier: list[Launch]) -> list[Launch]:
    """A folder may hold several runs. A snapshot's name tells which is resumed; without one, it may be any."""
    if launch.starts_afresh:
        return []
    names = {_name(path) for path in launch.checkpoints}
    writers = [each for each in earlier if names & {_name(snapshot.path or "") for snapshot in each.snapshots}]
    return writers or earlier


def _trained_without_a_claim(launch: Launch) -> bool:
    """One that was cut off while it claimed exactness would have logged the end of that at once."""
    has_trained = launch.step > 0 or bool(launch.snapshots) or launch.policy is not None
    return launch.verdict is None and has_trained and not (launch.policy and launch.policy.exact)


def _name(path: str) -> str:
    return path.rpartition("/")[2]
