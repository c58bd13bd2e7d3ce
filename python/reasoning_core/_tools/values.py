"""Reads values in JSON and its dialects, and writes them as standard JSON while they arrive."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import regex

from . import schemas
from .scanner import Delimiter, Parsing, Scanner

Write = Callable[[str], object]
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_DEEPEST = 48
_SCALAR = Delimiter(r"[\w.+-]{1,512}")
_BARE_KEY = Delimiter(r"[^:{}\[\],]{1,256}")
_STANDARD = regex.compile(r'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt])++')
_ESCAPE = Delimiter(
    r"u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|u[[:xdigit:]]{4}|."
)


class Malformed(Exception):
    """The text is not a call after all."""


class Quotes(NamedTuple):
    """One way of writing a string. `end` finds its closing quote, or a backslash that escapes."""

    start: Delimiter
    end: Delimiter

    @classmethod
    def escaping(cls, quote: str) -> "Quotes":
        return cls(Delimiter(quote), Delimiter(rf"{quote}|(?P<escape>\\)"))

    @classmethod
    def raw(cls, opening: str, closing: str) -> "Quotes":
        return cls(Delimiter(regex.escape(opening)), Delimiter(regex.escape(closing)))


DOUBLE_QUOTES, SINGLE_QUOTES = Quotes.escaping('"'), Quotes.escaping("'")


class Notation(NamedTuple):
    """A dialect of JSON."""

    quotes: Sequence[Quotes] = (DOUBLE_QUOTES,)
    has_bare_keys: bool = False


def as_json(value: object) -> str:
    return _ENCODER.encode(value)


def escaped(text: str) -> str:
    """Returns the text as it stands within a JSON string."""
    return as_json(text)[1:-1]


def require(condition: object) -> None:
    if not condition:
        raise Malformed


def parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise Malformed from None


def _unescaped(escape: str) -> str:
    if escape == "'":
        return escape
    try:
        character: str = json.loads(f'"\\{escape}"')
    except ValueError:
        return f"\\{escape}"  # The model meant a backslash, as in a regular expression.
    return "\ufffd" if "\ud800" <= character <= "\udfff" else character


class ValueReader:
    """Reads values from a scanner. Each method raises Malformed if the text is anything else."""

    def __init__(self, scanner: Scanner, notation: Notation) -> None:
        self._scanner = scanner
        self._notation = notation

    def value(self, write: Write, depth: int = 0) -> Parsing[None]:
        scanner = self._scanner
        require(depth < _DEEPEST)
        if (yield from scanner.skip("{")):
            write("{")
            yield from self.members(write, lambda _: self.value(write, depth + 1))
            write("}")
        elif (yield from scanner.skip("[")):
            write("[")
            yield from self.sequence("]", write, lambda: self.value(write, depth + 1))
            write("]")
        elif quotes := (yield from self._opening_quotes()):
            write('"')
            yield from self._rest_of_string(quotes, lambda text: write(escaped(text)))
            write('"')
        else:
            write(as_json((yield from self._scalar())))

    def whole_value(self) -> Parsing[Any]:
        pieces: list[str] = []
        yield from self.value(pieces.append)
        return parsed("".join(pieces))

    def argument(self, write: Write, types: set[str]) -> Parsing[None]:
        """Reads a value, and corrects its type if it is a quoted number or the like."""
        first = yield from self._scanner.peek()
        is_scalar = first.isalnum() or first == "-"
        if not types or first in "{[" or ("string" in types and not is_scalar):
            yield from self.value(write)
        else:
            write(as_json(with_type((yield from self.whole_value()), types)))

    def members(self, write: Write, read_value: Callable[[str], Parsing[None]]) -> Parsing[None]:
        """Reads the rest of an object whose opening brace is passed, and writes no braces."""

        def member() -> Parsing[None]:
            key = yield from self._key()
            require((yield from self._scanner.skip(":")))
            write(f"{as_json(key)}: ")
            yield from read_value(key)

        yield from self.sequence("}", write, member)

    def sequence(self, end: str, write: Write, item: Callable[[], Parsing[None]]) -> Parsing[None]:
        """Reads items with commas between them, and passes the character `end` after them."""
        if (yield from self._scanner.skip(end)):
            return
        yield from item()
        while (yield from self._scanner.skip(",")):
            write(", ")
            yield from item()
        require((yield from self._scanner.skip(end)))

    def _key(self) -> Parsing[str]:
        yield from self._scanner.peek()
        if quotes := (yield from self._opening_quotes()):
            pieces: list[str] = []
            yield from self._rest_of_string(quotes, pieces.append)
            return "".join(pieces)
        require(self._notation.has_bare_keys)
        if not (found := (yield from self._scanner.match(_BARE_KEY))):
            raise Malformed
        return found[0].strip()

    def _opening_quotes(self) -> Parsing[Quotes | None]:
        for quotes in self._notation.quotes:
            if (yield from self._scanner.match(quotes.start)):
                return quotes
        return None

    def _rest_of_string(self, quotes: Quotes, take: Write) -> Parsing[None]:
        scanner = self._scanner
        while True:
            if quotes is DOUBLE_QUOTES:
                yield from self._standard_characters(take)
            found = yield from scanner.until([quotes.end], lambda a, b: take(scanner.text[a:b]))
            if not found:
                raise Malformed
            if not found[1].lastgroup:
                return
            if escape := (yield from scanner.match(_ESCAPE)):
                take(_unescaped(escape[0]))

    def _standard_characters(self, take: Write) -> Parsing[None]:
        """Passes as much of a string as the json module can decode at once, for speed."""
        scanner = self._scanner
        while True:
            if found := _STANDARD.match(scanner.text, scanner.at):
                take(json.loads(f'"{found[0]}"'))
                scanner.at = found.end()
            if scanner.at < len(scanner.text) or scanner.has_ended:
                return
            yield

    def _scalar(self) -> Parsing[object]:
        if not (found := (yield from self._scanner.match(_SCALAR))):
            raise Malformed
        value = schemas.typed(found[0], set())
        require(not isinstance(value, str))
        return value


def with_type(value: object, types: set[str]) -> object:
    """Returns the value with one of the types, if that takes only adding or removing quotes."""
    if not types or isinstance(value, dict | list | None):
        return value
    if isinstance(value, str):
        return value if "string" in types else schemas.typed(value, types)
    converted = schemas.typed(as_json(value), types)
    return value if isinstance(converted, str) and "string" not in types else converted
