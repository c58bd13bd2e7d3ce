"""Fits tools, earlier calls and their results to a chat template, so that none of them is lost.

Templates differ widely. Some list no tools, some write no calls or only one a turn, and some drop
the thinking or the text beside a call. So sample turns are rendered on trial, and the layout that
loses least is used for every turn of that shape.
"""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from .. import _checks
from .._errors import ArgumentError
from .._results import ToolCall
from .format import SAMPLE, CallFormat, find_format
from .layout import REASONING_KEYS, Layout, Message, ThinkingMarkers, Turn, layouts
from .schemas import as_schema
from .values import as_json

# This renders messages with tools, and returns "" if the template refuses them.
Render = Callable[[list[Message], list[Any]], str]
_QUESTION, _THOUGHT, _CONTENT, _RESULT = (f"sample7q{word}" for word in "QTCR")
_SAMPLE_SCHEMA = {"type": "object", "properties": {"x": {"type": "integer", "description": "?"}}}
_SAMPLE_TOOL = {
    "type": "function",
    "function": {"name": SAMPLE.name, "description": "?", "parameters": _SAMPLE_SCHEMA},
}
_LISTING = "You can call these functions, given one a line as JSON:\n{tools}\n\nTo call one, write:"
_EXAMPLE = ToolCall("", "its_name", {"a_parameter": "its value"})
_PLAIN_LAYOUT = Layout("field", "with_calls", "field", "tool")


def with_parsed_calls(message: Message) -> Message:
    """Returns the message with each call in OpenAI's form, and its arguments as a dict."""
    calls = _checks.items("tool_calls", message.get("tool_calls", ()), "a list of calls")
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"tool_calls": list(map(_parsed_call, calls))} if calls else rest


def _parsed_call(call: object) -> Message:
    function = as_schema(as_schema(call).get("function", call))
    if not isinstance(call, dict) or not isinstance(function.get("name"), str):
        _checks.wrong_type("each tool call", 'a dict with a "name" and "arguments"', call)
    arguments = given = function.get("arguments") or {}
    try:
        arguments = _checks.plain("arguments", json.loads(given)) if type(given) is str else given
        as_json(arguments)
    except (ValueError, RecursionError):
        arguments = None
    # Clients send back a call that was cut off. Templates need an object, so its text becomes one.
    if not isinstance(arguments, dict):
        arguments = {"arguments": str(given)}
    return {"id": call.get("id"), "function": {"name": function["name"], "arguments": arguments}}


