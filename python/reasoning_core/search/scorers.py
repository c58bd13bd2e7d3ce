"""A scorer is any function from a node to a number, for the path that ends there. Higher is better.

`rc.ValueHead` is one too.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from reasoning_core import Node

__all__ = ["Judge", "Scorer", "confidence", "logprob"]

Scorer = Callable[[Node], float]


def _upwards(node: Node | None) -> Iterator[Node]:
    while node is not None:
        yield node
        node = node.parent


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else -math.inf


def logprob(node: Node) -> float:
    """The mean over the path's sampled tokens. It favours fluent text, right or wrong."""
    return _mean([value for step in _upwards(node) for value in step.logprobs])


def confidence(node: Node) -> float:
    """The mean of the path's `confidences`, which a Search always records."""
    return _mean([value for step in _upwards(node) for value in step.confidences])


@dataclass(frozen=True)
class Judge:
    """Asks the model itself. The score is the chance of `yes` against `no` after `prompt`."""

    prompt: str = "\n\nIs the reasoning above correct? Answer Yes or No.\nAnswer:"
    yes: str = " Yes"
    no: str = " No"

    def __call__(self, node: Node) -> float:
        # The question belongs in the same turn, before its end.
        asked = node.at(len(node.token_ids) - 1) if node.finish_reason == "eos" else node
        question = asked.append(self.prompt)
        margin = sum(question.score(self.yes)) - sum(question.score(self.no))
        (question if asked is node else asked).prune()
        return (1 + math.tanh(margin / 2)) / 2
