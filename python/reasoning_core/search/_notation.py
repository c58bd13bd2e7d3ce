"""Rewrites the ways of writing an answer that math-verify would misread, and finds its unit."""

import functools
import re
import unicodedata

_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# After a number, these words change its value, so they are not units.
_MATHEMATICS = (
    r"(?:a?(?:sin|cos|tan)h?|log|ln|exp|[xyz]+|squared|cubed|dozen|halves|thirds?|\w+ths?)\b"
)
_TRAILING_WORDS = rf"\\? +(?!(?!months?\b){_MATHEMATICS})([A-Z]|[A-Za-z][A-Za-z'./ ]+)"
_REWRITES = [
    (r"^\*\*|\*\*$", ""),
    (r"[\u2212\u2013]", "-"),
    (r"\u00b2", "^2"),
    (r"\u00b3", "^3"),
    (r"\u00d7|(?<=\d) ?x ?(?=10\^)", r"\\times "),
    (r"\\?[$\u20ac\u00a3]|(?<=\d)(?: |\\,|\{,\}|,\\!)(?=\d{3}\b(?!/))", ""),
    (r"\^(?:\((-?\d+)\)|(-\d+|\d{2,}))", r"^{\1\2}"),
    (r"(?<=\d)[eE]\+?(-?\d+)$", r"\\times 10^{\1}"),
    (r"(?<=\d) (\d+)/(\d+)", r"\\frac{\1}{\2}"),
    (r"(?:\^\{?\\circ\}?|\u00b0) ?", " "),
    *(
        (rf"(?<=\d)[\\ ]*(?:\\text\{{ *{name} *\}}|{name}\b)", rf"\\times 10^{{{power}}}")
        for name, power in _SCALES.items()
    ),
    (r"\u03c0|(?<![\\a-zA-Z])pi\b", r"\\pi "),
    (r"(?:\u221a|(?<![\\a-z])sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}"),
    (r"^\{(.*,.*)\}$", r"\\{\1\\}"),
    (r"^(\d{1,2}):00\b", r"\1"),
    # math-verify knows only some units unless they are set as text, and it takes some variables for
    # units. So units are set as text, and those variables are put in braces.
    (rf"(?<=[\d}}])(?:{_TRAILING_WORDS}|([ckm][glm]))(?:\^\{{?\d\}}?)?$", r"\\text{ \1\2}"),
    (r"(?<=\d)([cdhlot]|ab|bc)$", r"{\1}"),
]
_WITH_UNIT = re.compile(r"[-\d.,:]+(?:\\?[ ,;])+(?:[a-z.]+ )*([a-z][a-z.]*)(?:\^\{?\d\}?)?")
_SHORT_UNITS = {
    "ft": "foot",
    "feet": "foot",
    "in": "inch",
    "inche": "inch",
    "yd": "yard",
    "mi": "mile",
    "m": "meter",
    "cm": "centimeter",
    "mm": "millimeter",
    "km": "kilometer",
    "l": "liter",
    "ml": "milliliter",
    "g": "gram",
    "kg": "kilogram",
    "lb": "pound",
    "oz": "ounce",
    "h": "hour",
    "hr": "hour",
    "min": "minute",
    "sec": "second",
    "s": "second",
    "yr": "year",
    "usd": "dollar",
    "deg": "degree",
    "j": "joule",
    "w": "watt",
    "n": "newton",
    "v": "volt",
}


def _as_fraction(character: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKD", character[0]).split("\u2044")
    return f"\\frac{{{top}}}{{{bottom}}}"


@functools.lru_cache(maxsize=4096)
def as_latex(answer: str) -> str:
    """Returns the answer as LaTeX that math-verify reads correctly."""
    answer = re.sub(r"\d", lambda digit: str(int(digit[0])), " ".join(answer.split())).rstrip(".")
    answer = re.sub(r"[\u00bc-\u00be\u2150-\u215e]", _as_fraction, answer)
    for pattern, replacement in _REWRITES:
        answer = re.sub(pattern, replacement, answer)
    return answer.strip()


@functools.lru_cache(maxsize=4096)
def as_text(answer: str) -> str:
    """Returns the answer in lower case, without styling or brackets around a choice's letter."""
    text = re.sub(r"\\(?:text|textbf|mathrm|mathbf|mbox)\{([^{}]*)\}", r" \1 ", as_latex(answer))
    text = " ".join(text.casefold().split()).rstrip(".")
    return re.sub(r"^\(? ?([a-z]) ?\)$", r"\1", text)


def unit_of(text: str) -> str | None:
    """Returns the last word after a plain number, in a normalised spelling, or else None."""
    if not (found := _WITH_UNIT.fullmatch(text)):
        return None
    word = re.sub(r"(?<=.)s$", "", found[1].replace(".", "")).replace("tre", "ter")
    return _SHORT_UNITS.get(word, word)
