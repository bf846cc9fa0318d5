"""Why a call is not unpadded."""

from ..support.guards import UserCodeError


class NotExact(UserCodeError):
    """The message completes the sentence "It runs as before, because"."""


class Inconclusive(NotExact):
    """Another batch may tell more."""
