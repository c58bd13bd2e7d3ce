"""The pydantic models of the server's request bodies.

A field that is null counts as omitted. `_fields.py` decides what happens to a field that these
models do not list.
"""

from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model, field_validator, model_validator

import reasoning_core as rc

from .. import _checks
from ._errors import invalid

_T = TypeVar("_T")
_MOST_KEYS = 256
MOST_MESSAGES = 2**14

# A list's validation stops at its first wrong item. Otherwise a long list of wrong items would
# produce as many errors, each of them larger than its item.
Items = Annotated[list[_T], Field(fail_fast=True)]
# A Spec names a strategy or a governor with its settings, either as text such as "beam:width=2" or
# as an object such as {"type": "beam", "width": 2}.
Spec = str | dict[str, Any]
Top = Annotated[int, Field(ge=0, le=20)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
Salt = Annotated[str, Field(max_length=1024)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        if len(given) > _MOST_KEYS:
            raise ValueError(f"it has more than {_MOST_KEYS} keys")
        return {key: value for key, value in given.items() if value is not None}


class Open(Body):
    """A part of a body in which unknown fields are ignored instead of refused.

    Clients keep notes of their own in such parts, and send back fields that other servers put
    there.
    """

    model_config = ConfigDict(extra="ignore")


class Schema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class StructuredOutputs(Body):
    schema_: str | dict[str, Any] | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    disable_any_whitespace: Literal[False] = False
    disable_additional_properties: Literal[False] = False
    disable_fallback: bool = False


# The library's table declares the sampling numbers. A type checker cannot follow a class that is
# made at run time, and no code here reads those fields by name.
if TYPE_CHECKING:
    _Numbers = Body
else:
    _fields = {name: (kind, None) for name, kind in get_type_hints(rc.SamplingNumbers).items()}
    _Numbers = create_model("SamplingNumbers", __base__=Body, **_fields)


class Sampling(_Numbers):
    """These fields have the same names as the library's options."""

    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | Annotated[Items[str], Field(max_length=64)] | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=1024)] | None = None
    logprobs_mode: Literal["raw", "processed"] | None = None


class Generating(Sampling):
    max_completion_tokens: int | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    priority: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    logit_bias: dict[str, Any] | None = None
    reasoning_effort: Effort | None = None
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    answer_tokens: Annotated[int, Field(ge=0)] | None = None
    governors: Annotated[Items[Spec], Field(max_length=16)] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    # The fields below are the names that SGLang and earlier releases of vLLM have for the options
    # in `structured_outputs`.
    json_schema: str | dict[str, Any] | None = None
    regex: str | None = None
    ebnf: str | None = None
    guided_json: str | dict[str, Any] | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None


class Prompting(Generating):
    """The fields that are common to the requests which carry a prompt."""

    model: str | None = None
    search: Spec | None = None
    cache_salt: Salt | None = None
    # `extra_key` is SGLang's second cache salt, which is combined with `cache_salt`.
    extra_key: Salt | None = None


class StreamOptions(Open):
    include_usage: bool = False


class Completing(Prompting):
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    request_id: str | None = None
    prompt_logprobs: Top | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    include_stop_str_in_output: bool = False
    # `no_stop_trim` is SGLang's name for `include_stop_str_in_output`.
    no_stop_trim: bool = False
    skip_special_tokens: bool = True


class Part(Open):
    type: Literal["text"]
    text: str

    @field_validator("type", mode="before")
    @classmethod
    def _is_no_medium(cls, given: object) -> object:
        _checks.refuse_media(str(given))
        return given


class Called(Open):
    name: str
    arguments: str


class Call(Open):
    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Open):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: Items[Call] = []
    tool_call_id: str | None = None
    # Ollama's clients send images here, and an unknown field would be ignored.
    images: None = None

    @field_validator("images", mode="before")
    @classmethod
    def _has_no_images(cls, given: object) -> None:
        if given:
            _checks.refuse_media("images")


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MOST_MESSAGES)]


class Function(Open):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Open):
    type: Literal["function"]
    function: Function


Tools = Annotated[Items[Tool], Field(max_length=128)]


class Allowed(Open):
    mode: Literal["auto", "required"]
    tools: Tools


class AllowedTools(Open):
    type: Literal["allowed_tools"]
    allowed_tools: Allowed


class Templated(Body):
    """The fields that are passed to the chat template along with the messages."""

    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


class Extended(Prompting, Templated):
    """The fields of a chat that the Responses and the Messages API take too, beside their own."""


class Chat(Completing, Templated):
    messages: Messages
    logprobs: bool = False
    top_logprobs: Top | None = None
    tools: Tools = []
    tool_choice: Tool | AllowedTools | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    modalities: Items[Literal["text"]] = []


class Text(Completing):
    prompt: str | Items[int] | Items[str] | Items[Items[int]]
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: Top | None = None
    best_of: int | None = None


class Generate(Body):
    """A request of vLLM's route for token ids. `sampling_params` has the fields of a Text."""

    token_ids: Annotated[Items[int], Field(min_length=1)]
    sampling_params: dict[str, Any] = {}
    model: str | None = None
    request_id: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    cache_salt: Salt | None = None
    priority: int | None = None
    output_mode: Literal["tokens"] = "tokens"
    return_token_ids: bool = False
    return_routed_experts: bool = False


class Pausing(Body):
    mode: str | None = None
    level: int | None = None
    # This changes nothing, since an update drops the cache whatever it says.
    clear_cache: bool | None = None


class UpdateWeights(Body):
    weight_dir: Annotated[str, Field(min_length=1, max_length=4096)]
    # vLLM's versions are text, so digits in a string are read too.
    weight_version: Annotated[int, Field(ge=0, strict=False)] | None = None


class Tokenize(Templated):
    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools = []
    reasoning_effort: str | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class Detokenize(Body):
    model: str | None = None
    tokens: Items[int]


class NewTree(Prompting, Templated):
    prompt: str | Items[int] | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    quota: Annotated[int, Field(ge=1)] | None = None
    expires_in: Annotated[float, Field(gt=0)] | None = None


class Keep(Body):
    expires_in: Annotated[float, Field(gt=0)] | None = None


class Prefill(Body):
    prompt: Items[int]
    namespace: str = ""
    cache_salt: str | None = None
    arithmetic_id: str | None = None


class Expand(Generating):
    n: Annotated[int, Field(ge=1)] = 1
    index: Annotated[int, Field(ge=0)] = 0
    top_logprobs: Top | None = None


class Score(Body):
    text: str | None = None
    token_ids: Items[int] | None = None


class Append(Score):
    messages: Messages | None = None


class At(Body):
    count: int


def one_of(body: Body, *names: str) -> Any:
    given = [getattr(body, name) for name in names if getattr(body, name) is not None]
    if len(given) != 1:
        raise invalid(names[0], f"give exactly one of {' and '.join(names)}")
    return given[0]