class ToolHistory:
    """What one chat template does with tools. Its methods take messages that are already quoted."""

    def __init__(
        self,
        render: Render,
        source: str,
        tokens: Collection[str],
        own_template: object,
        markers: ThinkingMarkers,
    ) -> None:
        self._render = render
        self._markers = markers
        question = [{"role": "user", "content": _QUESTION}]
        self._lists_tools = SAMPLE.name in render(question, [_SAMPLE_TOOL])
        sample = self._after_question(_PLAIN_LAYOUT.messages(_sample_turn(), None, markers))
        self.format: CallFormat = find_format(sample, source, tokens, own_template)
        self._layout = functools.cache(self._best_layout)

    def shows_tools(self, must_read: bool) -> bool:
        """Returns whether the tools can be left to the template.

        With `must_read`, it must also ask for calls in a format that is known.
        """
        return self._lists_tools and not (self.format.is_guess and must_read)

    @functools.cached_property
    def drops_references(self) -> bool:
        """Whether the template shows schemas without their `$defs`, as gpt-oss's does."""
        named = {"$defs": {"x": {"type": "string", "enum": [_RESULT]}}}
        schema = _SAMPLE_SCHEMA | named | {"properties": {"x": {"$ref": "#/$defs/x"}}}
        function = {"name": SAMPLE.name, "description": "?", "parameters": schema}
        question = [{"role": "user", "content": _QUESTION}]
        return _RESULT not in self._render(question, [{"type": "function", "function": function}])

    def describe(self, chat: list[Message], tools: list[Any]) -> list[Message]:
        """Returns the chat with the tools, and an example of a call, in its system message."""
        syntax = self.format.syntax
        if not syntax:
            raise ArgumentError(
                "this model's chat template would leave the tools out. Describe them in a message."
            )
        functions = [as_schema(tool).get("function", tool) for tool in tools]
        listing = _LISTING.format(tools="\n".join(map(as_json, functions)))
        system: Message = {"role": "system", "content": ""}
        if chat[0]["role"] == "system" and isinstance(chat[0]["content"], str):
            system, *chat = chat
        if syntax.tools_key:
            listing, system = (
                "To call a function, write:",
                system | {syntax.tools_key: as_json(functions)},
            )
        parts = [system["content"], f"{listing}\n{syntax.write([_EXAMPLE])}"]
        return [system | {"content": "\n\n".join(filter(None, parts))}, *chat]

    def fit(self, chat: list[Message], must_read: bool, first_index: int = 0) -> list[Message]:
        """Returns the chat with each turn that has calls in the layout that suits the template."""
        last_question = max((at for at, one in enumerate(chat) if one["role"] == "user"), default=0)
        fitted = []
        for place, part in self._turns(chat, first_index):
            if isinstance(part, Turn):
                # Templates drop the thinking before the last question on purpose.
                needs_thought = bool(part.reasoning) and place > last_question
                layout = self._layout(
                    needs_thought, bool(part.content), len(part.calls) > 1, must_read
                )
                turn = self._unpadded(part) if layout.thinking == "field" else part
                fitted += layout.messages(turn, self.format.syntax, self._markers)
            else:
                fitted.append(part)
        return fitted

    def after_calls(self, text: str, calls: Sequence[ToolCall], first_index: int) -> str | None:
        """Returns what follows the first turn of a text, which `fit` made from these calls."""
        is_split = self._layout(False, False, len(calls) > 1, True).calls == "one_by_one"
        end = self.format.end_of_calls(text, calls[:1] if is_split else calls, first_index)
        return None if end is None else text[end:]

    def calls_in(self, text: str) -> int:
        """Counts the calls in a text, for a format that numbers them, and otherwise returns 0."""
        form = self.format.syntax.call[0] if self.format.syntax else ""
        return text.count(form.partition("$")[0]) if "$index" in form else 0

    def _turns(self, chat: list[Message], index: int) -> Iterator[tuple[int, Turn | Message]]:
        """Yields the chat's messages with their places, with a Turn for a call and its results."""
        place = 0
        while place < len(chat):
            message, end = chat[place], place + 1
            if "tool_calls" in message and isinstance(message.get("content", ""), str):
                while end < len(chat) and chat[end]["role"] == "tool":
                    end += 1
                yield place, self._turn(message, chat[place + 1 : end], index)
                index += len(message["tool_calls"])
            else:
                yield place, message
            place = end

    def _turn(self, message: Message, results: list[Message], first_index: int) -> Turn:
        calls = []
        new_ids: dict[str, tuple[int, str]] = {}
        for index, given in enumerate(message["tool_calls"], first_index):
            call = ToolCall(str(given["id"] or f"{index:09}"), **given["function"])
            new_id = self.format.syntax.id_of(call, index) if self.format.syntax else call.id
            calls.append(dataclasses.replace(call, id=new_id))
            new_ids.setdefault(call.id, (index, new_id))
        # Most templates show no ids, so the model can match results with calls only by their order.
        answered = [str(result.get("tool_call_id")) for result in results]
        if len(new_ids) == len(calls) and all(one in new_ids for one in answered):
            pairs = sorted(zip(answered, results, strict=True), key=lambda pair: new_ids[pair[0]])
            results = [result | {"tool_call_id": new_ids[one][1]} for one, result in pairs]
        else:
            results = [
                result | {"tool_call_id": call.id} if call else result
                for result, call in zip(results, itertools.chain(calls, itertools.repeat(None)))  # noqa: B905
            ]
        known = ("role", "content", "tool_calls", *REASONING_KEYS)
        others = {key: value for key, value in message.items() if key not in known}
        reasoning = str(message.get("reasoning_content", ""))
        return Turn(reasoning, message.get("content", ""), calls, results, first_index, others)

    def _unpadded(self, turn: Turn) -> Turn:
        """Removes the line breaks that the template adds, so the prompt repeats the reply."""
        if not turn.reasoning:
            return turn
        before_thought, after_thought, before_content = self._padding
        reasoning = turn.reasoning.removeprefix(before_thought).removesuffix(after_thought)
        content = turn.content.removeprefix(before_content)
        return dataclasses.replace(turn, reasoning=reasoning, content=content)

    @functools.cached_property
    def _padding(self) -> tuple[str, str, str]:
        text = self._trial(self._layout(True, True, False, False), _sample_turn(True, True))
        found = re.search(rf"(\n*){_THOUGHT}(\n*)\S+?(\n*){_CONTENT}", text)
        return (found[1], found[2], found[3]) if found else ("", "", "")

    def _best_layout(
        self, thinks: bool, speaks: bool, has_several: bool, must_read: bool
    ) -> Layout:
        turn = _sample_turn(thinks, speaks, has_several)
        trusts_field = not self.format.is_guess or self.shows_tools(must_read)
        candidates = [
            layout
            for layout in layouts(self.format.syntax, trusts_field)
            if (speaks or layout.content == "with_calls") and (thinks or layout.thinking == "field")
        ]
        return max(candidates, key=lambda layout: self._kept(layout, turn))

    def _kept(self, layout: Layout, turn: Turn) -> tuple[bool, ...]:
        """Says which parts of the turn come through the template, the most important first."""
        text = self._trial(layout, turn)
        before_calls = text.partition(SAMPLE.name)[0]
        has_two_thoughts = layout.thinking == "text" and before_calls.count(self._markers.close) > 1
        return (
            all(call.name in text for call in turn.calls),
            all(result["content"] in text for result in turn.results),
            turn.content in before_calls,
            turn.reasoning in before_calls and not has_two_thoughts,
        )

    def _trial(self, layout: Layout, turn: Turn) -> str:
        return self._after_question(layout.messages(turn, self.format.syntax, self._markers))

    def _after_question(self, messages: list[Message]) -> str:
        chat = [{"role": "user", "content": _QUESTION}, *messages]
        return self._render(chat, [_SAMPLE_TOOL]).partition(_QUESTION)[2]


def _sample_turn(thinks: bool = False, speaks: bool = False, has_several: bool = False) -> Turn:
    calls = [SAMPLE, ToolCall("000000001", "probe_8q", {"x": 2})][: 1 + has_several]
    results = [
        {"role": "tool", "content": f"{_RESULT}{call.id}", "tool_call_id": call.id}
        for call in calls
    ]
    return Turn(_THOUGHT * thinks, _CONTENT * speaks, calls, results)
