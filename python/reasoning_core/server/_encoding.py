"""Encodes JSON while it is being sent, so that a long reply is never whole in memory."""

import itertools
import json
import secrets
from collections.abc import Iterable, Iterator

# The work of encoding is counted in entries. An entry, such as one token's log-probability, takes a
# few microseconds. Work of up to ENTRIES_ON_EVENT_LOOP is done at once on the event loop.
ENTRIES_ON_EVENT_LOOP = 256
_ENTRIES_IN_BATCH = 1024
_CHARACTERS_IN_BATCH = 2**16
_PLACEHOLDER = secrets.token_hex(16)


class LazyArray:
    """A JSON array that is encoded in batches. It consumes its items, so it can be encoded once."""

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
    """A JSON string that may be very long, and so is encoded in pieces."""

    def __init__(self, text: str) -> None:
        self._text = text

    def pieces(self) -> Iterator[str]:
        yield '"'
        for start in range(0, len(self._text), _CHARACTERS_IN_BATCH):
            yield json.dumps(self._text[start : start + _CHARACTERS_IN_BATCH])[1:-1]
        yield '"'


Lazy = LazyArray | LazyText


def array(items: Iterable[object], count: int, entries: int = 1) -> list[object] | LazyArray:
    """Returns a list if the items are few, and a LazyArray otherwise.

    There are `count` items, and each costs `entries` to encode.
    """
    if count * entries <= ENTRIES_ON_EVENT_LOOP:
        return list(items)
    return LazyArray(items, max(1, _ENTRIES_IN_BATCH // entries))


def outline(value: object) -> tuple[str, list[Lazy]]:
    """Returns the value's JSON with a placeholder for each lazy part, and a list of those parts."""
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
    """Yields the JSON of an `outline` in pieces, with each placeholder replaced by its part."""
    first, *rest = text.split(f'"{_PLACEHOLDER}"')
    yield first
    for lazy, after in zip(parts, rest, strict=True):
        yield from lazy.pieces()
        yield after


def next_block(source: Iterator[str], size: int) -> bytes:
    """Joins pieces into a block of at least `size` bytes.

    The last block may be shorter, and the blocks after it are empty.
    """
    taken: list[str] = []
    while size > 0 and (piece := next(source, None)) is not None:
        taken.append(piece)
        size -= len(piece)
    return "".join(taken).encode()
