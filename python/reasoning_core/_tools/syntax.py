"""Writes tool calls as a family's models write them."""

import dataclasses
import re
import string
from collections.abc import Sequence
from typing import Any, Literal

from .._results import ToolCall
from .values import as_json


def filled(template: str, **values: object) -> str:
    """Replaces each $name in the template. The values themselves are not searched."""
    return string.Template(template).safe_substitute(values)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Syntax:
    """The fixed text of a format's calls, from which they are written and their grammar is made.

    A response_template has only patterns, which can recognise a call but cannot write one.
    """

    call: Sequence[str]
    """The forms of one call, with $name and $arguments. Calls are written in the first form.

    $index is the call's number in the chat, and $id is that number in nine digits.
    """
    begin: str = ""
    between: str | None = None
    """The text between two calls, or None if a turn has only one."""
    end: str = ""
    lead: str = ""
    """Text that the model may write before its calls, or may leave out."""
    answer: str = ""
    """The header of an answer, in a format where a call is a message of its own."""
    preamble: str = ""
    """The form of a message before a call in such a format, with $text."""
    other_triggers: Sequence[str] = ()
    """Tags that the model may write in place of the first tag of its calls."""
    other_openers: Sequence[str] = ()
    """Further texts that are read as the start of a call, and so are ruled out of free text."""
    parameter: str | None = None
    """The form of one argument, with $key and $value. Without it, $arguments is a JSON object."""
    between_parameters: str = ""
    strings: Literal["json", "raw", "delimited"] = "json"
    """A raw string has no quotes. A delimited one is raw, but stands between two `delimiter`s."""
    delimiter: str = ""
    id: str | None = None
    """The form of a call's id, if the chat template accepts only one."""
    result: str = "$result"
    result_role: str = "tool"
    """`result` and `result_role` give a result's message, where the template writes no calls."""
    tools_key: str | None = None
    """The key of a system message under which the chat template expects the tools, as JSON."""

    def write(self, calls: Sequence[ToolCall], first_index: int = 0) -> str:
        written = [
            filled(self.call[0], arguments=self._arguments(call.arguments), **_names(call, index))
            for index, call in enumerate(calls, first_index)
        ]
        return self.begin + (self.between or "").join(written) + self.end

    def value_end(self) -> str:
        """Returns a pattern for the end of an argument, as an enforced call has it."""
        end = (self.parameter or "").partition("$value")[2]
        return "\n?" * end.startswith("\n") + re.escape(end.lstrip())

    def id_of(self, call: ToolCall, index: int) -> str:
        return call.id if self.id is None else filled(self.id, **_names(call, index))

    def value(self, value: object) -> str:
        if self.strings != "delimited":
            return value if isinstance(value, str) and self.strings == "raw" else as_json(value)
        if isinstance(value, dict):
            return f"{{{self._arguments(value)}}}"
        if isinstance(value, list):
            return f"[{self.between_parameters.join(map(self.value, value))}]"
        return self.delimiter + value + self.delimiter if isinstance(value, str) else as_json(value)

    def _arguments(self, arguments: dict[str, Any]) -> str:
        if self.parameter is None:
            return as_json(arguments)
        return self.between_parameters.join(
            filled(self.parameter, key=key, value=self.value(value))
            for key, value in arguments.items()
        )


def _names(call: ToolCall, index: int) -> dict[str, object]:
    return {"name": call.name, "index": index, "id": f"{index:09}"}
