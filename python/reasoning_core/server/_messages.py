"""From a request's messages and tools to what the model's chat template can take."""

import json
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import reasoning_core as rc

from ._bodies import Call, Message, Tool
from ._tools import BARE, TAGGED, Dialect

_INSTRUCTION = (
    "You can call these functions, given one a line as JSON:\n{tools}\n\n"
    "To call one, write:\n{example}"
)
_PROBE = "probe_7q"
_QUESTION = {"role": "user", "content": "?"}

Plain = dict[str, Any]


class Template:
    """What the chat template does with tools, found by trying it.

    Whatever it would drop, or would write in a way that we cannot read, goes in as text instead.
    """

    def __init__(self, gen: rc.Generator) -> None:
        self._gen = gen

    @property
    def dialect(self) -> Dialect:
        return self._own_dialect or TAGGED

    def prepare(
        self, messages: Sequence[Message], tools: Sequence[Tool] = ()
    ) -> tuple[list[Plain], list[Plain] | None]:
        """The messages and the tools to pass on."""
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
        if calls and self._writes_history:
            plain["tool_calls"] = calls
        elif calls:
            written = [self.dialect.write(**call["function"]) for call in calls]
            text = "\n".join(filter(None, [text, *written]))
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
    def _history(self) -> str:
        call = {
            "id": "a" * 9,
            "type": "function",
            "function": {"name": _PROBE, "arguments": {"x": 1}},
        }
        asked = {"role": "assistant", "content": "", "tool_calls": [call]}
        answered = {"role": "tool", "content": f"{_PROBE}_result", "tool_call_id": call["id"]}
        return self._render([_QUESTION, asked, answered])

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


def _plain_call(call: Call) -> Plain:
    """Templates expect the arguments as an object."""
    try:
        arguments = json.loads(call.function.arguments or "{}")
    except (ValueError, RecursionError):
        arguments = call.function.arguments
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
