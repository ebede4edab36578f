"""The likely cause of a difference, in words, from when it appeared and from what the run logged."""

from lightning_ft.rehearsal.comparison import Difference
from lightning_ft.rehearsal.runs import Run

DIVERGED = (
    "the replicas diverge from each other. Look for code that changes weights or learning rates on some ranks only, "
    "from a replica's own batch, or from state that a replacement lacks."
)
_KEEP_IT = "Keep such state in a buffer or an attribute of the module, or in a callback's state_dict."


def without_faults(difference: Difference) -> str:
    cause = "the program differs from run to run even with no fault."
    if difference.count == 0:
        return f"{cause} It starts from other weights each time: call seed_everything before the model is built."
    return (
        f"{cause} Look for a generator that is not seeded, a use of the clock or of the order of a set or a folder, "
        "and for nondeterministic kernels: call seed_everything, and pass Trainer(deterministic=True)."
    )


def logged_by(run: Run) -> str | None:
    """Why the run itself does not claim the same bits."""
    for event in run.logged("inexact"):
        return f"at step {event.step} the run logged that it is no longer bit-exact: {event.cause}"
    for event in run.logged("policy"):
        if event.exact is False:
            return f"the run logged that its {event.policy} policy does not promise the same bits: {event.cause}"
    return None


def of_the_kills(run: Run, difference: Difference) -> str:
    """For a program that repeats itself without faults, and a difference that follows a kill."""
    if logged := logged_by(run):
        return logged
    kill = [kill for kill in run.kills if difference.follows(kill)][-1]
    victim = f"the {kill.role} ({run.name_of(kill.slot)}, killed at step {kill.global_step})"
    healed = next(iter(run.of_replacement(kill)), None)
    if healed is not None and healed.count == difference.count and difference.slots == [kill.slot]:
        return (
            f"the heal did not give the replacement of {victim} this tensor. Look for a checkpoint hook or a "
            "load_state_dict that drops or changes it, and for set-up hooks that change it again."
        )
    if healed is None or difference.count <= healed.count:
        when = "in the step of the kill" if difference.count == kill.count + 1 else "between the kill and the heal"
        return (
            f"it appears {when} of {victim}, when a survivor computed that replica's batch. The step depends on "
            f"something besides the batch and the model, such as a global variable or its own generator. {_KEEP_IT}"
        )
    if difference.count == kill.count + 1:
        return (
            f"it appears in the step of the kill of {victim}, which was done again after the heal. The step depends on "
            f"state that is neither rewound nor healed, such as a global variable or its own generator. {_KEEP_IT}"
        )
    return (
        f"it appears after the heal, at step {healed.global_step}, of the replacement of {victim}. That lacks some "
        f"state of its predecessor, such as a global variable, its own generator or a dataset's position. {_KEEP_IT}"
    )
