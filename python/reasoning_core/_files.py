"""Reads text files, both those in a model's folder and those that users write."""

import json
from pathlib import Path
from typing import Any

import webencodings

from ._errors import ArgumentError, ModelError

_MOST_USER_BYTES = 2**30


def decode_user_text(data: bytes, source: object) -> str:
    """Decodes UTF-8, or UTF-16 that has a byte-order mark, and turns line ends into newlines."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError:
        raise ArgumentError(f"{source} is not UTF-8. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_user_file(path: Path) -> str:
    try:
        if path.stat().st_size > _MOST_USER_BYTES:
            raise ArgumentError(f"{path} is larger than 1 GiB")
        return decode_user_text(path.read_bytes(), path)
    except OSError as error:
        raise ArgumentError(f"cannot read {path}: {error.strerror}") from error


def read_text(path: Path) -> str:
    """Reads a model's UTF-8 file. A byte-order mark is dropped, and line ends become newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Reads a model's JSON object. The result is empty if there is no such file."""
    if not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ModelError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ModelError(f"{path} must hold a JSON object")
    return value


def read_tokenizer_config(folder: Path) -> dict[str, Any]:
    """Merges tokenizer_config.json over special_tokens_map.json, with tokens as plain strings."""
    config = read_json(folder / "special_tokens_map.json")
    for key, value in read_json(folder / "tokenizer_config.json").items():
        if value is not None:
            config[key] = value
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in config.items()
    }
