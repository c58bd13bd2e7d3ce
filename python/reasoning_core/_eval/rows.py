"""Splits the text of a file of problems into rows: JSON Lines, JSON, CSV or plain lines."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .layout import Layout, field_name

# A row is its place in the file, such as "line 3", and its parsed value.
Row = tuple[str, object]
_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_LINES_BEFORE_HEADER = 100


def read_rows(path: Path, text: str, layout: Layout) -> list[Row]:
    """Chooses the format by the file's suffix or, if that is unknown, by how the text starts.

    Plain lines have no answers, so they are a format only where the layout needs none.
    """
    if "\0" in text:
        raise ArgumentError(
            "it has zero bytes, as UTF-32 and UTF-16 without a byte-order mark do. "
            "Save it as UTF-8."
        )
    suffix = path.suffix.lower()
    if suffix in _TABLE_SUFFIXES:
        return list(_table_rows(text, layout))
    # A prompt in plain text may well start with a bracket, so there JSON must start with a key.
    json_start = r"\s*[{\[]" if layout.needs_answer else r'\s*(\[\s*)?\{\s*"'
    if suffix in _JSON_SUFFIXES or re.match(json_start, text):
        rows = _json_rows(text, layout, is_lines=suffix in _JSON_SUFFIXES[1:])
        is_one_chat = rows and all(isinstance(row, dict) and "role" in row for _, row in rows)
        if is_one_chat and not layout.needs_answer:
            return [("line 1", [row for _, row in rows])]
        return rows
    if layout.needs_answer:
        return list(_table_rows(text, layout))
    return [(f"line {number}", line.strip()) for number, line in _filled_lines(text)]


def _filled_lines(text: str) -> list[tuple[int, str]]:
    """Returns each line that is not blank, with its number."""
    return [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def _parse(text: str, first_line: int = 1) -> object:
    try:
        return json.loads(text, parse_float=Decimal, strict=False)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ArgumentError(f"line {line} is not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError):
        raise ArgumentError("its JSON nests too deeply, or has too long a number") from None


def _json_rows(text: str, layout: Layout, is_lines: bool) -> list[Row]:
    lines = _filled_lines(text)
    first = lines[0][1].strip() if lines else "{}"
    # A line of prompts may also be a string, or a list of messages.
    is_whole = first[0] + first[-1] in (("{}", "[]", '""') if is_lines else ("{}",))
    if is_whole and (len(lines) != 1 or first[0] == '"'):
        return [(f"line {number}", _parse(line, number)) for number, line in lines]
    value = _parse(text)
    if isinstance(value, dict):
        value = _rows_in_object(value, layout)
    if not isinstance(value, list):
        raise ArgumentError("it must hold a list of problems")
    return [(f"problem {number}", row) for number, row in enumerate(value, 1)]


def _rows_in_object(value: dict[str, Any], layout: Layout) -> list[Any]:
    """Returns the rows of a file that is one JSON object.

    The object may hold columns as pandas writes them, a single problem, a list of problems under
    some key, or problems keyed by id.
    """
    named = {field_name(key): item for key, item in value.items()}
    answers = named.get(layout.answer(named) or next(iter(layout.questions(named)), ""))
    is_chat = isinstance(answers, list) and any(isinstance(one, dict) for one in answers)
    if isinstance(answers, list | dict) and not is_chat:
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


def _table_rows(text: str, layout: Layout) -> Iterator[Row]:
    """Yields the rows of a CSV file, each as a dict.

    The header is the first line that names the needed fields, and the delimiter is whichever makes
    it do so.
    """
    csv.field_size_limit(max(csv.field_size_limit(), 2**24))
    lines = io.StringIO(text).readlines()
    for delimiter in ",;\t|":
        for number, line in enumerate(lines[:_LINES_BEFORE_HEADER], 1):
            names = list(map(field_name, next(_reader([line], delimiter), [])))
            if not layout.fits(names):
                continue
            for where, row in _records(lines, number, delimiter, len(names)):
                if any(cell.strip() for cell in row) and list(map(field_name, row)) != names:
                    yield where, _table_row(where, names, row, layout, delimiter)
            return
    if text.strip():
        raise layout.missing_fields("its header", [text.strip().partition("\n")[0][:200]])


def _reader(lines: Iterable[str], delimiter: str, strict: bool = False) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter != "\t", strict=strict)


def _records(
    lines: list[str], start: int, delimiter: str, columns: int
) -> Iterator[tuple[str, list[str]]]:
    """Yields the place and the cells of each record after line `start`.

    A record that spans lines must be strictly well formed, since an unclosed quote would otherwise
    merge several records in silence.
    """
    reader = _reader(lines[start:], delimiter)
    first = start
    try:
        for row in reader:
            own = lines[first : start + reader.line_num]
            if len(own) > 1 or any("\n" in cell for cell in row):
                tidy = (re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', line) for line in own)
                list(_reader(tidy, delimiter, strict=True))
                # The first line looks like a whole row with an unclosed quote. A quote on a later
                # line, such as a mark for inches, may have closed it by accident.
                ends_as_row = re.search(rf"[.?]{re.escape(delimiter)}[-\w.]+$", own[0])
                if (
                    ends_as_row
                    and own[0].count('"') == 1
                    and own[0].count(delimiter) >= columns - 1
                ):
                    raise csv.Error
            yield f"line {first + 1}", row
            first = start + reader.line_num
    except csv.Error:
        raise ArgumentError(
            f"line {first + 1} opens a quote that is not closed at the end of its cell. Close it, "
            'and write a quote within a quoted cell as "".'
        ) from None


def _table_row(
    where: str, names: list[str], row: list[str], layout: Layout, delimiter: str
) -> dict[str, str]:
    if any(cell.strip() for cell in row[len(names) :]):
        raise ArgumentError(
            f"{where} has more cells than the header. Put quotes around text with a {delimiter!r}."
        )
    pairs = list(zip(names, row + [""] * len(names), strict=False))
    cells = dict(pairs)
    used = {*layout.questions(names), layout.answer(names) if layout.needs_answer else None}
    for name, cell in pairs:
        if name in used and cell.strip() != cells[name].strip():
            raise ArgumentError(f"{where}: two columns named {name} differ. Rename or remove one.")
    if layout.needs_answer and (field := layout.answer(names)):
        cells[field] = _as_number(where, cells[field].strip(), delimiter)
    return cells


def _as_number(where: str, answer: str, delimiter: str) -> str:
    """Turns a spreadsheet's number format into a plain number, and refuses an ambiguous one.

    Spreadsheets separate cells with semicolons in the locales where a comma is the decimal mark.
    """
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
