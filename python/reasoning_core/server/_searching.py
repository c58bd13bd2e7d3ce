"""Searches, which run on threads and end when their tree is closed."""

from collections.abc import Sequence
from typing import Any

import reasoning_core as rc

from ._options import Plan
from ._service import Service


async def open_search(service: Service, problem: Any, options: dict[str, Any]) -> rc.search.Search:
    return await service.in_thread(
        lambda: rc.search.Search(service.gen, problem, **options),
        undo=lambda search: search.tree.close(),
    )


async def run_search(service: Service, search: rc.search.Search, plan: Plan) -> rc.search.Result:
    return await service.in_thread(lambda: search.run(plan.strategy), stop=search.tree.close)


def summary_of(found: rc.search.Result) -> dict[str, Any]:
    names = ("answer", "tokens_generated", "tokens_shared", "tokens_pruned")
    return {name: getattr(found, name) for name in names} | path_counts(found.endings)


def path_counts(endings: Sequence[rc.search.Ending]) -> dict[str, int]:
    return {
        "paths": len(endings),
        "paths_landed": sum(ending.is_landed for ending in endings),
        "paths_cut": sum(ending.is_cut for ending in endings),
    }


def completion_of(found: rc.search.Result) -> rc.Completion:
    """The best path's last turn, with the usage of the whole search."""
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
