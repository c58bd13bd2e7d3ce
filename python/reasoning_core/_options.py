"""The options of a request, and their way into the core.

The TypedDicts below are the one table of options in Python. Each line gives the type that users
see, and a `Rule` from which the checks, the conversions, the options of saved trees and the
server's sampling fields all follow. The defaults and the ranges are the core's.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypedDict, get_type_hints

from . import _checks, _core, _foreign, _grammar
from ._errors import ArgumentError, ArgumentTypeError
from ._governors import AnswerProbe, ConfidenceGovernor, LoopGovernor, Thinking
from ._model import Model
from ._tools.toolset import Toolset, checked_choice, checked_tools
from ._value_head import ValueHead

if TYPE_CHECKING:
    from ._tools.calling import Calling

PRECISIONS = ("auto", "int8", "int4")
Governor = LoopGovernor | ConfidenceGovernor | AnswerProbe | ValueHead
ToolChoice = Literal["none", "auto", "required"] | Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Rule:
    """How one option is checked, and where it goes."""

    check: Callable[[str, Any], Any]
    """Takes the option's name and value, and returns the value in plain types or raises."""
    owner: Literal["sampling", "run"] | None = None
    """The core's struct that has a field of the option's name. Without one, code reads it."""


def _stops(name: str, value: object) -> list[str]:
    if isinstance(value, str):
        value = [value]
    stops = _checks.items(name, value, "a string or a list of strings")
    return [_checks.text(f"each {name}", stop) for stop in stops]


def _bias(name: str, value: object) -> list[tuple[int, float]]:
    if not isinstance(value, Mapping):
        _checks.wrong_type(name, "a dict from token id to bias", value)
    return [
        (_checks.integer(f"each key of {name}", token), _checks.real(f"each {name}", bias))
        for token, bias in value.items()
    ]


def _governors(name: str, value: object) -> list[Governor]:
    each = "a governor such as rc.LoopGovernor()"
    return _checks.instances(name, value, Governor, "a list of governors", each)


def _thinking(name: str, value: object) -> Thinking:
    if not isinstance(value, Thinking):
        _checks.wrong_type(name, "such as rc.Thinking(budget=1000)", value)
    return value


def _stop_scope(name: str, value: object) -> str:
    return _checks.choice(name, value, "answer", "all")


def _logprobs_mode(name: str, value: object) -> str:
    return _checks.choice(name, value, "raw", "processed")


def _seed(name: str, value: object) -> int:
    return _checks.integer(name, value, range(2**64))


def _index(name: str, value: object) -> int:
    return _checks.integer(name, value, range(2**63))


class SamplingNumbers(TypedDict, total=False):
    """The temperature, the filters and the penalties. The server's fields come from these."""

    temperature: Annotated[float | None, Rule(_checks.real, "sampling")]
    top_k: Annotated[int | None, Rule(_checks.integer, "sampling")]
    top_p: Annotated[float | None, Rule(_checks.real, "sampling")]
    min_p: Annotated[float | None, Rule(_checks.real, "sampling")]
    repetition_penalty: Annotated[float | None, Rule(_checks.real, "sampling")]
    presence_penalty: Annotated[float | None, Rule(_checks.real, "sampling")]
    frequency_penalty: Annotated[float | None, Rule(_checks.real, "sampling")]


class RunOptions(SamplingNumbers, total=False):
    """The options of `expand` and `start`. None is the same as leaving one out."""

    logit_bias: Annotated[Mapping[int, float] | None, Rule(_bias, "sampling")]
    max_tokens: Annotated[int | None, Rule(_checks.integer, "run")]
    min_tokens: Annotated[int | None, Rule(_checks.integer, "run")]
    ignore_eos: Annotated[bool | None, Rule(_checks.flag, "run")]
    seed: Annotated[int | None, Rule(_seed, "run")]
    index: Annotated[int | None, Rule(_index)]
    stop: Annotated[str | Sequence[str] | None, Rule(_stops, "run")]
    stop_scope: Annotated[Literal["answer", "all"] | None, Rule(_stop_scope, "run")]
    stop_token_ids: Annotated[Sequence[int] | None, Rule(_checks.token_ids, "run")]
    top_logprobs: Annotated[int | None, Rule(_checks.integer, "run")]
    logprobs_mode: Annotated[Literal["raw", "processed"] | None, Rule(_logprobs_mode, "run")]
    routed_experts: Annotated[bool | None, Rule(_checks.flag, "run")]
    priority: Annotated[int | None, Rule(_checks.integer, "run")]
    signals: Annotated[bool | None, Rule(_checks.flag, "run")]
    thinking: Annotated[Thinking | None, Rule(_thinking)]
    governors: Annotated[Sequence[Governor] | None, Rule(_governors)]
    json_schema: Annotated[Mapping[str, Any] | None, Rule(_checks.plain)]
    grammar: Annotated[str | None, Rule(_checks.text)]
    tool_choice: Annotated[ToolChoice | None, Rule(checked_choice)]
    parallel_tool_calls: Annotated[bool | None, Rule(_checks.flag)]


