"""Finds the final answer in a text."""

import re

_LONGEST_LINE = 500
_LONGEST_ENDING = 4000

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_SIGN = r"(?:(?<![\w)])[-\u2212]\$?)?"
_POWER = r"\^(?:\{[^{}]*\}|\(-?\d+\)|-?\d+)"
_COMMAND = r"\\(?:[dt]?frac|sqrt|pi)(?![a-z])(?:\{(?:[^{}]|\{[^{}]*\})*\}|\d)*"
# These patterns match text that follows a number and is still a part of it.
_SUFFIX = "|".join(
    [
        r" \d+/\d+",
        r"/\d+",
        r"(?::\d+)+",
        r"[eE][-+]?\d+",
        rf" ?(?:[x*\u00d7]|\\times|\\cdot) ?10{_POWER}",
        _POWER,
        r" (?:thousand|million|billion|trillion)\b",
        rf"(?: ?{_COMMAND})+",
    ]
)
_SCALAR = rf"{_SIGN}(?:(?<![\d.])(?:{_DIGITS})(?:{_SUFFIX})?|(?:{_COMMAND})+)"
_TUPLE = rf"[(\[] *{_SCALAR}(?:(?:, +|,(?!\d{{3}}\b)){_SCALAR})+ *[)\]]"
_FORMULA = r"\$\$[^$]+\$\$|\$(?!\s)(?:\\\$|[^$\n])*[^$\s\\]\$(?!\d)|\\\(.+?\\\)|\\\[(?s:.+?)\\\]"
_VALUE = re.compile(rf"(?P<formula>{_FORMULA})|{_TUPLE}|{_SCALAR}")
_LIST = re.compile(rf"{_SCALAR}(?:(?:,|,? and|,? or) {_SCALAR})+")

_BOX = re.compile(r"\\(?:boxed|fbox) *\{")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.IGNORECASE | re.DOTALL)
# This matches a phrase that announces an answer. A remark about the answer, such as "I hope this
# answer is helpful", does not match.
_ANNOUNCEMENT = re.compile(
    r"(?<!this )(?<!if the )answer\W{0,3}is\b"
    r"(?!\W*(?:not|correct|right|wrong|helpful|clear|consistent|reasonable|based)\b)"
    r"|answer\W{0,3}:|final answer\W{0,3}$|(?:correct|best|right) (?:option|choice) is\b"
    r"|####(?=.*\s*\Z)",
    re.IGNORECASE | re.MULTILINE,
)
# This matches a choice's letter, as in "B. Paris" or "B".
_LABELLED = re.compile(r"[*( ]*([A-J])(?:[.)]\** +\w|\)?[.*]*$)")
_CHOICE = re.compile(
    r"(?i:(?:option|choice) \(?([a-j])\b|\(([a-j])\)(?:[.,* ]|$))|\(?([A-J])(?:\)|\**[.:,]?\**$"
    r"|\**[.:,]\** |\*\*| (?:because|since|-) | \()"
)
_VERDICT = re.compile(r"(yes|no|true|false)\**[,.;!]|\"([^\"]+)\"", re.IGNORECASE)
_BOLD = re.compile(r"(?<![\w*])\*\*(?!Step)((?=\S)[^*\n]*?\d[^*\n]*)(?<![:\s])\*\*(?![:\w])")
# This matches the start of a worked solution, which is a list or a line that leads to one. A
# heading such as "Answer:" may stand over the whole working, and then it announces no answer.
_WORKING = re.compile(r"1\. +\D|Step 1|[A-Za-z].*:\** *\n")
_CLAUSE_END = re.compile(r"[,;.]\s|\s(?:since|because|as|which|for)\s")
_REASON = re.compile(r"[.;]\s|,?\s(?:since|because|as|which|where)\s")
_NOT_WORDS = re.compile(r"\\text\w*\{[^{}]*\}|\\[a-zA-Z]+|sqrt|sin|cos|tan|log|ln|exp|pi|[xyz]+")
# The numbers in "in 4 weeks" or "of the 3 books" are conditions, and not the result.
_CONDITION = re.compile(
    r"\b(?:in|for|after|over|per|during|on|of the|of all|within|across) "
    r"(?:the |all )?\d[\d,.]* (?=[a-z])",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"\n|[.!](?:\s|(?<!\d\.)$)")


def extract_answer(text: str) -> str | None:
    """Returns the answer that the text states, or else its last number, formula or line.

    An answer is stated in \\boxed{}, in <answer> tags, or after "the answer is" or "####".
    """
    if stated := stated_answer(text):
        return stated
    ending = text.strip()[-_LONGEST_ENDING:]
    if letter := _only_choice(text.strip()):
        return letter
    before, _, line = ending.rpartition("\n")
    if conclusion := _conclusion(line, before):
        return conclusion
    values = _values(_CONDITION.sub("", line)) or _values(ending)
    return values[-1] if values else line.strip(" .*") or None


