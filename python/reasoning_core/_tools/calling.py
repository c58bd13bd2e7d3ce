"""Joins a model's format with a request's options, to enforce its calls and to read them."""

import hashlib
import re

from .._errors import ArgumentError
from .._results import ToolCall
from .format import CallFormat
from .grammar import grammar_of
from .lark import SpecialTokens
from .reader import CallReader, Markup
from .scanner import Delimiter
from .toolset import Toolset

_USUAL_NAME = re.compile(r"[\w.:-]{1,128}")


class Calling:
    """The tool calling of one request or tree, which allows at least one tool."""

    def __init__(
        self, call_format: CallFormat, special: SpecialTokens, tools: Toolset, shows_special: bool
    ) -> None:
        self._format = call_format
        self._special = special
        self._tools = tools
        self._shows_special = shows_special
        for name in tools.offered:
            if not _USUAL_NAME.fullmatch(name):
                self._check_name(name)

    def _check_name(self, name: str) -> None:
        if syntax := self._format.syntax:
            text = syntax.write([ToolCall("", name, {})])
            if not self.read(None, (text, bytes(len(text)), True))[1]:
                raise ArgumentError(
                    f"this model cannot call a tool named {name[:200]!r}. Use only letters, digits "
                    "and _ . : - in the name."
                )

    def grammar(self, otherwise: str | None) -> str | None:
        """Returns the grammar for calls or an answer of `otherwise`, or None if none is needed."""
        if not self._tools.needs_grammar and otherwise is None:
            return None
        if not self._format.syntax:
            raise ArgumentError(
                "this model's calls cannot be enforced, since only its response_template describes "
                'them. Use tool_choice "auto" with parallel calls, and no strict tool or format.'
            )
        return grammar_of(self._tools, self._format.syntax, self._special, otherwise)

    def reader(self, key: object, earlier: str = "") -> CallReader:
        """Returns a reader for a turn that has the markup `earlier` so far.

        The ids of the calls follow from `key`, so that they are the same each time it is read.
        """
        reader = CallReader(
            self._format.template,
            {name: tool.parameters for name, tool in self._tools.offered.items()},
            lambda number: f"call_{hashlib.sha256(repr((key, number)).encode()).hexdigest()[:24]}",
            None if self._shows_special else self._special.pattern,
            self._exact_tails(),
        )
        reader.catch_up(earlier)
        return reader

    def _exact_tails(self) -> dict[str, Delimiter]:
        syntax = self._format.syntax
        if not syntax or not self._format.template.tag:
            return {}
        strict = [tool.name for tool in self._tools.allowed if tool.is_strict]
        return dict.fromkeys(strict, Delimiter(syntax.value_end()))

    def read(self, key: object, markup: Markup, earlier: str = "") -> tuple[str, list[ToolCall]]:
        """Returns the content of `markup`, and the calls of the whole turn."""
        reader = self.reader(key, earlier)
        return reader.read(markup, is_last=True)[0], reader.calls
