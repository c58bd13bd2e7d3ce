"""Translates a request to /v1/responses into a chat."""

import base64
import json
from collections.abc import Callable, Iterable, Iterator

from .._bodies import Chat
from .._choices import Json
from .._errors import invalid
from .._translating import chat_of
from .bodies import (
    Allowed,
    CallItem,
    Chosen,
    Content,
    CustomCallItem,
    FunctionTool,
    Item,
    MessageItem,
    OtherTool,
    OutputItem,
    ReasoningItem,
    ResponsesBody,
)

_OUR_ENCODING = "reasoning-core:"


def encoded(reasoning: str) -> str:
    """Returns the `encrypted_content` for some reasoning.

    It is only encoded, since the same reply has the reasoning as text. It serves the clients that
    send nothing else of a reasoning item back.
    """
    return _OUR_ENCODING + base64.b64encode(reasoning.encode()).decode()


def _decoded(content: str) -> str:
    """Returns "" for what another server encrypted, which only that server can read."""
    if not content.startswith(_OUR_ENCODING):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_OUR_ENCODING), validate=True).decode()
    except ValueError:
        raise invalid("input", "a reasoning item's encrypted_content is damaged") from None


def _text_of(content: Content) -> str:
    if isinstance(content, str):
        return content
    return "\n".join(part.text or part.refusal for part in content)


def _full_name(namespace: str, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def messages_of(items: Iterable[Item]) -> list[Json]:
    """Returns a chat's messages. The items of one turn of the model join in one message."""
    messages: list[Json] = []

    def answer(is_thought: bool = False) -> Json:
        last = messages[-1] if messages else {}
        is_over = is_thought and (last.get("content") or last.get("tool_calls"))
        if last.get("role") != "assistant" or is_over:
            messages.append({"role": "assistant", "content": "", "tool_calls": []})
        return messages[-1]

    for item in items:
        if isinstance(item, ReasoningItem):
            text = _text_of(item.content) or _decoded(item.encrypted_content)
            if text := text or _text_of(item.summary):
                message = answer(is_thought=True)
                message["reasoning"] = message.get("reasoning", "") + text
        elif isinstance(item, CallItem):
            function = {"name": _full_name(item.namespace, item.name), "arguments": item.arguments}
            answer()["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, CustomCallItem):
            function = {"name": item.name, "arguments": json.dumps({"input": item.input})}
            answer()["tool_calls"].append({"id": item.call_id, "function": function})
        elif isinstance(item, OutputItem):
            content = _text_of(item.output)
            messages.append({"role": "tool", "tool_call_id": item.call_id, "content": content})
        elif isinstance(item, MessageItem) and item.role == "assistant":
            message = answer()
            message["content"] = "\n".join(
                filter(None, [message["content"], _text_of(item.content)])
            )
        elif isinstance(item, MessageItem):
            messages.append({"role": item.role, "content": _text_of(item.content)})
    return messages


def functions_of(
    body: ResponsesBody, leave_out: Callable[[str], object] = str
) -> dict[str, tuple[str, FunctionTool]]:
    """Returns each function and its namespace, by the name that the model knows it under."""

    def each(
        tools: list[FunctionTool | OtherTool], namespace: str
    ) -> Iterator[tuple[str, FunctionTool]]:
        for tool in tools:
            if isinstance(tool, FunctionTool):
                yield namespace, tool
            elif tool.type == "namespace":
                yield from each(tool.tools, tool.name)
            else:
                leave_out(tool.type)

    listed = list(each(body.tools, ""))
    functions = {_full_name(namespace, tool.name): (namespace, tool) for namespace, tool in listed}
    if len(functions) < len(listed):
        raise invalid("tools", "two tools have the same name")
    return functions


def _tools(body: ResponsesBody, leave_out: Callable[[str], None]) -> Iterator[Json]:
    """A chat has no namespaces, so a namespace's description goes before its first function's."""
    about = {tool.name: tool.description for tool in body.tools if isinstance(tool, OtherTool)}
    for name, (namespace, tool) in functions_of(body, leave_out).items():
        function = tool.model_dump(exclude={"type"}) | {"name": name}
        if namespace and (lead := about.pop(namespace, "")):
            function["description"] = f"{lead}\n\n{tool.description or ''}".strip()
        yield {"type": "function", "function": function}


def _named(namespace: object, name: object) -> Json:
    return {"type": "function", "function": {"name": _full_name(str(namespace or ""), str(name))}}


def _tool_choice(choice: Chosen | Allowed | str) -> Json | str:
    if isinstance(choice, Chosen):
        return _named(choice.namespace, choice.name)
    if isinstance(choice, str):
        return choice
    functions = [one for one in choice.tools if one.get("type") == "function"]
    tools = [_named(one.get("namespace"), one.get("name")) for one in functions]
    return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}


def _response_format(body: ResponsesBody) -> Json | None:
    wanted = body.text.format
    if wanted.type != "json_schema":
        return None if wanted.type == "text" else {"type": wanted.type}
    if wanted.value is None:
        raise invalid("text.format", "the type json_schema needs the field schema")
    return {"type": wanted.type, "json_schema": {"schema": wanted.value, "strict": wanted.strict}}


def chat_for(body: ResponsesBody, messages: list[Json], leave_out: Callable[[str], None]) -> Chat:
    if not messages:
        raise invalid("input", "the input is empty")
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    return chat_of(
        body,
        messages=instructions + messages,
        stream=body.stream,
        max_completion_tokens=body.max_output_tokens,
        tools=list(_tools(body, leave_out)),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=_response_format(body),
        reasoning_effort=body.reasoning.effort,
    )
