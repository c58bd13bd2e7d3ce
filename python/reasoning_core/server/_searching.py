"""Runs searches on threads, within their tenant's limit on memory."""

from collections.abc import Callable, Mapping
from typing import Any, Self, TypeVar

import reasoning_core as rc

from .. import _describe
from ._search_plans import Plan
from ._service import Caller, Service
from ._tenants import Lease, bytes_of_tokens

_T = TypeVar("_T")
_BYTES_FOR_NODE = 4096
_BYTES_FOR_THREAD = 2**18
# A quota this large limits nothing, but what is left of it shows how many tokens were generated.
_ENDLESS = 2**60


def bytes_of_node(options: Mapping[str, Any]) -> int:
    """Estimates a node's memory without its tokens.

    A node keeps the stops that it was sampled under.
    """
    stop = options.get("stop") or ""
    stops = len(stop) if isinstance(stop, str) else sum(map(len, stop))
    return _BYTES_FOR_NODE + 8 * stops + 4 * len(options.get("stop_token_ids") or ())


class MeteredSearch:
    """A search whose estimated memory is charged to a lease as the search grows."""

    def __init__(self, service: Service, state: rc.search.Search, plan: Plan) -> None:
        self._service = service
        self._plan = plan
        self.state = state
        self.tree = state.tree

    @classmethod
    async def open(cls, caller: Caller, ids: list[int], options: Any, plan: Plan) -> Self:
        service = caller.service
        state = await service.in_thread(
            lambda: rc.search.Search(service.gen, ids, **options),
            undo=lambda search: search.tree.close(),
        )
        state.tree.set_quota(_ENDLESS)
        return cls(service, state, plan)

    async def run(self, lease: Lease, work: Callable[[rc.search.Search], _T]) -> _T:
        """Runs `work` on a thread.

        The search stops if the task is cancelled, or if the tenant's memory runs out.
        """
        node_bytes = bytes_of_node(self.state.options)
        quota = self.tree.quota() or 0

        def measure() -> int:
            tokens = quota - (self.tree.quota() or 0)
            return bytes_of_tokens(tokens) + node_bytes * min(tokens, self._plan.nodes)

        biases = len(self.state.options.get("logit_bias") or ())
        lease.take(_BYTES_FOR_THREAD + self._plan.sequences * (node_bytes + 8 * biases))
        searching = self._service.in_thread(lambda: work(self.state), stop=self.state.stop)
        return await lease.follow(searching, measure)


def summary_of(found: rc.search.Result) -> dict[str, Any]:
    counts = ("tokens_generated", "tokens_shared", "tokens_pruned")
    outcome = _describe.outcome(found.answer, found.votes, found.endings)
    return outcome | {name: getattr(found, name) for name in counts}


def completion_of(found: rc.search.Result) -> rc.Completion:
    """Returns the best path's last turn as a Completion, with the usage of the whole search."""
    root, last = found.path[0], found.path[-1]
    steps = found.path[1:]
    # A stop that only ended a step is part of the text.
    written = [step.raw_text for step in steps[:-1]] + [last.text_with_reasoning]
    usage = rc.Usage(
        prompt_tokens=root.usage.prompt_tokens,
        cached_tokens=root.usage.cached_tokens,
        completion_tokens=found.tokens_generated,
        reasoning_tokens=sum(node.usage.reasoning_tokens for node in found.tree.nodes),
        probe_tokens=0,
    )
    return rc.Completion(
        text=last.path_answer,
        reasoning=last.path_reasoning,
        tool_calls=last.tool_calls,
        text_with_reasoning="".join(written),
        raw_text="".join(step.raw_text for step in steps),
        token_ids=[],
        logprobs=[],
        top_logprobs=[],
        prompt_logprobs=[],
        entropies=[],
        confidences=[],
        forced_indices=[],
        seed=found.seed,
        finish_reason=last.finish_reason,
        thinking_end=next((one.thinking_end for one in steps[::-1] if one.thinking_end), None),
        governor=next((one.governor for one in steps[::-1] if one.governor), None),
        usage=usage,
    )
