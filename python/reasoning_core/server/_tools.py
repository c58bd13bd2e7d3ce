"""Tool calls in a model's text: how they are written, enforced and read back."""

import dataclasses
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from .._grammar import SPACE, json_rule
from ._bodies import Chat, Function, Tool
from ._errors import invalid

_ANY_OBJECT = {"type": "object"}
_NO_PARAMETERS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclasses.dataclass(frozen=True)
class Dialect:
    """A call is a JSON object between two tags or, if they are empty, the whole answer."""

    open: str
    close: str
    arguments: str

    def write(self, name: str, arguments: object) -> str:
        call = json.dumps({"name": name, self.arguments: arguments}, ensure_ascii=False)
        return f"{self.open}\n{call}\n{self.close}".strip()


TAGGED = Dialect("<tool_call>", "</tool_call>", "arguments")  # Qwen, SmolLM3 and Hermes.
BARE = Dialect("", "", "parameters")  # Llama 3.1 and later.


def _callable(chat: Chat) -> list[Function]:
    functions = [tool.function for tool in chat.tools]
    if not isinstance(chat.tool_choice, Tool):
        return functions
    name = chat.tool_choice.function.name
    chosen = [function for function in functions if function.name == name]
    if not chosen:
        raise invalid("tool_choice", f"tool_choice names {name}, which is not among the tools")
    return chosen


def may_call(chat: Chat) -> bool:
    if not chat.tools and chat.tool_choice not in (None, "none", "auto"):
        raise invalid("tool_choice", "this tool_choice needs tools")
    if len({tool.function.name for tool in chat.tools}) < len(chat.tools):
        raise invalid("tools", "two tools have the same name")
    if any(
        (tool.function.parameters or {}).get("type", "object") != "object" for tool in chat.tools
    ):
        raise invalid("tools", 'the parameters of a tool must have the type "object"')
    return bool(chat.tools) and chat.tool_choice != "none"


def grammar(chat: Chat, dialect: Dialect, schema: Mapping[str, Any] | None) -> str | None:
    """For an answer that is calls, or else `schema` or text. None if the model is left free."""
    functions = _callable(chat)
    optional = chat.tool_choice in (None, "auto")
    promised = any(function.strict for function in functions) or not chat.parallel_tool_calls
    if optional and schema is None and not promised:
        return None
    several = chat.parallel_tool_calls and dialect.open and not isinstance(chat.tool_choice, Tool)
    opening, closing = (
        f"{json.dumps(tag)} " if tag else "" for tag in (dialect.open, dialect.close)
    )
    rest = f"{SPACE} call" + (f" {SPACE} {closing}" if closing else "")
    calls = rest + (f"({SPACE} {opening}{rest})*" if several else "")
    rules = [f"call: {' | '.join(f'call_{i}' for i in range(len(functions)))}"]
    for i, function in enumerate(functions):
        head = f'{{"name": "{function.name}", "{dialect.arguments}": '
        parameters = _ANY_OBJECT | (function.parameters or _NO_PARAMETERS)
        rules.append(f'call_{i}: {json.dumps(head)} arguments_{i} "}}"')
        rules.append(f"arguments_{i}: {json_rule(parameters, lenient=not function.strict)}")
    start = f"{SPACE} {opening}{calls}" if opening else calls
    if optional and schema is not None:
        start += f" | {SPACE} value"
        rules.append(f"value: {json_rule(schema)}")
    elif optional and opening:
        start = f"TEXT | lead {calls}"
        rules += ["TEXT: /(?s:.*)/", f"lead[lazy]: TEXT {opening}"]
    elif optional:
        start += f" | {SPACE} TEXT"
        rules.append(r"TEXT: /[^{\s](?s:.*)/")
    return "\n".join([f"start: {start}", *rules])


def _without_tag(text: str, tag: str) -> str:
    """An answer that ran out of tokens may end with only a part of it."""
    before, start, rest = text.rpartition(tag[0])
    return before if start and tag.startswith(start + rest) else text


class CallReader:
    """Splits an answer, as it comes, into content and calls. What is not a call stays content."""

    def __init__(self, dialect: Dialect, tools: Sequence[Tool]) -> None:
        self._dialect = dialect
        self._names = {tool.function.name for tool in tools}
        self._held = ""
        self._has_content = False
        self.calls: list[dict[str, Any]] = []

    def read(self, text: str, last: bool = False) -> str:
        """Gives the content that is now certain, and adds to `calls`."""
        self._held += text
        content = self._read_tagged(text, last) if self._dialect.open else self._read_bare(last)
        self._has_content = self._has_content or bool(content)
        return content

    def _read_bare(self, last: bool) -> str:
        may_be_call = not self._has_content and self._held.lstrip()[:1] in ("", "{")
        if may_be_call and not last:
            return ""
        held, self._held = self._held, ""
        return "" if may_be_call and self._take_call(held) else held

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
            content += self._held[:start].rstrip() if self._take_call(inside) else self._held[:end]
            self._held = self._held[end:]
        # White space around calls is no content, so it waits for what follows.
        certain = self._held[
            : self._held.find(opening) if start >= 0 else self._before_partial_tag()
        ]
        certain = certain.rstrip()
        if last:
            certain = self._held.rstrip() if self.calls else self._held
        self._held = self._held[len(certain) :]
        return content + certain

    def _end_of_call(self, start: int, last: bool) -> int | None:
        """After the first closing tag that is not within a JSON string."""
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

    def _take_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            name = call["name"]
            arguments = call.get("arguments", call.get("parameters", {}))
            if isinstance(arguments, str):
                arguments = json.loads(arguments)
            if name not in self._names or not isinstance(arguments, dict):
                return False
            written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, TypeError, KeyError, RecursionError):
            return False
        function = {"name": name, "arguments": written}
        self.calls.append(
            {"id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}
        )
        return True
