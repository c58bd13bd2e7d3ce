"""Converts a request's messages and tools into what the model's chat template can take."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import reasoning_core as rc

from ._bodies import Call, Message, Tool
from ._errors import invalid
from ._tools import BARE, TAGGED, Dialect

_INSTRUCTION = (
    "You can call these functions, given one a line as JSON:\n{tools}\n\n"
    "To call one, write:\n{example}"
)
_MOST_BRACKETS = 2**17
_PROBE = "probe_7q"
_QUESTION = {"role": "user", "content": "?"}

Plain = dict[str, Any]


class Template:
    """Finds out how the chat template handles tools, by rendering sample chats.

    Whatever the template would drop, or would write in a form that the server cannot parse, is put
    into the messages as text instead.
    """

    def __init__(self, gen: rc.Generator) -> None:
        self._gen = gen

    @property
    def dialect(self) -> Dialect:
        return self._own_dialect or TAGGED

    def prepare(
        self, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> tuple[list[Plain], list[Plain] | None]:
        """Returns the messages and the tools to pass to the chat template."""
        _check_arguments(messages)
        plain = list(map(self._plain, messages))
        schemas = [
            tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in tools
        ]
        if not schemas or self._own_dialect:
            return plain, schemas or None
        instruction = _INSTRUCTION.format(
            tools="\n".join(json.dumps(one["function"], ensure_ascii=False) for one in schemas),
            example=TAGGED.write("its name", {"a parameter": "its value"}),
        )
        if plain[0]["role"] == "system":
            instruction = f"{plain.pop(0)['content']}\n\n{instruction}"
        return [{"role": "system", "content": instruction}, *plain], None

    def _plain(self, message: Message) -> Plain:
        content = message.content
        text = content if isinstance(content, str) else "\n".join(part.text for part in content)
        role = "system" if message.role == "developer" else message.role
        if role == "tool" and not self._writes_history:
            return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        plain = message.model_dump(
            include={"name", "reasoning_content", "reasoning", "tool_call_id"}
        )
        calls = list(map(_plain_call, message.tool_calls))
        if calls and self._writes_history and (len(calls) == 1 or self._writes_several_calls):
            plain["tool_calls"] = calls
        elif calls:
            written = [self.dialect.write(**call["function"]) for call in calls]
            text = "\n".join(filter(None, [text, self.dialect.between_calls.join(written)]))
        return plain | {"role": role, "content": text}

    @cached_property
    def _own_dialect(self) -> Dialect | None:
        offered = self._render([_QUESTION])
        if _PROBE not in offered:
            return None
        if TAGGED.open in offered and '"arguments"' in offered:
            return TAGGED
        return BARE if BARE.write(_PROBE, {"x": 1}) in self._history else None

    @cached_property
    def _writes_history(self) -> bool:
        shown = (self.dialect.write(_PROBE, {"x": 1}), f"{_PROBE}_result")
        return self._own_dialect is not None and all(text in self._history for text in shown)

    @cached_property
    def _writes_several_calls(self) -> bool:
        """Returns whether the template writes every call of a turn that has several.

        Llama 3.1's template refuses such a turn, and other templates keep only the first call.
        """
        return self.dialect.write(_PROBE, {"x": 2}) in self._render_calls(2)

    @cached_property
    def _history(self) -> str:
        return self._render_calls(1)

    def _render_calls(self, count: int) -> str:
        calls = [
            {
                "id": str(number) * 9,
                "type": "function",
                "function": {"name": _PROBE, "arguments": {"x": number}},
            }
            for number in range(1, count + 1)
        ]
        asked = {"role": "assistant", "content": "", "tool_calls": calls}
        answers = [
            {"role": "tool", "content": f"{_PROBE}_result", "tool_call_id": call["id"]}
            for call in calls
        ]
        return self._render([_QUESTION, asked, *answers])

    def _render(self, messages: list[Plain]) -> str:
        parameters = {
            "type": "object",
            "properties": {"x": {"type": "integer", "description": "x"}},
        }
        function = {"name": _PROBE, "description": "?", "parameters": parameters}
        try:
            ids = self._gen.tokenize(messages, tools=[{"type": "function", "function": function}])
        except rc.ArgumentError:
            return ""
        return self._gen.detokenize(ids)


def _check_arguments(messages: Sequence[Message]) -> None:
    """Limits the brackets in the arguments of tool calls.

    The arguments are JSON within a string, so the limits on the body have not covered them.
    """
    texts = [call.function.arguments for message in messages for call in message.tool_calls]
    if sum(text.count("[") + text.count("{") for text in texts) > _MOST_BRACKETS:
        message = f"the arguments of all tool calls have at most {_MOST_BRACKETS:,} brackets"
        raise invalid("messages", message)


def _plain_call(call: Call) -> Plain:
    """Returns a call with its arguments parsed, since templates expect them as an object."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
