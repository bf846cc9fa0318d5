"""Why a re-run did not give its figure."""

from ..support.guards import UserCodeError


class CannotRerun(UserCodeError):
    """A call cannot be run again. The message completes the sentence "It could not be run again, because"."""


class ChildProblem(CannotRerun):
    """The cause lies with the other process, so it would arise again, and the user could not guess it."""


class ChildLost(ChildProblem):
    """The child crashed, hung or ran out of memory, and is of no more use."""


class NeedsFreshProcess(BaseException):
    """A forked child cannot do this work. No guard may take it for an error of the user's code."""
