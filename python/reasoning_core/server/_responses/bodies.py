"""The pydantic models of a request to /v1/responses."""

from typing import Annotated, Any, Literal

from pydantic import Field, field_validator, model_validator

from ... import _checks
from .._bodies import MOST_MESSAGES, Effort, Extended, Function, Items, Open


class Part(Open):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal"]
    text: str = ""
    refusal: str = ""

    @field_validator("type", mode="before")
    @classmethod
    def _is_no_medium(cls, given: object) -> object:
        _checks.refuse_media(str(given))
        return given


Content = Items[Part] | str


class MessageItem(Open):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: Content


class ReasoningItem(Open):
    type: Literal["reasoning"]
    content: Items[Part] = []
    summary: Items[Part] = []
    encrypted_content: str = ""


class CallItem(Open):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str = ""
    arguments: str


class OutputItem(Open):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


class CustomCallItem(Open):
    """A call with free text as its input, from a conversation that began with another provider."""

    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    input: str


class SearchItem(Open):
    """A search that another provider ran. Its findings are in the message after it, not here."""

    type: Literal["web_search_call"]


class Reference(Open):
    type: Literal["item_reference"]
    id: str


Item = Annotated[
    MessageItem | ReasoningItem | CallItem | CustomCallItem | OutputItem | SearchItem | Reference,
    Field(discriminator="type"),
]


class FunctionTool(Function):
    type: Literal["function"]


class OtherTool(Open):
    """A tool of any other type. A namespace has tools of its own, and the rest are left out."""

    type: str
    name: str = ""
    description: str = ""
    tools: Items["FunctionTool | OtherTool"] = []

    @field_validator("type")
    @classmethod
    def _is_no_function(cls, given: str) -> str:
        if given == "function":
            raise ValueError("a function needs a valid name, and parameters that are an object")
        return given


class Chosen(Open):
    type: Literal["function"]
    name: str
    namespace: str = ""


class Allowed(Open):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Items[dict[str, Any]]


class Format(Open):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str = ""
    strict: bool = False
    value: dict[str, Any] | None = Field(default=None, alias="schema")


class TextOptions(Open):
    format: Format = Format()


class ReasoningOptions(Open):
    effort: Effort | None = None


class ResponsesBody(Extended):
    input: Annotated[Items[Item], Field(max_length=MOST_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    stream: bool = False
    max_output_tokens: int | None = None
    tools: Annotated[Items[FunctionTool | OtherTool], Field(max_length=256)] = []
    tool_choice: Chosen | Allowed | Literal["none", "auto", "required"] = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Items[str] = []
    metadata: dict[str, str] = {}
    # A prompt that is too long is refused under either value, since nothing is dropped silently.
    truncation: Literal["auto", "disabled"] = "disabled"
    # These fields have no effect here.
    client_metadata: Any = None
    max_tool_calls: Any = None
    stream_options: Any = None
    # These fields are accepted only at the value that asks for nothing.
    background: Literal[False] = False
    top_logprobs: Literal[0] = 0
    conversation: None = None
    prompt: None = None

    @field_validator("include")
    @classmethod
    def _has_no_logprobs(cls, given: list[str]) -> list[str]:
        if "message.output_text.logprobs" in given:
            raise ValueError("log-probabilities come only from /v1/chat/completions")
        return given

    @model_validator(mode="before")
    @classmethod
    def _with_typed_items(cls, given: Any) -> Any:
        """Text stands for a user's message, and a message or a reference may leave out its type."""
        items = given.get("input") if isinstance(given, dict) else None
        if isinstance(items, str):
            items = [{"role": "user", "content": items}]
        if not isinstance(items, list):
            return given
        return given | {"input": [_typed(item) for item in items]}


def _typed(item: object) -> object:
    if not isinstance(item, dict) or item.get("type"):
        return item
    return item | {"type": "message" if "role" in item else "item_reference"}
