"""Reads the small files of a model's folder."""

import json
from pathlib import Path
from typing import Any

from ._errors import ModelError


def read_text(path: Path) -> str:
    """Without a byte-order mark, and with Windows line ends turned into newlines."""
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ModelError(f"{path} is not UTF-8 ({error.reason}). Save it as UTF-8.") from None
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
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
    """tokenizer_config.json over special_tokens_map.json, with named tokens as plain strings."""
    config = read_json(folder / "special_tokens_map.json")
    for key, value in read_json(folder / "tokenizer_config.json").items():
        if value is not None:
            config[key] = value
    return {
        key: value.get("content") if key.endswith("_token") and isinstance(value, dict) else value
        for key, value in config.items()
    }
