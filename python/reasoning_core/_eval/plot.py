"""Plots the accuracy of strategies against their tokens and their time."""

import math
from collections.abc import Iterator, Sequence

from .. import _svg
from .summary import Summary

_COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#666666"]
_WIDTH, _HEIGHT, _GAP, _TOP = 380, 260, 60, 30
_LABEL_SIZE = 12
_LEAST_COST = 1 / 64  # A smaller cost is drawn as this, since a logarithmic axis has no zero.
_MOST_TICKS = 7


def _round_up(value: float) -> float:
    """Rounds the end of an axis up to a value whose quarters make short labels."""
    unit = 10.0 ** math.floor(math.log10(max(value, 1e-6)))
    return next(top * unit for top in (1, 1.2, 1.6, 2, 2.4, 4, 6, 8, 10) if top * unit >= value)


class _CostAxis:
    """A logarithmic axis between two powers of 2, since strategies differ in cost by multiples."""

    def __init__(self, costs: Sequence[tuple[float, float]]) -> None:
        # An interval may reach zero, so the axis follows it down to half of its mean at most.
        least = min(max(mean - margin, mean / 2) for mean, margin in costs)
        self._first = math.floor(math.log2(max(_LEAST_COST, least)))
        self._last = math.floor(math.log2(max(_LEAST_COST, *map(sum, costs)))) + 1

    def ticks(self) -> list[float]:
        stride = math.ceil((self._last - self._first + 1) / _MOST_TICKS)
        return [2.0**power for power in range(self._first, self._last + 1, stride)]

    def place(self, cost: float) -> float:
        doublings = math.log2(max(_LEAST_COST, cost)) - self._first
        return _WIDTH * max(0, doublings) / (self._last - self._first)


def _panel(
    title: str, summaries: Sequence[Summary], costs: Sequence[tuple[float, float]]
) -> Iterator[str]:
    """Draws accuracy against each strategy's cost, which is a mean and the margin around it."""
    axis = _CostAxis(costs)
    top = _round_up(max(summary.highest for summary in summaries))
    bottom = top * math.floor(5 * min(summary.lowest for summary in summaries) / top) / 5
    for share in (0, 0.25, 0.5, 0.75, 1):
        y = _HEIGHT * (1 - share)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>'
        yield _svg.text(-6, y + 4, f"{100 * (bottom + (top - bottom) * share):g}%", "end")
    for tick in axis.ticks():
        yield _svg.text(axis.place(tick), _HEIGHT + 16, f"{tick:,.7g}")
    yield _svg.text(_WIDTH / 2, _HEIGHT + 34, f"{title}, on a logarithmic scale")
    points = []
    places: list[tuple[float, float]] = []
    for index, (one, (cost, margin)) in enumerate(zip(summaries, costs, strict=True)):
        left, x, right = map(axis.place, (cost - margin, cost, cost + margin))
        low, y, high = (
            _HEIGHT * (top - share) / (top - bottom)
            for share in (one.lowest, one.accuracy, one.highest)
        )
        bars = f"M{x:.1f} {low:.1f}V{high:.1f}M{left:.1f} {y:.1f}H{right:.1f}"
        yield f'<path d="{bars}" stroke="{_colour(index)}" stroke-opacity="0.6"/>'
        # Points may coincide, so a number goes above those of the earlier points that are close.
        crowd = sum(math.dist((x, y), place) < _LABEL_SIZE for place in places)
        places.append((x, y))
        fill = f'fill="{_colour(index)}"'
        points += [
            f'<circle cx="{x:.1f}" cy="{y:.1f}" r="4" {fill}/>',
            _svg.text(x + 6, y - 5 - crowd * _LABEL_SIZE, str(index + 1), "start", fill),
        ]
    # The points come last, so that no interval is drawn over one.
    yield from points


def _colour(index: int) -> str:
    return _COLOURS[index % len(_COLOURS)]


def draw(summaries: Sequence[Summary]) -> str:
    """Returns an SVG plot of accuracy against tokens and against time."""
    panels = [
        _panel(
            "tokens a problem", summaries, [(one.tokens, one.tokens_margin) for one in summaries]
        ),
        _panel("seconds a problem", summaries, [(one.seconds, 0) for one in summaries]),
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
        name, colour = f"{index + 1}. {summary.name}", f'fill="{_colour(index)}"'
        parts.append(_svg.text(_GAP, legend + 16 * index, name, "start", colour))
    return _svg.document(2 * (_WIDTH + _GAP) + 30, legend + 16 * len(summaries), parts)
