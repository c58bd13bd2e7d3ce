"""Converts a request's `search` to a strategy, and works out how large it can grow."""

import dataclasses
from typing import Any

import reasoning_core as rc

from .. import _specs
from ._bodies import Prompting
from ._errors import invalid
from ._options import name_and_settings
from ._service import Service

# A search converts its options again for each step of each path, on a thread whose work is not
# limited, so the size of its `logit_bias` needs a limit of its own.
_MOST_BIASES_IN_SEARCH = 4096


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

    strategy = _specs.make(
        "strategy", *name_and_settings("search", body.search), _specs.STRATEGIES, scorer
    )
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
