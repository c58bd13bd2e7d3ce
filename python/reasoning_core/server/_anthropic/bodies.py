"""The pydantic models of a request to /v1/messages."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from ... import _checks
from .._bodies import MOST_MESSAGES, Effort, Extended, Items, Open, Part, ToolName


class Thought(Open):
    type: Literal["thinking", "redacted_thinking"]
    thinking: str = ""


class ToolUse(Open):
    type: Literal["tool_use"]
    id: str
    name: str
    input: dict[str, Any]


class ToolResult(Open):
    type: Literal["tool_result"]
    tool_use_id: str
    content: Items[Part] | str = ""
    is_error: bool = False


class Text(Open):
    type: Literal["text"]
    text: str


def _without_media(block: object) -> object:
    if isinstance(block, dict):
        _checks.refuse_media(str(block.get("type")))
    return block


ContentBlock = Annotated[
    Annotated[Text | Thought | ToolUse | ToolResult, Field(discriminator="type")],
    BeforeValidator(_without_media),
]


class Message(Open):
    role: Literal["user", "assistant", "system"]
    content: Items[ContentBlock] | str


class Tool(Open):
    """A tool of any type but "custom" has a schema that only Anthropic knows, and is left out."""

    type: str = "custom"
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool = False


class ToolChoice(Open):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Open):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, Field(ge=0)] | None = None


class Format(Open):
    type: Literal["json_schema"]
    value: dict[str, Any] = Field(alias="schema")


class OutputOptions(Open):
    effort: Effort | None = None
    format: Format | None = None


class MessagesBody(Extended):
    messages: Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    system: Items[Part] | str = ""
    stream: bool = False
    stop_sequences: Annotated[Items[str], Field(max_length=64)] | None = None
    tools: Annotated[Items[Tool], Field(max_length=256)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputOptions = OutputOptions()
    # This is the earlier name of `output_config.format`.
    output_format: Format | None = None
    # These fields have no effect here.
    cache_control: Any = None
    context_management: Any = None
    # These fields are accepted only at the value that asks for nothing.
    container: None = None
    mcp_servers: Annotated[list[Any], Field(max_length=0)] = []
