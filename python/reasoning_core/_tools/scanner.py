"""Matches patterns in text that arrives in pieces, with the same result wherever it is cut.

The parsers that use a Scanner are generators. They yield whenever they need more text, so they are
written as if all of it were there, and look at each character a bounded number of times.
"""

import itertools
import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

import regex

_T = TypeVar("_T")
Parsing = Generator[None, None, _T]
# This matches a tag that may open calls, such as <tool_call> or [TOOL_CALLS].
TAG = re.compile(r"<[^<>]+>|\[[A-Z_]+\]")
# No delimiter is longer than this, so no search starts further back in the text.
_LONGEST_DELIMITER = 1024


class Delimiter:
    """A pattern, and a way to tell where the text so far is too short to decide it."""

    def __init__(self, pattern: str) -> None:
        self.whole = regex.compile(pattern, regex.DOTALL)
        # This never matches, so a partial match shows that some attempt ran into the text's end.
        self.undecided = regex.compile(f"(?:{pattern})(*FAIL)", regex.DOTALL)


class Scanner:
    """A position in a growing text. Each character has a flag that says whether it is shown."""

    def __init__(self) -> None:
        self.text = ""
        self.shown = b""
        self.at = 0
        self.has_ended = False
        self.keeps_after = 0
        """Text before this offset is never kept, since its reader already has it."""
        self._dropped = 0
        self._kept: list[str] = []
        self._kept_from: int | None = None

    @property
    def offset(self) -> int:
        """The number of characters that have been passed since the very start."""
        return self._dropped + self.at

    def add(self, text: str, shown: bytes) -> None:
        # One passed character stays, so that \A does not match in the middle of the text.
        drop = max(0, self.at - 1)
        if self._kept_from is not None:
            self._kept.append(self._passed_since(self._kept_from))
            self._kept_from = self.at - drop
        self.text, self.shown = self.text[drop:] + text, self.shown[drop:] + shown
        self.at -= drop
        self._dropped += drop

    def shown_text(self, start: int, end: int) -> str:
        text, shown = self.text[start:end], self.shown[start:end]
        return "".join(itertools.compress(text, shown)) if 0 in shown else text

    def keep_from(self, start: int) -> None:
        """Starts to keep what is passed, in case it turns out to be ordinary text."""
        self._kept, self._kept_from = [], start

    def take_kept(self) -> str:
        """Returns what was passed since `keep_from`, shown or not, and stops keeping it."""
        assert self._kept_from is not None
        kept = "".join(self._kept) + self._passed_since(self._kept_from)
        self._kept, self._kept_from = [], None
        return kept

    def _passed_since(self, start: int) -> str:
        return self.text[max(start, self.keeps_after - self._dropped) : self.at]

    def peek(self) -> Parsing[str]:
        """Returns the next character that is not white space, or "" at the end of the text."""
        while True:
            while self.at < len(self.text) and self.text[self.at] in " \t\r\n":
                self.at += 1
            if self.at < len(self.text) or self.has_ended:
                return self.text[self.at : self.at + 1]
            yield

    def skip(self, characters: str) -> Parsing[bool]:
        """Passes white space, and then the next character if it is one of `characters`."""
        found = yield from self.peek()
        is_wanted = bool(found) and found in characters
        self.at += is_wanted
        return is_wanted

    def match(self, delimiter: Delimiter) -> Parsing[regex.Match[str] | None]:
        """Passes the delimiter if it comes next."""
        while (
            not self.has_ended
            and len(self.text) - self.at <= _LONGEST_DELIMITER
            and delimiter.undecided.match(self.text, self.at, partial=True)
        ):
            yield
        if found := delimiter.whole.match(self.text, self.at):
            self.at = found.end()
        return found

    def skip_unfinished(self, delimiter: Delimiter) -> None:
        """Passes the rest of the text, if it ended in the middle of the delimiter."""
        if self.has_ended and delimiter.whole.match(self.text, self.at, partial=True):
            self.at = len(self.text)

    def until(
        self, delimiters: Sequence[Delimiter], take: Callable[[int, int], object]
    ) -> Parsing[tuple[Delimiter, regex.Match[str]] | None]:
        """Passes the text through the first delimiter, and returns it, or None if there is none.

        `take` gets the start and the end of each piece of `text` before the delimiter.
        """
        while True:
            matches = [(one, one.whole.search(self.text, self.at)) for one in delimiters]
            first = min(
                ((one, found) for one, found in matches if found),
                key=lambda pair: pair[1].start(),
                default=None,
            )
            undecided = min(self._first_undecided(one, first and first[1]) for one in delimiters)
            if first and first[1].start() < undecided:
                take(self.at, first[1].start())
                self.at = first[1].end()
                return first
            end = min(undecided, len(self.text))
            take(self.at, end)
            self.at = end
            if self.has_ended:
                return None
            yield

    def _first_undecided(self, delimiter: Delimiter, first: regex.Match[str] | None) -> int:
        """Returns the first position at which more text could change the delimiter's verdict."""
        start = max(self.at, len(self.text) - _LONGEST_DELIMITER)
        if self.has_ended or (first and first.start() < start):
            return len(self.text) + 1
        found = delimiter.undecided.search(self.text, start, partial=True)
        return found.start() if found else len(self.text)
