"""Converts the fields of a request to the library's options and search strategies."""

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
# A search converts its options again for each step of each path, on a thread whose work is not
# limited, so the size of its `logit_bias` needs a limit of its own.
_MOST_BIASES_IN_SEARCH = 4096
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
            _specs.make("governor", *_named("governors", one), _GOVERNORS) for one in body.governors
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


def _named(param: str, spec: Spec) -> tuple[str, Mapping[str, object]]:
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


@dataclasses.dataclass(frozen=True)
class Plan:
    """A request's search strategy, with bounds on its size for the server's limits."""

    strategy: rc.search.Strategy
    sequences: int
    """The largest number of runs that the search has in progress at once."""
    nodes: int
    """The largest number of nodes that the search can create."""


def plan_of(body: Prompting, service: Service) -> Plan | None:
    if body.search is None:
        return None
    if len(body.logit_bias or ()) > _MOST_BIASES_IN_SEARCH:
        raise invalid("logit_bias", f"a search takes at most {_MOST_BIASES_IN_SEARCH} biases")

    def scorer(name: str) -> rc.search.Scorer:
        if name not in service.scorers:
            raise _specs.unknown("scorer", name, list(service.scorers))
        return service.scorers[name]

    strategy = _specs.make("strategy", *_named("search", body.search), _specs.STRATEGIES, scorer)
    if isinstance(strategy, rc.search.Beam | rc.search.ParticleFilter) and strategy.steps is None:
        # The search may use half of the tree's limit on nodes. The other half is left for clients
        # that explore the tree afterwards.
        steps = service.limits.tree_nodes // (2 * _size(strategy)[0]) - 1
        strategy = dataclasses.replace(strategy, steps=max(steps, 1))
    if isinstance(strategy, rc.search.Debate) and strategy.prompt.count("{answers}") > 1:
        raise invalid("search", "a debate's prompt may show {answers} only once")
    sequences, rounds = _size(strategy)
    if (nodes := sequences * rounds) > (most := service.limits.tree_nodes):
        raise invalid("search", f"this search could make more nodes than the limit of {most}")
    return Plan(strategy, sequences, nodes)


def _size(strategy: Any) -> tuple[int, int]:
    """Returns how many runs a strategy has at once, and the most nodes that it makes for each."""
    if isinstance(strategy, rc.search.Beam):
        return strategy.width * strategy.children, (strategy.steps or 0) + 1
    if isinstance(strategy, rc.search.ParticleFilter):
        return strategy.n, (strategy.steps or 0) + 1
    if isinstance(strategy, rc.search.TreeRollouts):
        return strategy.n * strategy.forks * strategy.children, 2 * strategy.rounds + 1
    if isinstance(strategy, rc.search.MCTS):
        return strategy.batch * strategy.children, 2 * strategy.rounds + 2
    if isinstance(strategy, rc.search.Debate):
        return strategy.agents, 2 * strategy.rounds
    if isinstance(strategy, rc.search.DeepConf):
        at_once = min(strategy.n, max(strategy.warmup, strategy.batch))
        return at_once, -(-strategy.n // at_once)
    return strategy.n, 1
