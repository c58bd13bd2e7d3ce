"""Converts a request's messages and tools into the plain dicts that the library takes."""

from collections.abc import Sequence
from typing import Any

import reasoning_core as rc

from .._tools.toolset import Toolset, tools_of
from ._bodies import Chat, Message, Tool
from ._errors import invalid

_MOST_BRACKETS = 2**17

Plain = dict[str, Any]


def plain_messages(messages: Sequence[Message]) -> list[Plain]:
    _check_arguments(messages)
    return list(map(_plain, messages))


def plain_tools(tools: Sequence[Tool]) -> list[Plain] | None:
    if any((one.function.parameters or {}).get("type", "object") != "object" for one in tools):
        raise invalid("tools", 'the parameters of a tool must have the type "object"')
    plain = [tool.model_dump(exclude_none=True) for tool in tools]
    try:
        tools_of(plain)
    except rc.ArgumentError as error:
        raise invalid("tools", str(error)) from None
    return plain or None


def tool_options(chat: Chat) -> Plain:
    """Returns the library's options for the chat's tools. With no call allowed, none is shown."""
    tools, given = plain_tools(chat.tools), chat.tool_choice or "auto"
    choice = given if isinstance(given, str) else given.model_dump(exclude_none=True)
    try:
        Toolset.of(tools or (), choice, chat.parallel_tool_calls)
    except rc.ArgumentError as error:
        raise invalid("tool_choice", str(error)) from None
    return {"tools": None if choice == "none" else tools, "tool_choice": choice}


def _plain(message: Message) -> Plain:
    content = message.content
    text = content if isinstance(content, str) else "\n".join(part.text for part in content)
    role = "system" if message.role == "developer" else message.role
    kept = {"name", "reasoning_content", "reasoning", "tool_calls", "tool_call_id"}
    return message.model_dump(include=kept) | {"role": role, "content": text}


def _check_arguments(messages: Sequence[Message]) -> None:
    """Limits the brackets in the arguments of tool calls.

    The arguments are JSON within a string, so the limits on the body have not covered them.
    """
    texts = [call.function.arguments for message in messages for call in message.tool_calls]
    if sum(text.count("[") + text.count("{") for text in texts) > _MOST_BRACKETS:
        message = f"the arguments of all tool calls have at most {_MOST_BRACKETS:,} brackets"
        raise invalid("messages", message)
