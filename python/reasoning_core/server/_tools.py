"""Writes tool calls as text, constrains them with a grammar, and parses them from an answer."""

import dataclasses
import json
import re
import secrets
from collections.abc import Sequence
from typing import Any

from .._grammar import SPACE, json_rule
from ._bodies import AllowedTools, Chat, Tool
from ._errors import invalid

_BETWEEN_CALLS = re.compile(r"[\s;]+")
_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A model's format for tool calls.

    A call is a JSON object between the tags `open` and `close`, with its arguments under the key
    `arguments`. If the tags are empty, the calls are the whole answer.
    """

    open: str
    close: str
    arguments: str
    between_calls: str

    def write(self, name: str, arguments: object) -> str:
        call = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return f"{self.open}\n{call}\n{self.close}".strip()


# Qwen, SmolLM3 and Hermes use this format.
TAGGED = Dialect("<tool_call>", "</tool_call>", "arguments", "\n")
BARE = Dialect("", "", "parameters", "; ")  # Llama 3.1 and later use this format.


def callable_tools(chat: Chat) -> list[Tool]:
    """Returns the tools that the request's tool_choice lets the model call."""
    _check_tools(chat)
    choice = chat.tool_choice
    tools = {tool.function.name: tool for tool in chat.tools}
    if not isinstance(choice, Tool | AllowedTools):
        return [] if choice == "none" else list(tools.values())
    chosen = [choice] if isinstance(choice, Tool) else choice.allowed_tools.tools
    names = dict.fromkeys(tool.function.name for tool in chosen)
    if unknown := names.keys() - tools.keys():
        message = f"tool_choice names {unknown.pop()}, which is not among the tools"
        raise invalid("tool_choice", message)
    if not names and _is_call_required(chat):
        raise invalid("tool_choice", "tool_choice requires a call, but allows no tool")
    return [tools[name] for name in names]


def _is_call_required(chat: Chat) -> bool:
    if isinstance(chat.tool_choice, AllowedTools):
        return chat.tool_choice.allowed_tools.mode == "required"
    return chat.tool_choice not in (None, "none", "auto")


def _check_tools(chat: Chat) -> None:
    if not chat.tools and _is_call_required(chat):
        raise invalid("tool_choice", "this tool_choice needs tools")
    if len({tool.function.name for tool in chat.tools}) < len(chat.tools):
        raise invalid("tools", "two tools have the same name")
    if any(
        (tool.function.parameters or {}).get("type", "object") != "object" for tool in chat.tools
    ):
        raise invalid("tools", 'the parameters of a tool must have the type "object"')


def grammar(chat: Chat, dialect: Dialect, otherwise: str | None) -> str | None:
    """Returns the grammar for an answer that has tool calls, or None if none is needed.

    If calls are optional, the answer may instead match the grammar `otherwise` or, without that, be
    any text.
    """
    functions = [tool.function for tool in callable_tools(chat)]
    optional = not _is_call_required(chat)
    promised = any(function.strict for function in functions) or not chat.parallel_tool_calls
    if optional and otherwise is None and not promised and len(functions) == len(chat.tools):
        return None
    several = chat.parallel_tool_calls and not isinstance(chat.tool_choice, Tool)
    opening, closing = (
        f"{json.dumps(tag)} " if tag else "" for tag in (dialect.open, dialect.close)
    )
    rest = f"{SPACE} call" + (f" {SPACE} {closing}" if closing else "")
    again = f"{SPACE} {opening}" if opening else '";" '
    calls = rest + (f" ({again}{rest})*" if several else "")
    rules = [f"call: {' | '.join(f'call_{i}' for i in range(len(functions)))}"]
    for i, function in enumerate(functions):
        head = f'{{"name": "{function.name}", "{dialect.arguments}": '
        parameters = _ANY_OBJECT | (function.parameters or _NO_PARAMETERS)
        rules.append(f'call_{i}: {json.dumps(head)} arguments_{i} "}}"')
        name = f"the parameters of {function.name}"
        rule = json_rule(parameters, lenient=not function.strict, name=name)
        rules.append(f"arguments_{i}: {rule}")
    start = f"{SPACE} {opening}{calls}" if opening else calls
    if optional and otherwise is not None:
        start += " | otherwise"
        rules.append(f"otherwise: %lark {{\n{otherwise}\n}}")
    elif optional and opening:
        start = f"TEXT | lead {calls}"
        rules += ["TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {opening}"]
    elif optional:
        start += f" | {SPACE} TEXT"
        rules.append(r"TEXT: /[^{\s](?s:.*)/")
    return "\n".join([f"start: {start}", *rules])


