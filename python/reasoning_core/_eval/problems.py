"""Reads problems from JSON Lines, JSON or CSV."""

import csv
import dataclasses
import functools
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._files import read_user_file
from ..search import extract_answer

_QUESTIONS = ("question", "problem", "prompt", "input", "query", "messages")
_CONTEXTS = ("body", "context")  # These go before a question that was found by its name.
_ANSWERS = ("answer", "final_answer", "gold", "target", "label", "ground_truth", "solution")
_LONGEST_PLAIN_ANSWER = 80
_Row = tuple[str, object]  # Where it stands in the file, and what it holds.


@dataclasses.dataclass(frozen=True)
class Problem:
    messages: list[dict[str, Any]]
    answer: str

    @functools.cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps([self.messages, self.answer]).encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Layout:
    """Fields that are not named are looked for under their usual names."""

    question_fields: Sequence[str] = ()
    answer_field: str | None = None
    instruction: str = ""

    def questions(self, names: Sequence[str]) -> list[str]:
        if self.question_fields:
            wanted = list(map(_name, self.question_fields))
            return wanted if set(wanted) <= set(names) else []
        found = [name for name in _QUESTIONS if name in names][:1]
        return found and [name for name in _CONTEXTS if name in names] + found

    def answer(self, names: Sequence[str]) -> str | None:
        wanted = [_name(self.answer_field)] if self.answer_field else _ANSWERS
        return next((name for name in wanted if name in names), None)


def read_problems(
    path: Path, layout: Layout, skip: int = 0, limit: int | None = None
) -> list[Problem]:
    text = read_user_file(path)
    is_table = path.suffix.lower() in (".csv", ".tsv") or not text.lstrip().startswith(("{", "["))
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        is_table = False
    try:
        rows = _table_rows(text, layout) if is_table else _json_rows(text, layout)
        problems = [_problem(where, row, layout) for where, row in rows]
    except (ArgumentError, csv.Error) as error:
        raise ArgumentError(f"{path}: {error}") from None
    if len(problems) <= skip:
        raise ArgumentError(
            f"{path} has no problems" + (f" after the first {skip}" if skip else "")
        )
    return problems[skip:][:limit]


def _name(key: object) -> str:
    return re.sub(r"[\s-]+", "_", str(key).strip().casefold())


def _parse(text: str, first_line: int = 1) -> object:
    try:
        return json.loads(text, parse_float=Decimal, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ArgumentError(f"line {line} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise ArgumentError("its JSON nests too deeply, or has too long a number") from None


def _json_rows(text: str, layout: Layout) -> list[_Row]:
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = lines[0][1].strip() if lines else "{}"
    if len(lines) != 1 and first.startswith("{") and first.endswith("}"):
        return [(f"line {number}", _parse(line, number)) for number, line in lines]
    value = _parse(text)
    if isinstance(value, dict):
        value = _rows_in_object(value, layout)
    if not isinstance(value, list):
        raise ArgumentError("it must hold a list of problems")
    return [(f"problem {number}", row) for number, row in enumerate(value, 1)]


def _rows_in_object(value: dict[str, Any], layout: Layout) -> list[Any]:
    """Columns as pandas writes them, one problem, a list under some key, or problems by id."""
    named = {_name(key): item for key, item in value.items()}
    answers = named.get(layout.answer(list(named)) or "")
    if isinstance(answers, list | dict):
        columns = {
            key: dict(enumerate(item)) if isinstance(item, list) else item
            for key, item in named.items()
            if isinstance(item, list | dict)
        }
        rows = range(len(answers)) if isinstance(answers, list) else answers
        return [{key: column.get(row) for key, column in columns.items()} for row in rows]
    if layout.questions(list(named)):
        return [value]
    lists = [
        key
        for key, item in value.items()
        if isinstance(item, list) and item and isinstance(item[0], dict)
    ]
    if len(lists) > 1:
        raise ArgumentError(f"it has several lists ({', '.join(lists)}). Save one by itself.")
    if lists:
        return list(value[lists[0]])
    return list(value.values()) if all(isinstance(one, dict) for one in value.values()) else [value]


def _table_rows(text: str, layout: Layout) -> Iterator[_Row]:
    """The header is the first row that names a question, under whichever delimiter shows one."""
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text), delimiter=delimiter, skipinitialspace=delimiter != "\t"
        )
        rows = (row for row in reader if any(cell.strip() for cell in row))
        for _, header in zip(range(20), rows, strict=False):
            names = list(map(_name, header))
            if not (layout.questions(names) and layout.answer(names)):
                continue
            for row in rows:
                if list(map(_name, row)) != names:
                    where = f"line {reader.line_num}"
                    yield where, _table_row(where, names, row, layout, delimiter)
            return
    if text.strip():
        raise _no_fields("its header", [text.strip().partition("\n")[0][:200]])


