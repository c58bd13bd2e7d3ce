"""Runs math-verify in a process of its own, and guards against its false matches.

Each line of input is a JSON list of one or two answers. The script replies with a line that has the
values of the one answer, or whether the two are equal. It imports nothing from this package.

A signal handler cannot interrupt the computation of a huge power, so the time limit is a timer that
ends the process. The timer counts processor time, so that a busy machine grades as an idle one
does.
"""

import functools
import json
import logging
import os
import resource
import signal
import sys
import zlib
from typing import Any

import math_verify
import sympy

_SECONDS = 3
_MEMORY_BYTES = 2**31
# math-verify compares to six decimal places, which makes all small numbers equal. So values must
# also agree within this relative tolerance.
_RELATIVE_TOLERANCE = 1e-4


@functools.lru_cache(maxsize=4096)
def _parse(answer: str) -> Any:
    """Parses the answer as LaTeX only.

    math-verify's other rules would pick any number out of text that it cannot parse.
    """
    config = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]
    parsed = math_verify.parse(
        f"\\boxed{{{answer}}}", config, "no_fallback", "first_match", parsing_timeout=None
    )
    return parsed[0] if parsed else None


def _evaluate(parsed: Any) -> list[Any]:
    """Evaluates each part of an expression, with a fixed arbitrary value for each variable."""
    if isinstance(parsed, sympy.Eq) and parsed.rhs.is_number and parsed.lhs.is_Symbol:
        return _evaluate(parsed.rhs)
    if isinstance(parsed, sympy.Interval):
        return _evaluate(parsed.start) + _evaluate(parsed.end)
    if isinstance(parsed, sympy.MatrixBase):
        return [value for part in parsed for value in _evaluate(part)]
    if isinstance(parsed, sympy.Tuple | sympy.FiniteSet | sympy.Union):
        return [value for part in parsed.args for value in _evaluate(part)]
    point = {
        symbol: sympy.Float(1 + zlib.crc32(str(symbol).lower().encode()) / 2**32, 30)
        for symbol in parsed.free_symbols
    }
    value = parsed.doit().evalf(30, subs=point)
    # This raises unless the value is a number. The SymPy value is kept, since it has a wider range
    # than a Python number.
    complex(value)
    return [value]


@functools.lru_cache(maxsize=4096)
def _values(answer: str) -> list[Any] | None:
    """Returns the values of the answer's parts, or None if it has none, as for an inequality."""
    try:
        return _evaluate(_parse(answer))
    except Exception:  # SymPy raises many kinds of exception.
        return None


def _is_close(one: Any, other: Any) -> bool:
    if not (one.is_finite and other.is_finite):
        return bool(one == other)
    return bool(abs(one - other) <= _RELATIVE_TOLERANCE * abs(other))


def _have_close_values(first: str, second: str) -> bool:
    ours, theirs = _values(first), _values(second)
    if ours is None or theirs is None:
        return True
    scales = (1, 100, 0.01) if ("%" in first) != ("%" in second) else (1,)

    def is_among(value: Any, others: list[Any]) -> bool:
        return any(_is_close(value * scale, other) for other in others for scale in scales)

    return all(is_among(one, theirs) for one in ours) and all(is_among(one, ours) for one in theirs)


def _reply(answers: list[str]) -> object:
    if len(answers) == 1:
        if _parse(answers[0]) is None:
            return False
        values = _values(answers[0])
        return True if values is None else [float(abs(value)) for value in values]
    first, second = answers
    return _have_close_values(first, second) and math_verify.verify(
        _parse(first), _parse(second), timeout_seconds=None
    )


def main() -> None:
    logging.disable()  # math-verify would warn that its own time limit is off.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    if hard == resource.RLIM_INFINITY or hard > _MEMORY_BYTES:
        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, hard))
    # Replies go to a copy of standard output, so that nothing a library prints is taken for one.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    # The first query builds the parser's tables, so it runs here, outside the time limit.
    print(json.dumps(_reply(["\\frac{1}{2}", "0.5"])), file=replies, flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, _SECONDS)
        print(json.dumps(_reply(json.loads(line))), file=replies, flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
