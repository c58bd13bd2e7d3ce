"""Finds the choices of a multiple-choice row, and which of them the row's answer means."""

import ast
import re
import string
from collections.abc import Callable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._errors import ArgumentError

Choices = dict[str, str]  # This maps each label that the file uses to the choice's text.
LETTERS = string.ascii_uppercase
_LISTS = ("choices", "options", "answer_choices", "endings")
_COLUMN_PREFIXES = ("", "option_", "choice_", "option", "choice", "answer_", "op", "ending")


def list_field(row: Mapping[str, Any]) -> str | None:
    """Returns the name of the row's field that has a list of choices, if there is one."""
    return next((name for name in _LISTS if row.get(name)), None)


def choices_of(where: str, row: Mapping[str, Any]) -> Choices:
    """Returns the row's choices, from a list or from columns. The result may be empty."""
    if field := list_field(row):
        return _listed(f"{where}: {field}", row[field])
    row = {name.strip("()."): value for name, value in row.items()}
    for prefix in _COLUMN_PREFIXES:
        for labels in (LETTERS, string.digits, string.digits[1:]) if prefix else (LETTERS,):
            found: Choices = {}
            for label in labels:
                if (name := prefix + label.lower()) not in row:
                    break
                if row[name] is not None and str(row[name]).strip():
                    found[label] = str(row[name]).strip()
            if len(found) > 1:
                return found
    return {}


def written(choices: Choices) -> str:
    """Returns the choices as they appear in the prompt, with letters and an instruction."""
    lines = (f"{letter}. {text}" for letter, text in zip(LETTERS, choices.values(), strict=False))
    return "\n".join(lines) + "\n\nAnswer with the letter of the right choice."


def right_places(rows: Sequence[tuple[str, Choices, object]]) -> list[int]:
    """Returns the index of the right choice for each row of (where, choices, answer).

    An answer may be a label, a choice's text or a number, but one of these readings has to fit
    every row. If numbers fit both from 0 and from 1, they count from 0, as published data sets do.
    """
    if not rows:
        return []
    readings = [[read(choices, answer) for _, choices, answer in rows] for read in _READINGS]
    by_label, by_text, from_zero, from_one = (None if None in one else one for one in readings)
    by_number = from_zero or from_one
    if not by_label and by_text and by_number and by_text != by_number:
        raise ArgumentError(
            f"{rows[0][0]}: the answers may be the choices' numbers or their texts. Give letters."
        )
    if places := by_label or by_text or by_number:
        return [place for place in places if place is not None]
    where, _, answer = rows[min(readings, key=lambda one: one.count(None)).index(None)]
    raise ArgumentError(f"{where}: the answer {answer} is none of its choices. Give its letter.")


def _listed(where: str, value: Any) -> Choices:
    if isinstance(value, str):
        value = _list_in_cell(where, value)
    if isinstance(value, Mapping) and isinstance(value.get("text"), list):
        labels = value.get("label") or LETTERS
        value = dict(zip(labels, value["text"], strict=False))
    if isinstance(value, list | tuple) and len(value) <= len(LETTERS):
        pairs = zip(LETTERS, value, strict=False)
        value = dict(
            (one.get("label", letter), one.get("text")) if isinstance(one, dict) else (letter, one)
            for letter, one in pairs
        )
    texts = value.values() if isinstance(value, Mapping) else ()
    if not 1 < len(texts) <= len(LETTERS) or not all(
        isinstance(one, str | int | float | Decimal) for one in texts
    ):
        raise ArgumentError(f"{where} must be a list of 2 to {len(LETTERS)} texts")
    choices = {str(label).upper(): str(text).strip() for label, text in value.items()}
    # Some data sets write each choice's letter into its text.
    own = {
        label: re.match(rf"(?i)\(?{re.escape(label)} ?[.):] *(.+)", text)
        for label, text in choices.items()
    }
    return (
        {label: found[1] for label, found in own.items() if found} if all(own.values()) else choices
    )


def _list_in_cell(where: str, cell: str) -> object:
    """Parses a list that a table holds as text.

    NumPy writes a list without commas, which Python would read as one long string, so commas are
    put between the items first.
    """
    try:
        return ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", cell.strip()))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        raise ArgumentError(f'{where} must be a list such as ["one", "two"]') from None


def _by_label(choices: Choices, answer: object) -> int | None:
    label = str(answer).strip(" ().").upper()
    for labels in (list(choices), list(LETTERS[: len(choices)])):
        if label in labels:
            return labels.index(label)
    return None


def _by_text(choices: Choices, answer: object) -> int | None:
    texts, wanted = [text.casefold() for text in choices.values()], str(answer).strip().casefold()
    return texts.index(wanted) if wanted in texts else None


def _counting_from(first: int) -> Callable[[Choices, object], int | None]:
    def read(choices: Choices, answer: object) -> int | None:
        numbers = [str(first + place) for place in range(len(choices))]
        number = str(answer).strip().removesuffix(".0")
        return numbers.index(number) if number in numbers else None

    return read


_READINGS = (_by_label, _by_text, _counting_from(0), _counting_from(1))
