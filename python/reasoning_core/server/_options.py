"""From the fields of a request to the library's options and strategies."""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import Any

import reasoning_core as rc

from .. import _specs
from ._bodies import Generating, ResponseFormat, Sampling, Spec
from ._errors import invalid
from ._service import Service

_BUDGETS = {"none": 0, "minimal": 256, "low": 1024, "medium": 8192}  # Higher efforts have none.
# A value head is a file, which only the operator may name.
_GOVERNORS = {name: kind for name, kind in _specs.GOVERNORS.items() if kind[0] is not rc.ValueHead}


def options_of(
    body: Generating, defaults: Mapping[str, Any], template: Mapping[str, Any] | None = None
) -> dict[str, Any]:
    """Over `defaults`. It has a seed, so that all the request's runs share one."""
    options = {"seed": secrets.randbits(53), **defaults}
    options |= body.model_dump(include=set(Sampling.model_fields), exclude_none=True)
    if body.seed is not None:
        options["seed"] = body.seed % 2**64
    if body.top_k == -1:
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
    if body.response_format and body.response_format.type != "text":
        options["json_schema"] = _schema(body.response_format)
    return options


def template_arguments(
    body: Generating, given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> dict[str, Any]:
    arguments = dict(defaults.get("chat_template_kwargs", {}))
    if body.reasoning_effort:
        arguments["enable_thinking"] = body.reasoning_effort != "none"
    if taken := given.keys() & {"messages", "tools"}:
        raise invalid("chat_template_kwargs", f"{taken.pop()} belongs in the body itself")
    return arguments | dict(given)


def _budget(body: Generating, template: Mapping[str, Any]) -> int | None:
    """-1 for no limit, and None if the request does not say."""
    if body.thinking_token_budget is not None:
        return body.thinking_token_budget
    if template.get("enable_thinking") is False:  # Not every template heeds it.
        return 0
    return _BUDGETS.get(body.reasoning_effort, -1) if body.reasoning_effort else None


def _with_budget(usual: rc.Thinking, budget: int) -> rc.Thinking:
    """The operator's budget is a ceiling."""
    limits = [limit for limit in (budget, usual.budget) if limit is not None and limit >= 0]
    minimum = min([usual.minimum, *limits])
    return dataclasses.replace(usual, budget=min(limits, default=None), minimum=minimum)


def _logit_bias(given: Mapping[str, float]) -> dict[int, float]:
    try:
        return {int(token): bias for token, bias in given.items()}
    except ValueError:
        raise invalid("logit_bias", "the keys of logit_bias must be token ids") from None


def _schema(wanted: ResponseFormat) -> dict[str, Any]:
    if wanted.type == "json_object":
        return {"type": "object"}
    if wanted.json_schema is None:
        raise invalid("response_format", "the type json_schema needs the field json_schema")
    return wanted.json_schema.value


def _named(param: str, spec: Spec) -> tuple[str, Mapping[str, object]]:
    if isinstance(spec, str):
        return _specs.split(spec)
    settings = {key: value for key, value in spec.items() if value is not None}
    name = settings.pop("type", None)
    if not isinstance(name, str):
        raise invalid(param, f'{param} needs a "type" that names it, beside its settings')
    return name, settings


@dataclasses.dataclass(frozen=True)
class Plan:
    strategy: rc.search.Strategy
    sequences: int
    """The most that it runs at once."""
    nodes: int
    """The most that it makes."""


def plan_of(spec: Spec, service: Service) -> Plan:
    def scorer(name: str) -> rc.search.Scorer:
        if name not in service.scorers:
            raise _specs.unknown("scorer", name, list(service.scorers))
        return service.scorers[name]

    strategy = _specs.make("strategy", *_named("search", spec), _specs.STRATEGIES, scorer)
    if isinstance(strategy, rc.search.Beam) and strategy.steps is None:
        # Half of a tree's nodes are left for those who explore it afterwards.
        steps = service.limits.tree_nodes // (2 * strategy.width * strategy.children) - 1
        strategy = dataclasses.replace(strategy, steps=max(steps, 1))
    sequences, rounds = _size(strategy)
    if (nodes := sequences * rounds) > (most := service.limits.tree_nodes):
        raise invalid("search", f"this search could make {nodes} nodes, and the limit is {most}")
    return Plan(strategy, sequences, nodes)


def _size(strategy: Any) -> tuple[int, int]:
    """Sequences at once, and how many nodes each of them may come to."""
    if isinstance(strategy, rc.search.Beam):
        return strategy.width * strategy.children, (strategy.steps or 0) + 1
    if isinstance(strategy, rc.search.MCTS):
        return strategy.batch * strategy.children, 2 * strategy.rounds + 2
    if isinstance(strategy, rc.search.Debate):
        return strategy.agents, 2 * strategy.rounds
    if isinstance(strategy, rc.search.DeepConf):
        at_once = min(strategy.n, max(strategy.warmup, strategy.batch))
        return at_once, -(-strategy.n // at_once)
    return strategy.n, 1
