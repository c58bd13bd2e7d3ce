"""Translates a request to /v1/messages into a chat."""

import json
from collections.abc import Callable, Iterator, Sequence

from .._bodies import Chat, Part
from .._choices import Json
from .._translating import chat_of
from .bodies import Message, MessagesBody, Text, Thought, ToolChoice, ToolResult, ToolUse

_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


def _text_of(content: Sequence[Part | Text] | str) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content)


def _chat_messages(message: Message) -> Iterator[Json]:
    """Yields a tool's message for each result, and then one message for all the other blocks."""
    blocks = message.content
    if isinstance(blocks, str):
        yield {"role": message.role, "content": blocks}
        return
    results = [block for block in blocks if isinstance(block, ToolResult)]
    for result in results:
        content = "Error: " * result.is_error + _text_of(result.content)
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
    if results and len(results) == len(blocks):
        return
    yield {
        "role": message.role,
        "content": _text_of([block for block in blocks if isinstance(block, Text)]),
        "reasoning": "".join(one.thinking for one in blocks if isinstance(one, Thought)) or None,
        "tool_calls": [
            {"id": one.id, "function": {"name": one.name, "arguments": json.dumps(one.input)}}
            for one in blocks
            if isinstance(one, ToolUse)
        ],
    }


def _tools(body: MessagesBody, leave_out: Callable[[str], None]) -> Iterator[Json]:
    for tool in body.tools:
        if tool.type != "custom":
            leave_out(tool.type)
            continue
        function = tool.model_dump(include={"name", "description", "strict"})
        yield {"type": "function", "function": function | {"parameters": tool.input_schema}}


def _tool_choice(choice: ToolChoice) -> Json | str:
    return _CHOICES.get(choice.type) or {"type": "function", "function": {"name": choice.name}}


def _thinking(body: MessagesBody) -> Json:
    """Returns the chat's fields for thinking. Without any, the model thinks as it usually does."""
    thinking, effort = body.thinking, body.output_config.effort
    if thinking and thinking.type == "disabled":
        return {"reasoning_effort": "none"}
    if not thinking:
        return {"reasoning_effort": effort}
    switches = {"enable_thinking": True, "thinking": True}
    return {
        "reasoning_effort": effort,
        "thinking_token_budget": thinking.budget_tokens,
        "chat_template_kwargs": switches | body.chat_template_kwargs,
    }


def chat_for(body: MessagesBody, leave_out: Callable[[str], None]) -> Chat:
    system = [{"role": "system", "content": _text_of(body.system)}] if body.system else []
    messages = [one for message in body.messages for one in _chat_messages(message)]
    last = messages[-1]
    wanted = body.output_config.format or body.output_format
    schema = wanted and {"schema": wanted.value, "strict": True}
    return chat_of(
        body,
        messages=system + messages,
        # As in Anthropic's API, the model continues a last message that is its own.
        continue_final_message=last["role"] == "assistant" and not last.get("tool_calls"),
        stream=body.stream,
        stop=body.stop_sequences,
        tools=list(_tools(body, leave_out)),
        tool_choice=_tool_choice(body.tool_choice),
        parallel_tool_calls=not body.tool_choice.disable_parallel_tool_use,
        response_format=schema and {"type": "json_schema", "json_schema": schema},
        **_thinking(body),
    )
