"""Converts the fields of a request to the library's options."""

import dataclasses
import hashlib
import math
import secrets
from collections.abc import Mapping
from typing import Any

import reasoning_core as rc

from .. import _specs
from ._bodies import Generating, Prompting, Sampling, Spec, Templated
from ._errors import invalid
from ._formats import grammar_of
from ._service import Service

# This maps each `reasoning_effort` to a thinking budget. Higher efforts have no budget.
_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}
_HIGHEST_PRIORITY = 2**31 - 1
_LONGEST_SETTING = 2**14
# Requests may not ask for a value head, because it is read from a file, and only the operator may
# name files.
_GOVERNORS = {name: kind for name, kind in _specs.GOVERNORS.items() if kind[0] is not rc.ValueHead}


def options_of(
    body: Generating, defaults: Mapping[str, Any], template: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Returns the library's options for a request, whose fields override `defaults`.

    The result always has a seed, so that all the request's runs share one.
    """
    options = {"seed": secrets.randbits(53), **defaults}
    options |= body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if body.max_completion_tokens is not None:
        options["max_tokens"] = body.max_completion_tokens
    # As in vLLM, a request with a lower priority goes first. The library's order is the reverse.
    if body.priority is not None:
        options["priority"] = max(-_HIGHEST_PRIORITY, min(-body.priority, _HIGHEST_PRIORITY))
    if body.seed is not None:
        options["seed"] = body.seed % 2**64
    if options.get("top_k") == -1:
        options["top_k"] = 0
    if body.stop == "":
        options["stop"] = []
    if body.logit_bias:
        options["logit_bias"] = _logit_bias(body.logit_bias)
    if body.governors is not None:
        own = [
            _specs.make("governor", *name_and_settings("governors", one), _GOVERNORS)
            for one in body.governors
        ]
        kinds = tuple(map(type, own))
        kept = [one for one in defaults.get("governors", ()) if not isinstance(one, kinds)]
        options["governors"] = own + kept
    if (budget := _budget(body, template or {})) is not None:
        options["thinking"] = _with_budget(defaults.get("thinking") or rc.Thinking(), budget)
    if body.answer_tokens is not None:
        thinking = options.get("thinking") or rc.Thinking()
        options["thinking"] = dataclasses.replace(thinking, answer_tokens=body.answer_tokens)
    if (grammar := grammar_of(body)) is not None:
        options["grammar"] = grammar
    return options


def cache_options(body: Prompting, namespace: str) -> dict[str, Any]:
    """Returns the cache options for a request, whose salt only subdivides its own namespace."""
    salt = body.cache_salt
    if body.extra_key or len((salt or "").encode(errors="replace")) > 1024:
        salt = hashlib.sha256(ascii([salt, body.extra_key]).encode()).hexdigest()
    return {"namespace": namespace, "cache_salt": salt}


def template_arguments(body: Templated, effort: str | None, service: Service) -> dict[str, Any]:
    arguments = dict(service.defaults.get("chat_template_kwargs", {}))
    if effort:
        thinks = body.chat_template_kwargs.get("enable_thinking", effort != "none")
        arguments |= service.efforts.arguments(effort, thinks)
    if body.continue_final_message and body.add_generation_prompt:
        message = "continue_final_message and add_generation_prompt cannot both be true"
        raise invalid("continue_final_message", message)
    if body.continue_final_message:
        arguments["continue_final_message"] = True
    if body.add_generation_prompt is False:
        arguments["add_generation_prompt"] = False
    if taken := body.chat_template_kwargs.keys() & {"messages", "tools"}:
        raise invalid("chat_template_kwargs", f"{taken.pop()} belongs in the body itself")
    return arguments | body.chat_template_kwargs


def for_later_turns(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the chat template's arguments, without those that say how the first prompt ends."""
    ending = ("continue_final_message", "add_generation_prompt")
    return {name: value for name, value in arguments.items() if name not in ending}


def _budget(body: Generating, template: Mapping[str, Any]) -> int | None:
    """Returns the request's thinking budget, -1 for no limit, or None if it does not set one."""
    if body.thinking_token_budget is not None:
        return body.thinking_token_budget
    # Not every chat template obeys `enable_thinking`, so a budget of 0 enforces it.
    if template.get("enable_thinking") is False:
        return 0
    return _BUDGETS.get(body.reasoning_effort, -1) if body.reasoning_effort else None


def _with_budget(usual: rc.Thinking, budget: int) -> rc.Thinking:
    """Returns `usual` with the request's budget, capped at the operator's budget in `usual`."""
    limits = [limit for limit in (budget, usual.budget) if limit is not None and limit >= 0]
    minimum = min([usual.minimum, *limits])
    return dataclasses.replace(usual, budget=min(limits, default=None), minimum=minimum)


def _logit_bias(given: Mapping[str, Any]) -> dict[int, float]:
    """Converts a request's `logit_bias`. As in OpenAI's API, a bias of -100 bans its token."""
    if not all(type(bias) in (int, float) and -100 <= bias <= 100 for bias in given.values()):
        raise invalid("logit_bias", "each logit_bias must be a number from -100 to 100")
    try:
        return {int(token): -math.inf if bias == -100 else bias for token, bias in given.items()}
    except ValueError:
        raise invalid("logit_bias", "the keys of logit_bias must be token ids") from None


def name_and_settings(param: str, spec: Spec) -> tuple[str, Mapping[str, object]]:
    settings = {"": spec} if isinstance(spec, str) else spec
    texts = [one for one in (*settings, *settings.values()) if isinstance(one, str)]
    if len(settings) > 64 or max(map(len, texts), default=0) > _LONGEST_SETTING:
        raise invalid(param, f"{param} has at most 64 settings, of {_LONGEST_SETTING} characters")
    if isinstance(spec, str):
        return _specs.split(spec)
    settings = {key: value for key, value in spec.items() if value is not None}
    name = settings.pop("type", None)
    if not isinstance(name, str):
        raise invalid(param, f'{param} needs a "type" that names it, beside its settings')
    return name, settings