def _without_tag(text: str, tag: str) -> str:
    """Removes a closing tag from the text's end.

    An answer that ran out of tokens may end with only a part of the tag.
    """
    before, start, rest = text.rpartition(tag[0])
    return before if start and tag.startswith(start + rest) else text


def _objects_in(text: str) -> list[str]:
    """Splits text into JSON values with semicolons or white space between them.

    The result is empty if the text has anything else.
    """
    found, start = [], len(text) - len(text.lstrip())
    while start < len(text):
        try:
            _, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            return []
        found.append(text[start:end])
        gap = _BETWEEN_CALLS.match(text, end)
        start = gap.end() if gap else end
    return found


class CallReader:
    """Splits a streamed answer into content and tool calls. What is not a valid call is content."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool]) -> None:
        self._dialect = dialect
        self._names = {tool.function.name for tool in tools}
        self._held = ""
        self._has_content = False
        self.calls: list[dict[str, Any]] = []

    @property
    def unread(self) -> int:
        """The number of characters that are held back, which each read scans again."""
        return len(self._held)

    def read(self, text: str, last: bool = False) -> str:
        """Takes more text, returns the part that is certain to be content, and adds to `calls`."""
        self._held += text
        content = self._read_tagged(text, last) if self._dialect.open else self._read_bare(last)
        self._has_content = self._has_content or bool(content)
        return content

    def _read_bare(self, last: bool) -> str:
        may_be_call = not self._has_content and self._held.lstrip()[:1] in ("", "{")
        if may_be_call and not last:
            return ""
        held, self._held = self._held, ""
        calls = list(map(self._call_in, _objects_in(held))) if may_be_call else []
        if not calls or None in calls:
            return held
        self.calls += filter(None, calls)
        return ""

    def _read_tagged(self, new: str, last: bool) -> str:
        opening, closing = self._dialect.open, self._dialect.close
        if self._held.lstrip().startswith(opening) and closing[-1] not in new and not last:
            return ""
        content = ""
        while (start := self._held.find(opening)) >= 0:
            end = self._end_of_call(start + len(opening), last)
            if end is None:
                break
            inside = _without_tag(self._held[start + len(opening) : end], closing)
            if call := self._call_in(inside):
                self.calls.append(call)
            content += self._held[:start].rstrip() if call else self._held[:end]
            self._held = self._held[end:]
        # White space around calls is not content, so it is held back until more text follows.
        certain = self._held[
            : self._held.find(opening) if start >= 0 else self._before_partial_tag()
        ]
        certain = certain.rstrip()
        if last:
            certain = self._held.rstrip() if self.calls else self._held
        self._held = self._held[len(certain) :]
        return content + certain

    def _end_of_call(self, start: int, last: bool) -> int | None:
        """Returns the offset after the first closing tag that is not within a JSON string."""
        closing, quoted, at = self._dialect.close, False, start
        while at < len(self._held):
            if not quoted and self._held.startswith(closing, at):
                return at + len(closing)
            quoted ^= self._held[at] == '"'
            at += 2 if self._held[at] == "\\" else 1
        return len(self._held) if last else None

    def _before_partial_tag(self) -> int:
        start = self._held.rfind(self._dialect.open[0])
        is_partial = start >= 0 and self._dialect.open.startswith(self._held[start:])
        return start if is_partial else len(self._held)

    def _call_in(self, text: str) -> dict[str, Any] | None:
        try:
            call = json.loads(text)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._names or not isinstance(arguments, dict):
                return None
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return None
        function = {"name": name, "arguments": written}
        return {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