class Options(RunOptions, total=False):
    """The options of a request or a tree. None is the same as leaving one out."""

    namespace: Annotated[str | None, Rule(_checks.text)]
    cache_salt: Annotated[str | None, Rule(_checks.text)]
    prompt_logprobs: Annotated[int | None, Rule(_checks.integer, "run")]
    keep_stop: Annotated[bool | None, Rule(_checks.flag, "run")]
    keep_special_tokens: Annotated[bool | None, Rule(_checks.flag, "run")]
    lazy_logprobs: Annotated[bool | None, Rule(_checks.flag)]
    chat_template_kwargs: Annotated[Mapping[str, Any] | None, Rule(_checks.plain)]
    tools: Annotated[Sequence[Mapping[str, Any]] | None, Rule(checked_tools)]


_RULES: dict[str, Rule] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Options, include_extras=True).items()
}


def checked(options: Mapping[str, Any], name: str, default: object = None) -> Any:
    """Returns one option after its rule's check, or `default` if the option is not set."""
    return _RULES[name].check(name, options[name]) if name in options else default


def given(
    options: Mapping[str, Any], known: Collection[str] = Options.__optional_keys__
) -> dict[str, Any]:
    """Returns the options that are set. An unknown name is an error.

    An option may be read many times, so an iterator becomes a list, and the tools are checked now.
    """
    for name in options:
        if name in known:
            continue
        if name == "prompt_logprobs":
            raise ArgumentTypeError("prompt_logprobs is for requests. In a tree, use score().")
        if name in ("keep_stop", "keep_special_tokens"):
            raise ArgumentTypeError(f"{name} is for requests. In a tree, read raw_text.")
        if name in Options.__optional_keys__:
            raise ArgumentTypeError(f"{name} belongs to the whole tree: pass it to tree()")
        raise unknown(name, known)
    kept = {
        name: list(value) if isinstance(value, Iterator) else value
        for name, value in options.items()
        if value is not None
    }
    return kept | {"tools": checked(kept, "tools")} if "tools" in kept else kept


def unknown(name: str, known: Collection[str]) -> ArgumentTypeError:
    advice = _foreign.ADVICE.get(name) or _checks.hint(name, known)
    return ArgumentTypeError(f"unknown option {name}. {advice}")


def for_core(model: Model, options: Mapping[str, Any], stop_scope: str) -> _core.RunOptions:
    """Returns the model's defaults, overridden by `options`, which come from `given`."""
    converted = model.engine.default_options()
    converted.stop_scope = stop_scope
    owners = {"sampling": converted.sampling, "run": converted}
    for name in options:
        if owner := _RULES[name].owner:
            setattr(owners[owner], name, checked(options, name))
    if thinking := checked(options, "thinking"):
        converted.thinking = thinking._for_core(model)
    converted.governors = [one._for_core(model) for one in checked(options, "governors", ())]
    lark, tools = _lark(options), calling(model, options)
    if tools and (with_calls := tools.grammar(lark)):
        lark, converted.constrains_headers = with_calls, True
    if lark is not None:
        converted.constrain(model.constraints.of(lark, namespace(options)))
    return converted


def for_engine(
    device: object,
    threads: object,
    weights: object,
    kv_dtype: object,
    operands: object,
    kv_cache: object,
) -> _core.EngineOptions:
    """Returns the options that a Generator and a RewardModel have in common."""
    options = _core.EngineOptions()
    options.device = _checks.device(device)
    options.weights = _checks.choice("weights", weights, *PRECISIONS)
    options.kv_dtype = _checks.choice("kv_dtype", kv_dtype, "auto", "int8")
    options.operands = _checks.choice("operands", operands, "auto", "float16", "bfloat16")
    options.threads = _checks.optional(_checks.integer, "threads", threads)
    options.kv_cache_bytes = _checks.optional(_checks.size, "kv_cache", kv_cache)
    return options


def calling(model: Model, options: Mapping[str, Any]) -> "Calling | None":
    """Returns what enforces and reads the calls, or None if the options allow no call."""
    tools = Toolset.of(
        checked(options, "tools", ()),
        checked(options, "tool_choice", "auto"),
        checked(options, "parallel_tool_calls", True),
    )
    shows_special = checked(options, "keep_special_tokens", False)
    return model.calling(tools, shows_special) if tools.allowed else None


def _lark(options: Mapping[str, Any]) -> str | None:
    if "json_schema" not in options:
        return _checks.optional(_checks.text, "grammar", options.get("grammar"))
    if "grammar" in options:
        raise ArgumentError("give either json_schema or grammar, not both")
    return _grammar.from_schema(options["json_schema"])


def check(model: Model, options: Mapping[str, Any]) -> None:
    """Has the core check the options' ranges, by asking it to expand no nodes."""
    model.engine.expand([], 1, for_core(model, options, stop_scope="all"), index(options))


def index(options: Mapping[str, Any]) -> int:
    return int(checked(options, "index", 0))


def namespace(options: Mapping[str, Any]) -> str:
    """Returns the namespace as the core takes it, with any salt after a zero byte."""
    name, salt = checked(options, "namespace", ""), checked(options, "cache_salt", "")
    return f"{name}\0{salt}" if salt else str(name)


def is_lazy(options: Mapping[str, Any]) -> bool:
    return bool(checked(options, "lazy_logprobs", False))
