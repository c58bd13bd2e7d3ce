"""Compares answers: words as text, plain numbers by value, and all else through math-verify."""

import functools
import importlib.metadata
import json
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from decimal import Decimal

from .._results import ToolCall
from . import _math_process
from ._notation import as_latex, as_text, unit_of

# Raise this version whenever a change to finding or comparing answers can change a verdict.
_RULES_VERSION = 2
_LONGEST_ANSWER = 500
_NUMBER = re.compile(r"-?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)", re.ASCII)
_WORDS = re.compile(r"[^\W\d_][^\W_]*(?:[ '][^\W\d_]+)*")  # A word may contain digits, as in H2O.
# This matches times, dates and the like, which math-verify would evaluate as sums or quotients.
_LITERAL = re.compile(r"\d+(?::\d\d)+(?: [a-z.]+)?|\d+(?:[-/]\d+){2,}|\d+(?:[- ]\d+)+")
_CALLS = '{"tool_calls": '
_WITH_BASE = re.compile(r"(\d+)_\{?(\d+)\}?")


def grader_name() -> str:
    return f"rules {_RULES_VERSION}, math-verify {importlib.metadata.version('math-verify')}"


def answer_of_calls(calls: Iterable[ToolCall]) -> str:
    """Returns an answer that equals only that of the same calls with the same arguments."""
    listed = [
        {"name": call.name, "arguments": dict(sorted(call.arguments.items()))} for call in calls
    ]
    return f"{_CALLS}{json.dumps(listed, ensure_ascii=False)}}}"


def same_answer(first: str | None, second: str | None) -> bool:
    """Returns whether two answers are equal. Pass the known answer first.

    Answers that take math-verify too long are compared only as text.
    """
    if first is None or second is None:
        return False
    if first == second:
        return True
    if first.startswith(_CALLS) or second.startswith(_CALLS):
        return False
    if max(len(first), len(second)) > _LONGEST_ANSWER:
        return first.split() == second.split()
    one, other = as_text(first), as_text(second)
    if one.replace(" ", "") == other.replace(" ", "") and not re.search(r"\d \d", f"{one}|{other}"):
        return True
    if _NUMBER.fullmatch(one) and _NUMBER.fullmatch(other):
        return _same_number(*(Decimal(text.replace(",", "")) for text in (one, other)))
    # math-verify would read a word as a product of letters in any order, and would ignore a unit.
    if (_WORDS.fullmatch(one) and _WORDS.fullmatch(other)) or _differ_in_words(one, other):
        return False
    if (
        _LITERAL.fullmatch(one)
        or _LITERAL.fullmatch(other)
        or all(map(_WITH_BASE.fullmatch, (one, other)))
    ):
        return _digits(one) == _digits(other)
    latex = as_latex(first), as_latex(second)
    return all(map(_values, latex)) and _verify(*latex)


class Groups:
    """Numbers answers so that equal answers share a number.

    To save time, an answer is compared only with the groups that its `_key` does not rule out.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._firsts: list[str] = []  # This has the first answer of each group.
        self._by_key: defaultdict[Hashable, list[int]] = defaultdict(list)

    def number_of(self, answer: str) -> int:
        if answer not in self._numbers:
            self._numbers[answer] = self._place(answer)
        return self._numbers[answer]

    def _place(self, answer: str) -> int:
        key = _key(answer)
        near = range(len(self._firsts)) if key is None else self._by_key[key] + self._by_key[None]
        for number in near:
            if same_answer(self._firsts[number], answer):
                return number
        self._by_key[key].append(len(self._firsts))
        self._firsts.append(answer)
        return len(self._firsts) - 1


def _key(answer: str) -> Hashable:
    """Returns a key that equal answers share, or None for an answer that may equal any other."""
    if len(answer) > _LONGEST_ANSWER or answer.startswith(_CALLS):
        return "".join(answer.split())
    text = as_text(answer)
    if _NUMBER.fullmatch(text):
        return _leading_digits([abs(float(text.replace(",", "")))])
    if _LITERAL.fullmatch(text):
        return _digits(text)
    values = not _WORDS.fullmatch(text) and _values(as_latex(answer))
    if isinstance(values, list):
        return _leading_digits(values)
    return None if values else text.replace(" ", "")


def _digits(text: str) -> tuple[str, ...]:
    """Returns the text's numbers without leading zeros, and the separators between them."""
    return tuple(part.lstrip("0") for part in re.findall(r"\d+|[-:/]", text))


def _leading_digits(values: Iterable[float]) -> frozenset[str]:
    """Returns each value's first five digits.

    The exponent is dropped, as 50% is both 50 and 0.5.
    """
    return frozenset(f"{value:.4e}".partition("e")[0] for value in values)


def _same_number(one: Decimal, other: Decimal) -> bool:
    """Compares whole numbers exactly, and others closely, so that 0.30000000000000004 is 0.3."""
    are_whole = one == one.to_integral_value() and other == other.to_integral_value()
    return one == other or (not are_whole and math.isclose(one, other, rel_tol=1e-12))


def _differ_in_words(one: str, other: str) -> bool:
    """Returns whether the answers have different units, or words that are only anagrams."""
    words = [set(re.findall(r"(?<![\\a-z])[a-z]{4,}", text)) for text in (one, other)]
    letters = [
        {"".join(sorted(word)) for word in own}
        for own in (words[0] - words[1], words[1] - words[0])
    ]
    units = {unit_of(one), unit_of(other)} - {None}
    return bool(letters[0] & letters[1]) or len(units) > 1


@functools.lru_cache(maxsize=4096)
def _values(latex: str) -> list[float] | bool:
    """Returns the absolute values of the answer's parts.

    The result is True for an answer that parses but has no numeric value, and False for one that
    cannot be parsed within the time limit.
    """
    reply = _math_process.ask(latex)
    return reply if isinstance(reply, list) and reply else reply not in (None, False)


@functools.lru_cache(maxsize=4096)
def _verify(first: str, second: str) -> bool:
    return bool(_math_process.ask(first, second))