def stated_answer(text: str, *, is_cut: bool = False) -> str | None:
    """Returns the answer that the text states explicitly, or None if it states none.

    If the text was cut off (`is_cut`), an incomplete sentence does not count as a statement.
    """
    if boxed := _last_boxed(text):
        choice = _LABELLED.match(re.sub(r"\\text\w*|[{}]|\\(?= )", "", boxed))
        return choice[1] if choice else boxed
    if tagged := [inner.strip() for inner in _TAGGED.findall(text) if inner.strip()]:
        return stated_answer(tagged[-1]) or _answer_in(tagged[-1][:_LONGEST_LINE], "")
    for announcement in reversed(list(_ANNOUNCEMENT.finditer(text))):
        rest = text[announcement.end() : announcement.end() + _LONGEST_LINE]
        rest = re.sub(r"^(?:[\s:]|\*+(?![*\w$\\]))+", "", rest)
        if rest and not _WORKING.match(rest) and (not is_cut or _SENTENCE_END.search(rest)):
            return _answer_in(rest, text[: announcement.start()][-_LONGEST_ENDING:])
    return None


def _only_choice(text: str) -> str | None:
    """Returns the choice's letter that starts the text's first or last line.

    A text that lists several choices has no such letter, unless its last line is a letter alone.
    """
    lines = text.split("\n")
    found = {place: one[1] for place, line in enumerate(lines) if (one := _LABELLED.match(line))}
    if re.fullmatch(r"\W*[A-J]\W*", lines[-1]):
        return found.get(len(lines) - 1)
    return found.get(0) or found.get(len(lines) - 1) if len(found) == 1 else None


def _last_boxed(text: str) -> str | None:
    """Returns the contents of the last box whose braces are closed."""
    for rest in reversed(_BOX.split(text)[1:]):
        depth = 1
        for end, character in enumerate(rest):
            depth += (character == "{") - (character == "}")
            if depth == 0:
                return rest[:end].strip()
    return None


def _answer_in(statement: str, before: str) -> str | None:
    """Returns the answer in the first line of `statement`, which follows an announcement.

    `before` is the text that precedes the announcement.
    """
    line = statement.partition("\n")[0].strip()
    if choice := _CHOICE.match(line.lstrip("*")):
        return "".join(filter(None, choice.groups())).upper()
    if verdict := _VERDICT.match(line.lstrip("*")):
        return verdict[1] or verdict[2]
    leading = _VALUE.match(statement.lstrip("*"))
    if leading and leading["formula"]:
        return _without_delimiters(leading[0])
    if _LIST.fullmatch(listed := line.strip(" .*")):
        return re.sub(",? (?:and|or) ", ", ", listed)
    clause = _REASON.split(line)[0].strip(" .*")
    if clause and not re.search(r"[^\W\d_]{2}", _NOT_WORDS.sub(" ", clause)):
        return clause if re.search("[a-z].*=", clause) else clause.rpartition("=")[2].strip()
    if not leading and (conclusion := _conclusion(line, before)):
        return conclusion
    main = _CONDITION.sub("", line)
    for part in (_CLAUSE_END.split(main)[0].rpartition("=")[2], main, line):
        if values := _values(part):
            return values[0]
    return line.strip(" .*") or None


def _conclusion(line: str, before: str) -> str | None:
    """Picks the answer from a closing sentence that may have several numbers.

    The answer is the number in bold, or else the result of the last equation before the sentence,
    if the sentence repeats it.
    """
    if "=" in line.rpartition(". ")[2] and not _BOLD.search(line):
        return None
    if bold := _BOLD.findall(line):
        return next(iter(_values(bold[-1].rpartition("=")[2])), None)
    working, _, sentence = f"{before}. {line}".rpartition(". ")
    _, equals, rest = working.rpartition("=")
    result = re.search(_SCALAR, rest.partition("\n")[0]) if equals else None
    return result[0] if result and result[0] in _values(sentence) else None


def _values(text: str) -> list[str]:
    """Returns the numbers and formulas in the text.

    An equation contributes only its result, and a lone variable is left out.
    """
    found = (
        _without_delimiters(value[0]).rpartition("=")[2].strip() if value["formula"] else value[0]
        for value in _VALUE.finditer(text)
    )
    return [value for value in found if re.search(r"[\d\\]", value)]


def _without_delimiters(formula: str) -> str:
    width = 2 if formula.startswith(("$$", "\\(", "\\[")) else 1
    return formula[width:-width].strip().rstrip(".,")
