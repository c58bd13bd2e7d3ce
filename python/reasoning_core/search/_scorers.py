"""A scorer is any function from a node to a number, for the path that ends there. Higher is better.

`rc.ValueHead` is one too. A scorer with a method `many(nodes)` is given a search's nodes together.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from reasoning_core import CapacityError, Node

from ._paths import upwards

Scorer = Callable[[Node], float]
_MOST_THREADS = 64


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else -math.inf


def logprob(node: Node) -> float:
    """The mean over the tokens that the model chose. It favours fluent text, right or wrong."""
    values = []
    for step in upwards(node):
        forced = set(step.forced_indices)
        values += [value for index, value in enumerate(step.logprobs) if index not in forced]
    return _mean(values)


def confidence(node: Node) -> float:
    """The mean of the path's `confidences`, which a Search always records."""
    return _mean([value for step in upwards(node) for value in step.confidences])


@dataclass(frozen=True)
class Judge:
    """Asks the model itself. The score is the chance of `yes` against `no` after `prompt`."""

    prompt: str = "\n\nIs the reasoning above correct? Answer Yes or No.\nAnswer:"
    yes: str = " Yes"
    no: str = " No"

    def __call__(self, node: Node) -> float:
        return self.many([node])[0]

    def many(self, nodes: Sequence[Node]) -> list[float]:
        """On threads, so that the questions share batches."""
        asked: list[Node] = []
        try:
            for node in nodes:  # The question belongs in the same turn, before its end.
                is_end = node.finish_reason == "eos"
                asked.append(node.at(len(node.token_ids) - 1) if is_end else node)
            with ThreadPoolExecutor(_MOST_THREADS) as threads:
                yes, no = (
                    [threads.submit(node.score, self.prompt + word) for node in asked]
                    for word in (self.yes, self.no)
                )
                return list(map(_chance, yes, no))
        finally:
            for node in set(asked) - set(nodes):
                node.prune()


def _chance(yes: Future[list[float]], no: Future[list[float]]) -> float:
    try:
        margin = math.fsum(yes.result()) - math.fsum(no.result())
    except CapacityError:  # The path has filled the context.
        return 0.0
    return (1 + math.tanh(margin / 2)) / 2
