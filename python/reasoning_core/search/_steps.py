"""What the strategies that grow their paths step by step have in common."""

from reasoning_core import Node

from ._base import Search

_STEP_TOKENS = 256


def grow_steps(search: Search, parents: list[Node], step: str, tokens: int | None) -> list[Node]:
    """Samples a step after each parent, which ends at the text `step` or after `tokens`.

    Without `tokens`, a step has at least an eighth of the tokens before it, up to 128, and at most
    256.
    """
    if tokens is not None:
        return search.grow(parents, step, tokens)
    least = min(min(map(search.length, parents)) // 8, _STEP_TOKENS // 2)
    return search.grow(parents, step, _STEP_TOKENS, min_step_tokens=least)
