"""Reads the prompts that a head is trained on."""

import json
from pathlib import Path
from typing import Any

from .._errors import ArgumentError
from .._files import read_user_file

Chat = list[dict[str, Any]]


def read_prompts(path: Path, field: str) -> list[Chat]:
    """Each line is text or, in a .jsonl file, a string, a message list or an object."""
    lines = read_user_file(path).split("\n")
    if path.suffix.lower() == ".json":
        raise ArgumentError(f"{path} must have one prompt a line. Convert it to .jsonl or .txt.")
    is_json = path.suffix.lower() == ".jsonl"
    chats = [
        _chat(_parse(line, field, f"{path}, line {number}") if is_json else line.strip())
        for number, line in enumerate(lines, 1)
        if line.strip()
    ]
    if not chats:
        raise ArgumentError(f"{path} has no prompts")
    return chats


def _parse(line: str, field: str, where: str) -> str | Chat:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{where} is not JSON: {error}") from None
    if isinstance(value, dict):
        if field not in value:
            names = ", ".join(list(value)[:10])
            raise ArgumentError(f'{where} has no "{field}". Give --field one of: {names}')
        value = value[field]
    is_chat = isinstance(value, list) and value and all(isinstance(one, dict) for one in value)
    if isinstance(value, str) or is_chat:
        return value  # type: ignore[no-any-return]
    raise ArgumentError(f"{where} must be a string or a list of messages")


def _chat(prompt: str | Chat) -> Chat:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
