"""A job's missing and slow ranks in words, the same in the panel and in the terminal."""

from ..results.ranks import Delay, DelayCause, Member, Ranks, name_ranks
from ..support import formatting

CAUSES: dict[DelayCause, str] = {
    "loading": "a slow data loader",
    "optimizer": "a slow optimiser",
    "other": "slow code outside the model",
    "validation": "more validation",
    "forward": "a slow forward",
    "core": "a busy core",
}
_SPENT: dict[DelayCause, str] = {
    "loading": "loading data",
    "optimizer": "in the optimiser",
    "other": "in other code",
    "validation": "in validation",
    "forward": "in its forward",
    "core": "waiting for a free core",
}
_ADVICE: dict[DelayCause, str] = {
    "loading": "Look at its storage, its workers and its share of the files.",
    "other": "That can be logging, saving, or reading data without a DataLoader.",
    "forward": "Its batches do not explain that, so its core or its device is slower.",
    "core": "Something else is using its cores, or the ranks have more threads than there are cores.",
}


def missing(ranks: Ranks | None) -> str:
    if ranks is None or not ranks.members or not ranks.missing:
        return ""
    return f"Missing: {name_ranks(ranks.missing)}. The figures cover the other {len(ranks.members):,}."


def slow_in_brief(ranks: Ranks | None) -> str:
    """Empty unless some rank is slow."""
    if ranks is None or not (slow := ranks.slow):
        return ""
    causes = dict.fromkeys(CAUSES[member.delays[0].cause] for member in slow)
    who = name_ranks(sorted(member.rank for member in slow)).capitalize()
    one, several = ("holds up the job", "hold up the job") if ranks.pace and ranks.pace.meet else ("lags", "lag")
    return f"{who} {several if len(slow) > 1 else one}, with {formatting.listed(list(causes))}."


def slow(ranks: Ranks) -> str:
    """The slowest rank with the evidence, or that there is none, or why that is unknown."""
    if (pace := ranks.pace) is None:
        reason = ranks.pace_unknown or "the profile was saved by an earlier version"
        return f"Whether any rank is slower than the others is unknown: {reason}."
    steps = formatting.plural(pace.steps, "step")
    if not ranks.slow:
        present = " that left a profile" * bool(ranks.missing)
        return f"No rank{present} was steadily slower than the others over {steps}, apart from the size of its batches."
    worst = ranks.slow[0]
    who = f"Rank {worst.rank}" if len(ranks.slow) > 1 else "It"
    evidence = "; and ".join(_evidence(delay, pace.steps) for delay in worst.delays)
    lost = f"{'at least' if is_lower_bound(worst) else 'about'} {formatting.seconds(worst.delay_seconds)} over {steps}"
    share = formatting.percent(min(1.0, worst.delay_seconds / pace.seconds) if pace.seconds else None)
    sentences = [
        slow_in_brief(ranks),
        f"{who} spends {evidence}.",
        f"That costs the job {lost}, {share} of its time." if pace.meet else f"That adds {lost}.",
        _ADVICE.get(worst.delays[0].cause, ""),
    ]
    return " ".join(filter(None, sentences))


def is_lower_bound(member: Member) -> bool:
    """A slow core slows the backward too, where that cannot be told from waiting."""
    return any(delay.cause in ("forward", "core") for delay in member.delays)


def _evidence(delay: Delay, steps: int) -> str:
    own, usual = (formatting.seconds(seconds / steps) for seconds in (delay.own_seconds, delay.usual_seconds))
    return f"{own} a step {_SPENT[delay.cause]}, against {usual} on rank {delay.usual_rank}"
