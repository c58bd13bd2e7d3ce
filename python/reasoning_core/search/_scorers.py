"""A scorer is a function that takes a node and scores the path that ends there. Higher is better.

`rc.ValueHead` and `rc.RewardModel` are scorers too. A scorer with a method `many(nodes)` is given a
search's nodes together.
"""

import array
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from reasoning_core import CapacityError, Node

from .. import _core, _waiting
from ._paths import upwards

Scorer = Callable[[Node], float]


def _mean(values: list[float]) -> float:
    return math.fsum(values) / len(values) if values else -math.inf


def logprob(node: Node) -> float:
    """Returns the mean log-probability of the tokens that the model chose on the path.

    This score favours fluent text, whether it is right or wrong.
    """
    values = []
    for step in upwards(node):
        forced = set(step.forced_indices)
        values += [value for index, value in enumerate(step.logprobs) if index not in forced]
    return _mean(values)


def confidence(node: Node) -> float:
    """Returns the mean of the path's `confidences`, which a Search always records."""
    return _mean([value for step in upwards(node) for value in step.confidences])


@dataclass(frozen=True)
class Judge:
    """A scorer that asks the model itself whether a path is right.

    The score is the probability of `yes`, as against `no`, after the path and `prompt`.
    """

    prompt: str = "\n\nIs the reasoning above correct? Answer Yes or No.\nAnswer:"
    yes: str = " Yes"
    no: str = " No"

    def __call__(self, node: Node) -> float:
        return self.many([node])[0]

    def many(self, nodes: Sequence[Node]) -> list[float]:
        """Scores several nodes.

        All runs start before any is awaited, so that they share batches.
        """
        asked: list[Node] = []
        try:
            # The question belongs in the same turn, so it goes before any end-of-sequence token.
            for node in nodes:
                is_end = node.finish_reason == "eos"
                asked.append(node.at(len(node.token_ids) - 1) if is_end else node)
            questions = [self._ask(node) for node in asked]
            _waiting.wait([run for runs in questions for run in runs])
            return list(map(_probability_of_yes, questions))
        finally:
            for node in set(asked) - set(nodes):
                node.prune()

    def _ask(self, node: Node) -> list[_core.Run]:
        """Starts the runs that score yes and no. There are none if the path fills the context."""
        ids_of = node._context.model.continuation_ids
        try:
            words = [ids_of("the judge's prompt", self.prompt + one) for one in (self.yes, self.no)]
            return [node._handle.score(ids) for ids in words]
        except CapacityError:
            return []


def _probability_of_yes(runs: list[_core.Run]) -> float:
    if not runs:
        return 0.0
    yes, no = (math.fsum(array.array("f", run.value_bytes())) for run in runs)
    return (1 + math.tanh((yes - no) / 2)) / 2
