"""Summarises a strategy's accuracy and its cost in tokens and time."""

import dataclasses
import math
from collections.abc import Sequence
from statistics import fmean, stdev

from .journal import Outcome

_Z = 1.96  # This is the z-score of a 95% confidence interval.


@dataclasses.dataclass(frozen=True)
class Summary:
    """A strategy's results. Each distinct problem counts once, with the mean of its attempts.

    Tokens and seconds are for one attempt. Intervals are 95%, and accuracy's is Wilson's.
    """

    name: str
    problems: int
    accuracy: float
    lowest: float
    highest: float
    tokens: float
    tokens_margin: float
    seconds: float
    k: int
    """The most paths that one problem had, over all its attempts."""
    avg_at_k: float
    """The share of a problem's paths that are right."""
    pass_at_k: float
    """The share of problems with a path that is right."""
    paths: int
    landed: int
    cut: int


def _verdicts(attempts: Sequence[Outcome]) -> list[bool]:
    """Returns whether each path was right. An attempt that records no paths counts as one path."""
    each = ([path.correct for path in one.paths or ()] or [one.correct] for one in attempts)
    return [verdict for verdicts in each for verdict in verdicts]


def summarise(name: str, problems: Sequence[Sequence[Outcome]]) -> Summary:
    """Summarises a strategy's results. Each item of `problems` has the attempts at one problem."""
    count = len(problems)
    outcomes = [outcome for attempts in problems for outcome in attempts]
    paths = [path for outcome in outcomes for path in outcome.paths or ()]
    verdicts = list(map(_verdicts, problems))
    share = fmean(fmean(one.correct for one in attempts) for attempts in problems)
    pull = _Z**2 / count
    centre = (share + pull / 2) / (1 + pull)
    margin = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    tokens = [fmean(one.tokens for one in attempts) for attempts in problems]
    return Summary(
        name=name,
        problems=count,
        accuracy=share,
        lowest=max(0, centre - margin),
        highest=min(1, centre + margin),
        tokens=fmean(tokens),
        tokens_margin=_Z * stdev(tokens) / math.sqrt(count) if count > 1 else 0,
        seconds=fmean(outcome.seconds for outcome in outcomes),
        k=max(map(len, verdicts)),
        avg_at_k=fmean(map(fmean, verdicts)),
        pass_at_k=fmean(map(any, verdicts)),
        paths=len(paths),
        landed=sum(path.landed for path in paths),
        cut=sum(path.cut for path in paths),
    )
