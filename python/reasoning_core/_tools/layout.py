"""The ways in which a turn with calls, and its results, can be given to a chat template."""

import dataclasses
import itertools
import json
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from .._results import ToolCall, as_field
from .syntax import Syntax, filled

Message = dict[str, Any]
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


class ThinkingMarkers(NamedTuple):
    open: str
    close: str
    after_close: str


@dataclasses.dataclass(frozen=True)
class Turn:
    """An assistant's message with calls, and the results that follow it."""

    reasoning: str
    content: str
    calls: list[ToolCall]
    results: list[Message]
    first_index: int = 0
    """The number of calls that the chat has before this turn."""
    others: Message = dataclasses.field(default_factory=dict)
    """The other keys of the assistant's message."""


@dataclasses.dataclass(frozen=True)
class Layout:
    calls: Literal["field", "text", "one_by_one"]
    """Calls go in the field `tool_calls`, or into the content, or each in a message of its own."""
    content: Literal["with_calls", "before", "in_thinking"]
    thinking: Literal["field", "text"]
    result_role: str

    def messages(
        self, turn: Turn, syntax: Syntax | None, markers: ThinkingMarkers
    ) -> list[Message]:
        said = self._said(turn, markers)
        before, last = [], said
        if self.content == "before":
            before, last = [said], {"role": "assistant", "content": ""}
        if self.calls == "text":
            assert syntax
            return [*before, *self._as_text(last, turn, syntax)]
        calls = [as_field(call) for call in turn.calls]
        if self.calls == "field":
            return [*before, last | {"tool_calls": calls}, *turn.results]
        messages = before
        for call, result in itertools.zip_longest(calls, turn.results):
            messages += [last | {"tool_calls": [call]}] if call else []
            messages += [result] if result else []
            last = {"role": "assistant", "content": ""}
        return messages

    def _said(self, turn: Turn, markers: ThinkingMarkers) -> Message:
        """Returns the assistant's message, without its calls."""
        reasoning, content = turn.reasoning, turn.content
        if self.content == "in_thinking":
            reasoning, content = "\n\n".join(filter(None, [reasoning, content])), ""
        if self.thinking == "text":
            gap = "" if content[:1].isspace() else markers.after_close
            reasoning, content = "", f"{markers.open}{reasoning}{markers.close}{gap}{content}"
        fields = dict.fromkeys(REASONING_KEYS, reasoning) if reasoning else {}
        return turn.others | {"role": "assistant", "content": content} | fields

    def _as_text(self, said: Message, turn: Turn, syntax: Syntax) -> Iterator[Message]:
        has_words = turn.content.strip() and self.content == "with_calls"
        gap = "\n" if has_words and "\n" in syntax.call[0] else ""
        yield said | {"content": said["content"] + gap + syntax.write(turn.calls, turn.first_index)}
        for result in turn.results:
            given = result["content"]
            text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            kept = result if self.result_role == "tool" else {}
            yield kept | {"role": self.result_role, "content": filled(syntax.result, result=text)}


def layouts(syntax: Syntax | None, trusts_field: bool) -> Iterator[Layout]:
    """Yields every layout, starting with those that leave the most to the template."""
    ways: list[tuple[Any, str]] = [("field", "tool")] if trusts_field else []
    if syntax and syntax.between is not None:
        ways += [("text", role) for role in dict.fromkeys([syntax.result_role, "user"])]
    ways += [("one_by_one", "tool")] if trusts_field else []
    for calls, role in ways:
        for content in ("with_calls", "before", "in_thinking"):
            for thinking in ("field", "text"):
                yield Layout(calls, content, thinking, role)
