"""The one reader of files of problems, for `eval`, `train-probe` and `train-draft`."""

import dataclasses
import functools
import hashlib
import json
import re
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._files import read_user_file
from ..search import extract_answer, same_answer
from . import choices
from .layout import Layout, field_name
from .rows import Row, read_rows

_Fields = dict[str, Any]
_LONGEST_PLAIN_ANSWER = 80


@dataclasses.dataclass(frozen=True)
class Problem:
    messages: list[dict[str, Any]]
    answer: str
    choice: str | None = None
    """The text of the right choice, in a multiple-choice problem. `answer` is then its letter."""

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
    """Reads the problems in a file. If the layout needs no answers, every answer is empty."""
    text = read_user_file(path)
    try:
        problems = _problems(read_rows(path, text, layout), layout)
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if len(problems) <= skip:
        what = "problems" if layout.needs_answer else "prompts"
        raise ArgumentError(f"{path} has no {what}" + (f" after the first {skip}" if skip else ""))
    return problems[skip:][:limit]


def _problems(rows: list[Row], layout: Layout) -> list[Problem]:
    records = [
        (where, _fields(where, row, layout))
        for where, row in rows
        if layout.needs_answer or isinstance(row, dict)
    ]
    layout = dataclasses.replace(layout, has_choices=_has_choices(records, layout))
    if not layout.needs_answer:
        return [Problem(_prompt(where, row, layout), "") for where, row in rows]
    places = iter(_right_places(records, layout))
    problems = []
    for where, fields in records:
        messages = _messages(where, fields, layout)
        if listed := _choices(where, fields, layout):
            place = next(places)
            problems.append(Problem(messages, choices.LETTERS[place], [*listed.values()][place]))
        else:
            problems.append(Problem(messages, _answer(where, layout.answer_in(fields))))
    return problems


def _fields(where: str, row: object, layout: Layout) -> _Fields:
    """Returns the row under normalised field names, and checks that it has the needed fields."""
    if not isinstance(row, dict):
        raise ArgumentError(f"{where} must be an object with a question and an answer")
    fields = {field_name(key): value for key, value in row.items()}
    if not layout.fits(fields):
        raise layout.missing_fields(where, list(row))
    return fields


def _messages(where: str, fields: _Fields, layout: Layout) -> list[dict[str, Any]]:
    """Returns the question as messages, with its choices, instruction and system message."""
    messages = _question(where, {name: fields[name] for name in layout.questions(fields)})
    if listed := _choices(where, fields, layout):
        messages[-1]["content"] = f"{messages[-1].get('content', '')}\n\n{choices.written(listed)}"
    if layout.instruction:
        messages[-1]["content"] = f"{messages[-1].get('content', '')}\n{layout.instruction}"
    system = fields.get("system") or fields.get("system_prompt")
    if isinstance(system, str) and messages[0].get("role") != "system":
        messages.insert(0, {"role": "system", "content": system})
    return messages


def _prompt(where: str, row: object, layout: Layout) -> list[dict[str, Any]]:
    """Returns the messages of a row that needs no answer.

    A prompt that nothing is added to stays exactly as written. It keeps the spaces around its
    text and any last message from the assistant, since there is no answer to give away.
    """
    if isinstance(row, dict):
        fields = _fields(where, row, layout)
        messages = _messages(where, fields, layout)
        first, *others = layout.questions(fields)
        row = fields[first]
        if others or messages != _question(where, {first: row}):
            return messages
    if isinstance(row, str):
        return [{"role": "user", "content": row}]
    if messages := _as_messages(row):
        return messages
    raise ArgumentError(f"{where} must be a string or a list of messages")


def _choices(where: str, fields: _Fields, layout: Layout) -> choices.Choices:
    """Returns the row's choices, from among the fields that are not part of its question."""
    if not layout.has_choices:
        return {}
    used = layout.questions(fields)
    return choices.choices_of(
        where, {name: one for name, one in fields.items() if name not in used}
    )


def _right_places(records: list[tuple[str, _Fields]], layout: Layout) -> list[int]:
    """Returns the index of the right choice for each record that has choices and an answer."""
    return choices.right_places(
        [
            (where, listed, _answer(where, layout.answer_in(fields)))
            for where, fields in records
            if (listed := _choices(where, fields, layout))
            and (layout.needs_answer or layout.answer_in(fields) not in (None, ""))
        ]
    )


def _has_choices(records: list[tuple[str, _Fields]], layout: Layout) -> bool:
    """Tells a multiple-choice file from one whose columns, such as a and b, are something else.

    If the choices cannot be read, or the answers are not among them, the file still counts as
    multiple choice when it has a list of choices or a letter for an answer, so that the fault is
    reported. A user who names the question's fields gets the question without such choices.
    """
    try:
        _right_places(records, layout)
    except ArgumentError:
        return not layout.question_fields and any(
            choices.list_field(fields)
            or re.fullmatch(r"\W*[A-Za-z]\W*", str(layout.answer_in(fields)))
            for _, fields in records
        )
    return True


def _as_messages(value: object) -> list[dict[str, Any]]:
    """Returns a copy of a list of messages, or an empty list if the value is something else."""
    if isinstance(value, list) and all(isinstance(one, dict) for one in value):
        # The rows were parsed with Decimal numbers, which a chat template cannot write as JSON.
        return list(json.loads(json.dumps(value, default=float)))
    return []


def _question(where: str, parts: dict[str, Any]) -> list[dict[str, Any]]:
    *_, last = parts.values()
    if messages := _as_messages(last):
        # A last message from the assistant would give the answer away.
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
    """Returns an answer as text. If the value is a worked solution, returns its final answer."""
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
