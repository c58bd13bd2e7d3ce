"""Summarises a strategy's accuracy and its cost in tokens and time, and plots them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, stdev

from .. import _svg
from .journal import Outcome

_Z = 1.96  # This is the z-score of a 95% confidence interval.
_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#666666"]
_WIDTH, _HEIGHT, _GAP, _TOP = 300, 200, 60, 30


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


def _round_up(value: float) -> float:
    """Rounds the end of an axis up to a value whose quarters make short labels."""
    unit = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    return next(top * unit for top in (1, 1.2, 1.6, 2, 2.4, 4, 6, 8, 10) if top * unit >= value)


def _panel(
    title: str, summaries: Sequence[Summary], cost: Callable[[Summary], float]
) -> Iterator[str]:
    right = _round_up(1.05 * max(map(cost, summaries)))
    top = _round_up(max(summary.highest for summary in summaries))
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = _HEIGHT * (1 - share)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>'
        yield _svg.text(-6, y + 4, f"{100 * top * share:g}%", "end")
        yield _svg.text(_WIDTH * share, _HEIGHT + 16, f"{right * share:,g}")
    yield _svg.text(_WIDTH / 2, _HEIGHT + 34, title)
    for index, one in enumerate(summaries):
        x, colour = _WIDTH * cost(one) / right, _COLOURS[index % len(_COLOURS)]
        low, middle, high = (
            _HEIGHT * (1 - y / top) for y in (one.lowest, one.accuracy, one.highest)
        )
        yield f'<path d="M{x:.1f} {low:.1f}V{high:.1f}" stroke="{colour}" stroke-width="1.5"/>'
        yield f'<circle cx="{x:.1f}" cy="{middle:.1f}" r="4.5" fill="{colour}"/>'


def draw(summaries: Sequence[Summary]) -> str:
    """Returns an SVG plot of accuracy against tokens and against time."""
    panels = [
        _panel("tokens a problem", summaries, lambda summary: summary.tokens),
        _panel("seconds a problem", summaries, lambda summary: summary.seconds),
    ]
    parts = [_svg.text(_GAP, 18, "Accuracy, with 95% intervals", "start")]
    for index, panel in enumerate(panels):
        parts += [
            f'<g transform="translate({_GAP + index * (_WIDTH + _GAP)} {_TOP})">',
            *panel,
            "</g>",
        ]
    legend = _TOP + _HEIGHT + 56
    for index, summary in enumerate(summaries):
        colour = _COLOURS[index % len(_COLOURS)]
        parts.append(
            _svg.text(_GAP, legend + 16 * index, f"● {summary.name}", "start", f'fill="{colour}"')
        )
    return _svg.document(2 * (_WIDTH + _GAP) + 30, legend + 16 * len(summaries), parts)
