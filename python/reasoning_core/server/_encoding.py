"""JSON that is made while it is sent, so that a long reply is never whole in memory."""

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator

# Work is counted in entries, such as one token's log-probability. Each takes a few microseconds.
ENTRIES_IN_PLACE = 256
_ENTRIES_IN_BATCH = 1024
_CHARACTERS_IN_BATCH = 2**16
_PLACEHOLDER = secrets.token_hex(16)


class LazyArray:
    """It can be encoded once."""

    def __init__(self, items: Iterable[object], batch: int) -> None:
        self._items = iter(items)
        self._batch = batch

    def pieces(self) -> Iterator[str]:
        separator = "["
        while items := list(itertools.islice(self._items, self._batch)):
            text, parts = outline(items)
            yield separator
            yield from pieces(text[1:-1], parts)
            separator = ","
        yield "]" if separator == "," else "[]"


class LazyText:
    """A string that may be very long."""

    def __init__(self, text: str) -> None:
        self._text = text

    def pieces(self) -> Iterator[str]:
        yield '"'
        for start in range(0, len(self._text), _CHARACTERS_IN_BATCH):
            yield json.dumps(self._text[start : start + _CHARACTERS_IN_BATCH])[1:-1]
        yield '"'


Lazy = LazyArray | LazyText


def array(items: Iterable[object], count: int, entries: int = 1) -> list[object] | LazyArray:
    """Of `count` items, each with so many `entries`. A short one is made at once."""
    if count * entries <= ENTRIES_IN_PLACE:
        return list(items)
    return LazyArray(items, max(1, _ENTRIES_IN_BATCH // entries))


def outline(value: object) -> tuple[str, list[Lazy]]:
    """Its JSON with a placeholder for each lazy part, and those parts."""
    parts: list[Lazy] = []

    def set_aside(item: object) -> str:
        if not isinstance(item, Lazy):
            raise TypeError(f"JSON has no {type(item).__name__}")
        parts.append(item)
        return _PLACEHOLDER

    text = json.dumps(
        value, separators=(",", ":"), allow_nan=False, check_circular=False, default=set_aside
    )
    return text, parts


def pieces(text: str, parts: list[Lazy]) -> Iterator[str]:
    """Fills in an outline."""
    first, *rest = text.split(f'"{_PLACEHOLDER}"')
    yield first
    for lazy, after in zip(parts, rest, strict=True):
        yield from lazy.pieces()
        yield after


def next_block(source: Iterator[str], size: int) -> bytes:
    """At least `size` bytes, until the last. It is empty once there is no more."""
    taken: list[str] = []
    while size > 0 and (piece := next(source, None)) is not None:
        taken.append(piece)
        size -= len(piece)
    return "".join(taken).encode()
