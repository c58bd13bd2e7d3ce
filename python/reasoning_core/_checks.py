"""Checks the types of arguments. The core checks a value's range once it fits its C++ type."""

import difflib
import numbers
import operator
import os
import re
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NoReturn, TypeVar

from ._errors import ArgumentError, ArgumentTypeError

_T = TypeVar("_T")
_INT32 = range(-(2**31), 2**31)
_MAX_NESTING = 64
_SIZE = re.compile(r"\s*(\d{1,20}(?:\.\d*)?|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def wrong_type(name: str, expected: str, value: object) -> NoReturn:
    raise ArgumentTypeError(
        f"{name} must be {expected}, got {type(value).__name__} {reprlib.repr(value)}"
    )


def hint(name: str, known: Collection[str]) -> str:
    """Returns a sentence that suggests the closest known name, or else lists all known names."""
    close = difflib.get_close_matches(name, known, n=1)
    return f"Did you mean {close[0]}?" if close else f"Known: {', '.join(sorted(known))}."


def integer(name: str, value: Any, allowed: range = _INT32) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        wrong_type(name, "an integer", value)
    if number not in allowed:
        raise ArgumentError(f"{name} must be from {allowed[0]} to {allowed[-1]}, got {number}")
    return number


def count(name: str, value: object) -> int:
    return integer(name, value, range(2**31))


def quota(value: object) -> int | None:
    return None if value is None else integer("a quota", value, range(2**63))


def real(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        wrong_type(name, "a number", value)
    try:
        return float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large") from None


def flag(name: str, value: object) -> bool:
    is_numpy_bool = (type(value).__module__, type(value).__name__.rstrip("_")) == ("numpy", "bool")
    if not (isinstance(value, bool) or is_numpy_bool):
        wrong_type(name, "True or False", value)
    return bool(value)


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        wrong_type(name, "a string", value)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise ArgumentError(
            f"{name} is not valid Unicode: it has a lone surrogate at index {error.start}"
        ) from None
    return value


def api_key(name: str, value: object) -> str:
    """Checks an API key. The error never quotes the key, which is a secret."""
    if not isinstance(value, str) or not re.fullmatch(r"[!-~]+", value):
        raise ArgumentError(f"{name} must be printable ASCII, without spaces, and not empty")
    return value


def scorer(value: object) -> None:
    if isinstance(value, type) or not callable(value):
        expected = "a function of a node, such as search.logprob or search.Judge()"
        wrong_type("a scorer", expected, value)


def choice(name: str, value: object, *allowed: str) -> str:
    if not isinstance(value, str) or value not in allowed:
        raise ArgumentError(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}")
    return value


def path(name: str, value: object) -> bytes:
    """Returns the path in the file system's encoding, with ~ expanded."""
    if not isinstance(value, str | os.PathLike):
        wrong_type(name, "a path", value)
    encoded = os.fsencode(os.path.expanduser(value))  # noqa: PTH111, which would turn "" into ".".
    if not encoded or b"\0" in encoded:
        raise ArgumentError(f"{name} must be a path, got {reprlib.repr(value)}")
    return encoded


def optional(check: Callable[[str, Any], _T], name: str, value: object) -> _T | None:
    return None if value is None else check(name, value)


def device(value: object) -> str:
    """Checks a device's name early, since the core checks it only after the model's download."""
    name = text("device", value)
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,4}(,[0-9]{1,4})*)?", name):
        raise ArgumentError(
            'device must be "auto", "cpu", "cuda" or such as "cuda:1" or "cuda:0,1", '
            f"got {reprlib.repr(name)}"
        )
    return name


def items(name: str, value: object, expected: str) -> list[Any]:
    if isinstance(value, str | bytes | bytearray | Mapping) or not isinstance(value, Iterable):
        wrong_type(name, expected, value)
    return list(value)


def instances(name: str, value: object, kind: Any, expected: str, each: str) -> list[Any]:
    listed = items(name, value, expected)
    for item in listed:
        if not isinstance(item, kind):
            wrong_type(f"each of {name}", each, item)
    return listed


def token_ids(name: str, value: object, expected: str = "a list of token ids") -> list[int]:
    ids = items(name, value, expected)
    if all(type(token) is int and token in _INT32 for token in ids):
        return ids
    return [integer(f"each token id in {name}", token) for token in ids]


def plain(name: str, value: object, depth: int = 0) -> Any:
    """Returns a deep copy that has only JSON's types, and raises if the value has any other."""
    if depth > _MAX_NESTING:
        raise ArgumentError(f"{name} nests deeper than the limit of {_MAX_NESTING} levels")
    if isinstance(value, Mapping):
        return {plain(name, key): plain(name, item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(name, item, depth + 1) for item in value]
    if isinstance(value, str):
        return str.__str__(value)
    if not isinstance(value, bool | int | float | None):
        wrong_type(f"everything in {name}", "a dict, list, string, number or None", value)
    return value


def size(name: str, value: object) -> int:
    """Returns a number of bytes, given as a number or as text such as "2GiB" or "500 mb"."""
    if isinstance(value, str):
        match = _SIZE.fullmatch(value)
        if not match:
            raise ArgumentError(f'{name} must be a size such as "2GiB" or "500MB", got {value!r}')
        amount, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        value = int(float(amount) * (1024 if binary else 1000) ** power)
    elif isinstance(value, float):
        if not value.is_integer():
            wrong_type(name, 'a number of bytes, or such as "2GiB"', value)
        value = int(value)
    return integer(name, value, range(2**63))


def refuse_media(name: str) -> None:
    """Raises if this type or key shows that a message's part holds something other than text."""
    medium = name.removeprefix("input_").partition("_")[0].removesuffix("s")
    if medium in ("image", "video", "audio", "inline"):
        raise ArgumentError(
            f"a message has {medium} content ({name}), but this engine reads only text. Of a model "
            "that also sees images, only the text model is loaded."
        )
