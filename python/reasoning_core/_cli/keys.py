"""Reads the API keys of `reasoning-core serve`. No error message quotes a key."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path

from .. import ArgumentError, _checks
from .._files import read_user_file

KEY_VARIABLE = "REASONING_CORE_API_KEY"
_KEY_WORDS = {"key", "keys", "apikey", "token", "secret", "password", "sk"}
_HEADER_WORDS = _KEY_WORDS | {"api", "access", "auth", "bearer", "value"}
_NAMESPACE_HEADERS = {"namespace", "name", "tenant", "owner", "client", "user", "customer"}
_LONGEST_WORD = 19


def gather_keys(given: list[str], file: Path | None) -> dict[str, str] | None:
    """Returns each key's namespace, or None if the server is to run without keys.

    A variable that is set but empty is an error, so that it cannot leave a server open by accident.
    """
    if not given and KEY_VARIABLE in os.environ:
        given = [os.environ[KEY_VARIABLE].strip()]
    keys: dict[str, str] = {}
    for key, namespace in [*((key, "") for key in given), *(_read_keys(file) if file else ())]:
        _checks.api_key("an API key", key)
        namespace = namespace or f"key-{hashlib.sha256(key.encode()).hexdigest()[:16]}"
        if keys.setdefault(key, namespace) != namespace:
            raise ArgumentError(f"one key is in two namespaces: {keys[key]!r} and {namespace!r}")
    if file and not keys:
        raise ArgumentError(f"{file} has no keys")
    return keys or None


def _read_keys(file: Path) -> Iterator[tuple[str, str]]:
    text = read_user_file(file)
    if text.lstrip().startswith(("{", "[")):
        try:
            pairs = json.loads(text, object_pairs_hook=tuple)
        except (ValueError, RecursionError) as error:
            raise ArgumentError(f"{file} is not valid JSON: {error}") from None
        if not isinstance(pairs, tuple) or not all(isinstance(name, str) for _, name in pairs):
            raise ArgumentError(f"{file} must be a JSON object from each key to its namespace")
        yield from (_checked(f"{file}, entry {n}", *pair) for n, pair in enumerate(pairs, 1))
        return
    for number, line in enumerate(text.splitlines(), 1):
        words = re.sub(r"(^|\s)#.*", "", line).split()
        if len(words) > 2 or any(re.search(r"""[,;"']""", word) for word in words):
            raise ArgumentError(f"{file}, line {number}: expected a key, a space and a namespace")
        if words:
            yield _checked(f"{file}, line {number}", words[0], "".join(words[1:]))


def _checked(where: str, key: str, namespace: str) -> tuple[str, str]:
    """Returns the key and its namespace, unless the key looks like a word or a name.

    A header, a title or swapped columns would otherwise create a key that anyone can guess.
    """
    is_header = namespace.lower() in _NAMESPACE_HEADERS and not re.search(r"\d|^sk-", key)
    is_swapped = _looks_like_key(namespace) and not _looks_like_key(key)
    if is_header or is_swapped or _is_guessable(key):
        raise ArgumentError(
            f"{where}: this is a word or a name, and not a key. Remove any header, and put each "
            "key before its namespace. To make a key, run: openssl rand -hex 24"
        )
    return key, namespace


def _looks_like_key(text: str) -> bool:
    """Returns whether the text starts with "sk-", or has a long stretch of mixed characters."""
    stretches = re.findall(r"[A-Za-z0-9]{12,}", text)
    changes = r"(?=[a-z][A-Z]|[A-Za-z]\d|\d[A-Za-z])"
    return text.startswith("sk-") or any(len(re.findall(changes, one)) >= 4 for one in stretches)


def _is_guessable(key: str) -> bool:
    """Returns whether the key is only words and numbers, as in "team-a", "tenant2" or "API_key"."""
    if _looks_like_key(key):
        return False
    parts = re.findall(r"[a-z0-9]+", key.lower())
    if set(parts) <= _HEADER_WORDS:
        return True
    if not _KEY_WORDS.isdisjoint(parts):  # A name such as "alice-key" was meant as a key.
        return False
    is_words = all(re.fullmatch(rf"[a-z]{{0,{_LONGEST_WORD}}}\d{{0,8}}", part) for part in parts)
    return is_words and not re.fullmatch(r"[A-Za-z]\d+", key)
