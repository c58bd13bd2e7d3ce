"""Draws a study's results as SVG."""

import math
from collections.abc import Callable, Iterator, Sequence

from .. import _svg
from .study import POLICIES, SATURATED, Result

_COLOURS = dict(zip(POLICIES, ["#0072b2", "#e69f00", "#999999"], strict=True))
_WIDTH, _HEIGHT, _GAP, _TOP = 250, 170, 65, 70


def load_name(load: float) -> str:
    return "saturated" if load == SATURATED else f"{load:.0%}"


def _frame(title: str, top: float) -> Iterator[str]:
    yield _svg.text(_WIDTH / 2, -12, title, more='font-weight="bold"')
    for share in (0, 0.5, 1):
        y = _HEIGHT * (1 - share)
        yield f'<path d="M0 {y}H{_WIDTH}" stroke="#ddd"/>'
        yield _svg.text(-6, y + 4, f"{top * share:,g}", "end")


def _bars(title: str, results: Sequence[Result], value: Callable[[Result], float]) -> Iterator[str]:
    highest = max(map(value, results))
    unit = 10 ** math.floor(math.log10(highest))
    top = math.ceil(highest / unit) * unit
    yield from _frame(title, top)
    loads = sorted({result.load for result in results})
    group = _WIDTH / len(loads)
    for index, load in enumerate(loads):
        yield _svg.text(group * (index + 0.5), _HEIGHT + 16, load_name(load))
    for result in results:
        x = group * (loads.index(result.load) + (POLICIES.index(result.policy) + 0.5) / 4)
        height = _HEIGHT * value(result) / top
        yield (
            f'<rect x="{x:.1f}" y="{_HEIGHT - height:.1f}" width="{group / 4:.1f}" '
            f'height="{height:.1f}" fill="{_COLOURS[result.policy]}"/>'
        )


def _memory(saturated: Sequence[Result]) -> Iterator[str]:
    yield from _frame("KV memory in use when saturated, %", 100)
    end = max(result.memory_timeline[-1][0] for result in saturated)
    yield _svg.text(0, _HEIGHT + 16, "0") + _svg.text(_WIDTH, _HEIGHT + 16, f"{end:,.0f} s", "end")
    for result in reversed(saturated):
        points = " ".join(
            f"{_WIDTH * time / end:.1f},{_HEIGHT * (1 - used):.1f}"
            for time, used in result.memory_timeline
        )
        yield f'<polyline points="{points}" fill="none" stroke="{_COLOURS[result.policy]}"/>'


def draw(results: Sequence[Result]) -> str:
    saturated = [result for result in results if result.load == SATURATED]
    loaded = [result for result in results if result.load != SATURATED] or saturated
    panels = [
        _bars("Output tokens a second", results, lambda result: result.tokens_per_second),
        _bars("Completion, 99th percentile, s", loaded, lambda result: result.completion_p99),
        _memory(saturated),
    ]
    parts = [_svg.text(_GAP, 24, "Simulated, by load:", "start")]
    for index, (policy, colour) in enumerate(_COLOURS.items()):
        parts.append(
            _svg.text(_GAP + 140 + 100 * index, 24, f"■ {policy}", "start", f'fill="{colour}"')
        )
    for index, panel in enumerate(panels):
        left = _GAP + index * (_WIDTH + _GAP)
        parts += [f'<g transform="translate({left} {_TOP})">', *panel, "</g>"]
    return _svg.document(len(panels) * (_WIDTH + _GAP) + 20, _TOP + _HEIGHT + 35, parts)
