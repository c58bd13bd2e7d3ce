"""Turns the rows of a file into problems."""

import dataclasses
import functools
import hashlib
import json
import re
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._files import read_user_file
from ..search import extract_answer, same_answer
from . import choices
from .layout import Layout, field_name
from .rows import read_rows

_LONGEST_PLAIN_ANSWER = 80


@dataclasses.dataclass(frozen=True)
class Problem:
    messages: list[dict[str, Any]]
    answer: str
    choice: str | None = None
    """For multiple choice, where `answer` is a letter: the right choice's text."""

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([self.messages, self.answer]).encode()).hexdigest()[:16]

    def accepts(self, answer: str | None) -> bool:
        is_letter = re.fullmatch(r"[A-Z]", answer or "")
        return same_answer(self.answer, answer) or (
            not is_letter and same_answer(self.choice, answer)
        )


def read_problems(
    path: Path, layout: Layout, skip: int = 0, limit: int | None = None
) -> list[Problem]:
    text = read_user_file(path)
    try:
        rows = [
            (where, fields_of(where, row, layout)) for where, row in read_rows(path, text, layout)
        ]
        try:
            problems = _problems(rows, layout)
        except ArgumentError:
            if _is_multiple_choice(rows, layout):
                raise
            problems = _problems(rows, dataclasses.replace(layout, has_choices=False))
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if len(problems) <= skip:
        raise ArgumentError(
            f"{path} has no problems" + (f" after the first {skip}" if skip else "")
        )
    return problems[skip:][:limit]


def fields_of(where: str, row: object, layout: Layout) -> dict[str, Any]:
    """By their plain names. They hold what the layout needs."""
    if not isinstance(row, Mapping):
        raise ArgumentError(f"{where} must be an object with a question and an answer")
    fields = {field_name(key): value for key, value in row.items()}
    if not layout.fits(fields):
        raise layout.misfit(where, list(row))
    return fields


def messages_of(where: str, fields: dict[str, Any], layout: Layout) -> list[dict[str, Any]]:
    """The question, with all that the model needs to see beside it."""
    messages = _question(where, {name: fields[name] for name in layout.questions(fields)})
    if listed := _choices(where, fields, layout):
        messages[-1]["content"] = f"{messages[-1].get('content', '')}\n\n{choices.written(listed)}"
    if layout.instruction:
        messages[-1]["content"] = f"{messages[-1].get('content', '')}\n{layout.instruction}"
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str) and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _choices(where: str, fields: dict[str, Any], layout: Layout) -> choices.Choices:
    """Fields that the question already uses are not read again as choices."""
    if not layout.has_choices:
        return {}
    used = layout.questions(fields)
    return choices.choices_of(
        where, {name: one for name, one in fields.items() if name not in used}
    )


def _is_multiple_choice(rows: list[tuple[str, dict[str, Any]]], layout: Layout) -> bool:
    """For a file whose choices cannot be read. Columns such as a and b may be something else."""
    return not layout.question_fields and any(
        choices.list_field(fields)
        or re.fullmatch(r"\W*[A-Za-z]\W*", str(fields[str(layout.answer(fields))]))
        for _, fields in rows
    )


def _problems(rows: list[tuple[str, dict[str, Any]]], layout: Layout) -> list[Problem]:
    marked = [
        (where, _choices(where, fields, layout), _answer(where, fields[str(layout.answer(fields))]))
        for where, fields in rows
    ]
    multiple = [row for row in marked if row[1]]
    places = iter(choices.right_places(multiple) if multiple else ())
    problems = []
    for (where, fields), (_, listed, answer) in zip(rows, marked, strict=True):
        messages = messages_of(where, fields, layout)
        if listed:
            place = next(places)
            problems.append(Problem(messages, choices.LETTERS[place], [*listed.values()][place]))
        else:
            problems.append(Problem(messages, answer))
    return problems


def _question(where: str, parts: dict[str, Any]) -> list[dict[str, Any]]:
    *_, last = parts.values()
    if isinstance(last, list) and last and all(isinstance(one, dict) for one in last):
        messages = list(json.loads(json.dumps(last, default=float)))
        # An answer that the file ends them with would give the problem away.
        return messages[:-1] or messages if messages[-1].get("role") == "assistant" else messages
    if all(isinstance(part, str | None) for part in parts.values()):
        texts = {name: (part or "").strip() for name, part in parts.items()}
        # An instruction may be the whole question, with nothing in the field after it.
        instruction = texts.pop("instruction", "")
        if instruction or (last or "").strip():
            question = " ".join(filter(None, texts.values()))
            return [{"role": "user", "content": f"{instruction}\n\n{question}".strip()}]
    raise ArgumentError(f"{where}: the question must be text or a list of messages")


def _answer(where: str, value: object) -> str:
    """A worked solution gives its final answer."""
    if isinstance(value, list) and len(value) == 1:
        (value,) = value
    if isinstance(value, Decimal) and abs(value.adjusted()) < _LONGEST_PLAIN_ANSWER:
        value = f"{value:f}"
    text = str(value).strip() if isinstance(value, str | int | Decimal) else ""
    if not text:
        raise ArgumentError(f"{where}: the answer must be text or a number, got {value!r}")
    is_prose = len(text) > _LONGEST_PLAIN_ANSWER and re.search(r"(\b[a-z]{2,} ){3}", text)
    is_worked = is_prose or re.search(r"####|\\boxed|answer is", text)
    return extract_answer(text) or text if is_worked else text
