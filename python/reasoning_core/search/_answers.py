"""Finds the final answer in a text, and compares answers."""

import functools
import importlib.util
import logging
import re
import threading
from fractions import Fraction

_LONGEST_ANSWER = 500
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(rf"(?:(?<![\w)])[-\u2212]\$?)?(?<![\d.])(?:{_DIGITS})(?:/\d+)?")
_ANNOUNCED = re.compile(r"answer\W{0,3}(?:is\b|:)[\s:*]*(?:(?:\\\[|\$\$)\s*)?(.*)", re.IGNORECASE)
_LAST_LINE_MARK = re.compile(r"####(.*)")
_CLAUSE_END = re.compile(r"[,;.]\s|\s(?:since|because|as|which|for)\s")
_FORMULA = re.compile(r"\$((?:\\\$|[^$])*[^$\s\\])\$(?!\d)|\\\((.+?)\\\)")
_ALGEBRA = re.compile(r"\\|\^|\d[a-z]\s*[-+]")
_CHOICE = re.compile(r"\(?([A-J])(?:\)|[.*]*$)")
# Powers and factorials that SymPy could take hours over. Its own time limit needs the main thread.
_COSTLY = re.compile(
    r"(\^|\*\*).*(\^|\*\*).*(\^|\*\*)|(\^|\*\*)[^\s+,-]*(\^|\*\*|\d{4})|\d{4}\D?!|!.*!|\\(?:sum|prod|int|lim)"
)
_math_verify_lock = threading.Lock()  # Its parser keeps state.


def extract_answer(text: str) -> str | None:
    """The last \\boxed{}; or what follows "the answer is" or "####"; or the last number or line."""
    if boxed := _last_boxed(text):
        return boxed
    last_line = text.strip().rpartition("\n")[2]
    announced = _ANNOUNCED.findall(text) + _LAST_LINE_MARK.findall(last_line)
    if lines := [line.strip() for line in announced if line.strip()]:
        return _announced_answer(lines[-1][:_LONGEST_ANSWER])
    if numbers := _NUMBER.findall(text):
        return str(numbers[-1])
    return last_line.strip(" .*") or None


def same_answer(first: str | None, second: str | None) -> bool:
    """As text or as numbers, and otherwise through math-verify, if it is installed."""
    if first is None or second is None:
        return False
    plain = _plain(first), _plain(second)
    if plain[0].casefold() == plain[1].casefold():
        return True
    one, other = map(_number, plain)
    if one is not None and other is not None:
        return abs(one - other) * 10**6 < 1
    return _has_math_verify() and _math_verify(first, second)


def _last_boxed(text: str) -> str | None:
    """Of those that are closed."""
    for rest in reversed(text.split("\\boxed{")[1:]):
        depth = 1
        for end, character in enumerate(rest):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return rest[:end].strip()
    return None


def _announced_answer(line: str) -> str:
    if choice := _CHOICE.match(line):
        return choice[1]
    if formula := _FORMULA.match(line):
        return (formula[1] or formula[2]).strip()
    clause = line.removesuffix("\\]").removesuffix("$$")
    if not _ALGEBRA.search(clause):
        for part in (_CLAUSE_END.split(clause)[0].rpartition("=")[2], clause):
            if number := _NUMBER.search(part):
                return number[0]
    return clause.strip(" .*")


def _plain(answer: str) -> str:
    answer = re.sub(r"\\(?:text|textbf|mathrm)\{([^{}]*)\}", r"\1", answer)
    answer = re.sub(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}", r"\1/\2", answer)
    answer = re.sub(r"\\[!,; ]|\\left|\\right|\\?[$%€£]", "", answer)
    answer = re.sub(r"(?<!\d)\s|\s(?!\d)|\s(?=\d{3}\b)", "", answer)  # "1 000", but not "1 2".
    return answer.replace("{,}", ",").replace("\u2212", "-").rstrip(".")


def _number(plain: str) -> Fraction | None:
    if len(plain) > _LONGEST_ANSWER or not _NUMBER.fullmatch(plain):
        return None
    top, _, bottom = plain.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1) if int(bottom or 1) else None


@functools.cache
def _has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


@functools.lru_cache(maxsize=4096)
def _math_verify(first: str, second: str) -> bool:
    if any(len(text) > _LONGEST_ANSWER or _COSTLY.search(text) for text in (first, second)):
        return False
    with _math_verify_lock:
        import math_verify

        logging.getLogger("math_verify").setLevel(logging.ERROR)  # It warns of the missing limit.
        one, other = (
            math_verify.parse(f"\\boxed{{{text}}}", parsing_timeout=None)
            for text in (first, second)
        )
        return bool(math_verify.verify(one, other, timeout_seconds=None))
