"""The ways out of a training loop. None is an `Exception`, so that they pass through the user's handlers."""


class Stopped(BaseException):
    """The whole run stops here, with a snapshot of this step if it keeps any."""


class CutShort(BaseException):
    """All members have learnt, within a validation, that the run is stopping. They take it back, and stop there."""


class Left(BaseException):
    """This replica goes, and the others carry on."""


class JoinedAtTheEnd(BaseException):
    """Training was over when this replica was healed. All that is left is to give its supervisor the result."""


class PhaseLost(BaseException):
    """The step or other phase under way cannot be finished. All members take it back, and do it again."""


class Abandoned(BaseException):
    """No view is coming."""
