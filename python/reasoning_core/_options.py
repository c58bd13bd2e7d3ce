"""The options of a request, and their way into the core."""

import dataclasses
import json
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Literal, TypedDict

from . import _checks, _core, _foreign, _grammar
from ._errors import ArgumentError, ArgumentTypeError
from ._governors import AnswerProbe, ConfidenceGovernor, LoopGovernor, Thinking
from ._model import Model
from ._value_head import ValueHead

Governor = LoopGovernor | ConfidenceGovernor | AnswerProbe | ValueHead
# Saved trees have these names.
_GOVERNORS = {"loop": LoopGovernor, "confidence": ConfidenceGovernor, "answer_probe": AnswerProbe}


class RunOptions(TypedDict, total=False):
    """The options of `expand` and `start`. None is the same as leaving one out."""

    max_tokens: int | None
    min_tokens: int | None
    ignore_eos: bool | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    seed: int | None
    index: int | None
    stop: str | Sequence[str] | None
    stop_scope: Literal["answer", "all"] | None
    stop_token_ids: Sequence[int] | None
    top_logprobs: int | None
    priority: int | None
    signals: bool | None
    thinking: Thinking | None
    governors: Sequence[Governor] | None
    json_schema: Mapping[str, Any] | None
    grammar: str | None


class Options(RunOptions, total=False):
    """The options of a request or a tree. None is the same as leaving one out."""

    namespace: str | None
    cache_salt: str | None
    prompt_logprobs: int | None
    keep_stop: bool | None
    keep_special_tokens: bool | None
    lazy_logprobs: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None


_SAVED = RunOptions.__optional_keys__ | {"chat_template_kwargs", "tools"}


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


def _governor_to_json(governor: Governor) -> list[object]:
    if isinstance(governor, ValueHead):
        return ["value_head", governor._to_json()]
    name = next(name for name, kind in _GOVERNORS.items() if isinstance(governor, kind))
    return [name, dataclasses.asdict(governor)]


def _governor_from_json(name: str, stored: dict[str, Any]) -> object:
    return ValueHead._from_json(stored) if name == "value_head" else _GOVERNORS[name](**stored)


_Converter = Callable[[str, Any], object]
_SAMPLING_FIELDS: dict[str, _Converter] = {
    "temperature": _checks.real,
    "top_k": _checks.integer,
    "top_p": _checks.real,
    "min_p": _checks.real,
    "repetition_penalty": _checks.real,
    "presence_penalty": _checks.real,
    "frequency_penalty": _checks.real,
    "logit_bias": _bias,
}
_RUN_FIELDS: dict[str, _Converter] = {
    "max_tokens": _checks.integer,
    "min_tokens": _checks.integer,
    "ignore_eos": _checks.flag,
    "stop": _stops,
    "stop_token_ids": _checks.token_ids,
    "keep_stop": _checks.flag,
    "keep_special_tokens": _checks.flag,
    "top_logprobs": _checks.integer,
    "prompt_logprobs": _checks.integer,
    "priority": _checks.integer,
    "signals": _checks.flag,
}


def given(
    options: Mapping[str, Any], known: Collection[str] = Options.__optional_keys__
) -> dict[str, Any]:
    """The options that are set. An unknown name is an error."""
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
    return {name: value for name, value in options.items() if value is not None}


def unknown(name: str, known: Collection[str]) -> ArgumentTypeError:
    advice = _foreign.ADVICE.get(name) or _checks.hint(name, known)
    return ArgumentTypeError(f"unknown option {name}. {advice}")


def for_core(model: Model, options: Mapping[str, Any], stop_scope: str) -> _core.RunOptions:
    """`options`, which come from `given`, over the model's defaults."""
    converted = model.engine.default_options()
    for target, fields in ((converted.sampling, _SAMPLING_FIELDS), (converted, _RUN_FIELDS)):
        for name in fields.keys() & options.keys():
            setattr(target, name, fields[name](name, options[name]))
    if "thinking" in options:
        if not isinstance(options["thinking"], Thinking):
            _checks.wrong_type("thinking", "such as rc.Thinking(budget=1000)", options["thinking"])
        converted.thinking = options["thinking"]._for_core(model)
    governors = _governors("governors", options.get("governors", ()))
    converted.governors = [governor._for_core(model) for governor in governors]
    if (lark := _lark(options)) is not None:
        converted.constrain(model.constraints.of(lark, namespace(options)))
    scope = _checks.choice("stop_scope", options.get("stop_scope", stop_scope), "answer", "all")
    converted.stop_in_thinking = scope == "all"
    converted.seed = _whole("seed", options.get("seed", converted.seed))
    return converted


def _lark(options: Mapping[str, Any]) -> str | None:
    if "json_schema" not in options:
        return _checks.optional(_checks.text, "grammar", options.get("grammar"))
    if "grammar" in options:
        raise ArgumentError("give either json_schema or grammar, not both")
    return _grammar.from_schema(options["json_schema"])


def check(model: Model, options: Mapping[str, Any]) -> None:
    """Has the core check their ranges, by expanding no nodes."""
    model.engine.expand([], 1, for_core(model, options, stop_scope="all"), index(options))


def to_json(options: Mapping[str, Any]) -> bytes:
    """A tree's, which have passed `check`. The core keeps its namespace."""
    converters = _SAMPLING_FIELDS | _RUN_FIELDS | {"seed": _whole, "index": _whole}
    converters["thinking"] = lambda _, thinking: dataclasses.asdict(thinking)
    converters["governors"] = lambda _, governors: list(map(_governor_to_json, governors))
    converters |= dict.fromkeys(("json_schema", "chat_template_kwargs"), _checks.plain)
    converters["tools"] = lambda name, tools: _checks.plain(name, list(tools))
    plain = {
        name: converters.get(name, _checks.text)(name, value)
        for name, value in options.items()
        if name in _SAVED
    }
    return json.dumps({"options": plain}).encode()


def from_json(note: bytes) -> dict[str, Any]:
    """Empty for a tree that a C++ program saved with a note of its own."""
    try:
        options = dict(json.loads(note)["options"])
        if "logit_bias" in options:
            options["logit_bias"] = dict(options["logit_bias"])
        if "thinking" in options:
            options["thinking"] = Thinking(**options["thinking"])
        if "governors" in options:
            options["governors"] = [_governor_from_json(*one) for one in options["governors"]]
    except (ValueError, TypeError, KeyError, RecursionError):
        return {}
    return given(options, _SAVED)


def _whole(name: str, value: object) -> int:
    return _checks.integer(name, value, range(2**64))


def index(options: Mapping[str, Any]) -> int:
    return _checks.integer("index", options.get("index", 0), range(2**63))


def namespace(options: Mapping[str, Any]) -> str:
    """As the core takes it, with any salt after a zero byte."""
    name = _checks.text("namespace", options.get("namespace", ""))
    salt = _checks.text("cache_salt", options.get("cache_salt", ""))
    return f"{name}\0{salt}" if salt else name


def is_lazy(options: Mapping[str, Any]) -> bool:
    return _checks.flag("lazy_logprobs", options.get("lazy_logprobs", False))