def _table_row(
    where: str, names: list[str], row: list[str], layout: Layout, delimiter: str
) -> dict[str, str]:
    if any(cell.strip() for cell in row[len(names) :]):
        raise ArgumentError(
            f"{where} has more cells than the header. Put quotes around text with a {delimiter!r}."
        )
    cells = dict(zip(names, row + [""] * len(names), strict=False))
    field = layout.answer(names) or ""
    cells[field] = _as_number(where, cells[field].strip(), delimiter)
    return cells


def _as_number(where: str, answer: str, delimiter: str) -> str:
    """Undoes a spreadsheet's formats. Those write semicolons where a comma is the decimal mark."""
    if re.fullmatch(r"(?i)nan|n/a|#[a-z/0]+[!?]?|\([\d.,]+\)|[\d.,]+-", answer):
        raise ArgumentError(
            f"{where}: the answer {answer} is not clear. Write it as a plain number."
        )
    if delimiter == ";" and re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", answer):
        raise ArgumentError(
            f"{where}: the answer {answer} may have thousands or decimals. Write it without a "
            "thousands mark, or with a fourth decimal."
        )
    decimal_comma = r"-?\d{1,3}([.\s]\d{3})+,\d+" + (
        r"|-?\d+,\d+(E.*)?" if delimiter == ";" else ""
    )
    if re.fullmatch(decimal_comma, answer):
        answer = re.sub(r"[.\s]", "", answer).replace(",", ".")
    is_exponent = re.fullmatch(r"-?\d+(\.\d+)?[eE][-+]\d\d", answer)
    return f"{Decimal(answer):f}" if is_exponent else answer


def _no_fields(where: str, names: Sequence[str]) -> ArgumentError:
    return ArgumentError(
        f"{where} lacks a question or an answer. It has: {', '.join(names[:12])}. "
        "Name the fields with --question-field and --answer-field."
    )


def _problem(where: str, row: object, layout: Layout) -> Problem:
    if not isinstance(row, Mapping):
        raise ArgumentError(f"{where} must be an object with a question and an answer")
    named = {_name(key): value for key, value in row.items()}
    fields, answer_field = layout.questions(list(named)), layout.answer(list(named))
    if not fields or not answer_field:
        raise _no_fields(where, list(row))
    if not layout.question_fields and named.keys() & {"choices", "options"}:
        raise ArgumentError(
            f"{where} has choices, which the model would not see. Write them into the question, "
            "or leave them out with --question-field."
        )
    messages = _messages(where, [named[field] for field in fields])
    if layout.instruction:
        messages[-1]["content"] = f"{messages[-1].get('content', '')}\n{layout.instruction}"
    return Problem(messages, _answer(where, named[answer_field]))


def _messages(where: str, parts: list[Any]) -> list[dict[str, Any]]:
    last = parts[-1]
    if isinstance(last, list) and last and all(isinstance(one, dict) for one in last):
        messages = list(json.loads(json.dumps(last, default=float)))
        # An answer that the file ends them with would give the problem away.
        return messages[:-1] or messages if messages[-1].get("role") == "assistant" else messages
    if not (isinstance(last, str) and last.strip()) or not all(
        isinstance(part, str | None) for part in parts
    ):
        raise ArgumentError(f"{where}: the question must be text or a list of messages")
    return [{"role": "user", "content": " ".join(part.strip() for part in parts if part).strip()}]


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
