"""Reads the prompts that a head is trained on."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._eval.layout import Layout
from .._eval.problems import fields_of, messages_of
from .._eval.rows import JSON_SUFFIXES, TABLE_SUFFIXES, Row, read_rows
from .._files import read_user_file

Chat = list[dict[str, Any]]


def read_prompts(path: Path, field: str | None = None) -> list[Chat]:
    """From JSON Lines, JSON or CSV as `eval` reads them, or else one from each line of text."""
    text = read_user_file(path)
    layout = Layout([field] if field else (), needs_answer=False)
    try:
        chats = [_chat(where, row, layout) for where, row in _rows(path, text, layout)]
    except ArgumentError as error:
        raise ArgumentError(f"{path}: {error}") from None
    if not chats:
        raise ArgumentError(f"{path} has no prompts")
    return chats


def _rows(path: Path, text: str, layout: Layout) -> list[Row]:
    suffix = path.suffix.lower()
    if suffix not in (*JSON_SUFFIXES, *TABLE_SUFFIXES) and not text.lstrip().startswith('{"'):
        return [("", line.strip()) for line in text.split("\n") if line.strip()]
    rows = read_rows(path, text, layout)
    is_one_chat = rows and all(isinstance(row, Mapping) and "role" in row for _, row in rows)
    return [("line 1", [row for _, row in rows])] if is_one_chat else rows


def _chat(where: str, row: object, layout: Layout) -> Chat:
    """A prompt that stands alone is taken to the letter, with any answer that its messages have."""
    if isinstance(row, Mapping):
        fields = fields_of(where, row, layout)
        if "prompt" in fields and not layout.question_fields:  # It is the likelier of two here.
            fields = {
                name: one for name, one in fields.items() if name not in ("question", "problem")
            }
        first, *others = names = layout.questions(fields)
        chat = messages_of(where, fields, layout)
        if others or chat != messages_of(where, {name: fields[name] for name in names}, layout):
            return chat
        row = fields[first]
    if isinstance(row, str):
        return [{"role": "user", "content": row}]
    if isinstance(row, list) and row and all(isinstance(one, dict) for one in row):
        return list(json.loads(json.dumps(row, default=float)))
    raise ArgumentError(f"{where} must be a string or a list of messages")
