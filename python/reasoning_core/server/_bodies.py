"""What a request may hold. A field that is not listed is refused, and null leaves one out."""

import asyncio
import difflib
import json
from typing import Annotated, Any, Literal, NoReturn, TypeVar

from fastapi import Request
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import ClientDisconnect

from ._errors import Refusal, invalid
from ._limits import Limits

Spec = str | dict[str, Any]  # "beam:width=2", or {"type": "beam", "width": 2}
Top = Annotated[int, Field(ge=0, le=20)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Schema(Body):
    name: str = ""
    description: str = ""
    strict: bool = False
    value: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None


class Sampling(Body):
    """These have the same names in the library."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None


class Generating(Sampling):
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] | None = None
    response_format: ResponseFormat | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    thinking_token_budget: Annotated[int, Field(ge=-1)] | None = None
    answer_tokens: Annotated[int, Field(ge=0)] | None = None
    governors: list[Spec] | None = None


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: bool = False  # Padding, which changes no result.


class Completing(Generating):
    model: str | None = None
    n: Annotated[int, Field(ge=1)] = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    search: Spec | None = None
    # These change no result.
    user: Any = None
    metadata: Any = None
    store: Any = None
    service_tier: Any = None
    safety_identifier: Any = None
    prompt_cache_key: Any = None
    prompt_cache_retention: Any = None
    prediction: Any = None


class Part(Body):
    type: Literal["text"]
    text: str
    cache_control: Any = None


class Called(Body):
    model_config = ConfigDict(extra="ignore")

    name: str
    arguments: str


class Call(Body):
    model_config = ConfigDict(extra="ignore")

    id: str = ""
    type: Literal["function"] = "function"
    function: Called


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[Part] | str = ""
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Call] = []
    tool_call_id: str | None = None
    # A client that sends an answer back may leave these in it.
    annotations: Any = None
    parsed: Any = None
    refusal: Any = None


class Function(Body):
    name: Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False


class Tool(Body):
    type: Literal["function"]
    function: Function


class Chat(Completing):
    messages: Annotated[list[Message], Field(min_length=1)]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Top | None = None
    tools: Annotated[list[Tool], Field(max_length=128)] = []
    tool_choice: Tool | Literal["none", "auto", "required"] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []


class Text(Completing):
    prompt: str | list[int] | list[str] | list[list[int]]
    echo: bool = False
    logprobs: Top | None = None
    best_of: int | None = None


class NewTree(Generating):
    model: str | None = None
    prompt: str | list[int] | None = None
    messages: Annotated[list[Message], Field(min_length=1)] | None = None
    chat_template_kwargs: dict[str, Any] = {}
    search: Spec | None = None
    quota: Annotated[int, Field(ge=1)] | None = None
    expires_in: Annotated[float, Field(gt=0)] | None = None


class Prefill(Body):
    prompt: list[int]
    namespace: str = ""
    arithmetic_id: str | None = None


class Expand(Generating):
    n: Annotated[int, Field(ge=1)] = 1
    index: Annotated[int, Field(ge=0)] = 0
    top_logprobs: Top | None = None


class Score(Body):
    text: str | None = None
    token_ids: list[int] | None = None


class Append(Score):
    messages: Annotated[list[Message], Field(min_length=1)] | None = None


class At(Body):
    count: int


_Kind = TypeVar("_Kind", bound=Body)


def one_of(body: Body, *names: str) -> Any:
    given = [getattr(body, name) for name in names if getattr(body, name) is not None]
    if len(given) != 1:
        raise invalid(names[0], f"give exactly one of {' and '.join(names)}")
    return given[0]


async def receive(request: Request, limits: Limits) -> bytes:
    """Only JSON's type is taken, so that another site's page cannot post without asking first."""
    too_large = Refusal(413, f"a body has at most {limits.body_bytes:,} bytes")
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared[:20]) > limits.body_bytes:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(limits.stall_seconds) as deadline:
            async for chunk in request.stream():
                data += chunk
                if len(data) > limits.body_bytes:
                    raise too_large
                deadline.reschedule(asyncio.get_running_loop().time() + limits.stall_seconds)
    except (TimeoutError, ClientDisconnect):
        raise Refusal(408, "the body stopped before its end") from None
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if data and kind != "application/json":
        raise Refusal(415, "send the body with the header Content-Type: application/json")
    return bytes(data)


def parse(data: bytes, kind: type[_Kind], limits: Limits) -> _Kind:
    too_deep = Refusal(400, f"a body nests at most {limits.nesting} levels deep")
    try:
        value = json.loads(data or b"{}", parse_constant=_refuse_constant)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise Refusal(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise Refusal(400, "the body must be a JSON object")
    if _nests_deeper(value, limits.nesting):
        raise too_deep
    try:
        return kind.model_validate(value)
    except ValidationError as error:
        raise _first_fault(error, kind) from None


def _refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"{name} is not a number")


def _nests_deeper(value: object, most: int) -> bool:
    level: list[Any] = [value]
    for _ in range(most):
        inside = (outer.values() if type(outer) is dict else outer for outer in level)
        level = [item for items in inside for item in items if type(item) in (dict, list)]
        if not level:
            return False
    return True


def _first_fault(error: ValidationError, kind: type[Body]) -> Refusal:
    """Of a union's faults, the one that got furthest into the value."""
    faults = error.errors(include_url=False, include_input=False)
    field = faults[0]["loc"][:1]
    fault = max((one for one in faults if one["loc"][:1] == field), key=lambda one: len(one["loc"]))
    steps = _steps(fault["loc"])
    param = ".".join(steps)
    if fault["type"] != "extra_forbidden":
        wanted = dict.fromkeys(one["msg"] for one in faults if _steps(one["loc"]) == steps)
        return invalid(
            param, f"{param}: " + " or ".join(wanted).replace("or Input should be", "or")
        )
    message = f"{param} is not supported."
    if close := difflib.get_close_matches(param[:100], kind.model_fields, n=1, cutoff=0.8):
        message += f" Did you mean {close[0]}?"
    return Refusal(400, message, param=param, code="unsupported_parameter")


def _steps(location: tuple[int | str, ...]) -> list[str]:
    """Without those that only name a member of a union."""
    return [step for step in map(str, location) if "[" not in step and step not in ("str", "Tool")]
