"""The steps in which the ranks of a job meet: those whose backward averages the gradients."""

from collections.abc import Sequence

from ..results.result import Result


def training_steps(result: Result) -> list[int]:
    """Ranks meet only in backward, so an evaluation that one rank runs alone must not shift its later steps."""
    return [index for index, step in enumerate(result.steps) if step.backward_seconds and step.forward_seconds]


def meeting_places(results: Sequence[Result], trained: Sequence[Sequence[int]]) -> list[int]:
    """Of the training steps that all the ranks ran, the places of those that did not only accumulate gradients."""
    origin = results[0].ranks and results[0].ranks.origin
    unsynced = set(origin.unsynced if origin else ())
    return [place for place, step in enumerate(trained[0][: min(map(len, trained))]) if step not in unsynced]
