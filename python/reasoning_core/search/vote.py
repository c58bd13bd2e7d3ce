"""Majority vote, or self-consistency."""

import math
from dataclasses import KW_ONLY, dataclass

from reasoning_core import Node
from reasoning_core.search import Scorer, Search, check_counts


@dataclass(frozen=True)
class Vote:
    """Takes the commonest answer of `n` samples. In a tie, the answer that appeared first wins.

    With `early_stop`, it samples in waves and leaves out those that could not change the winner.

    With a `scorer`, all `n` are sampled, and each vote weighs its score. If any score is negative,
    as a log-probability or a raw reward may be, each weighs exp(score) instead.
    """

    n: int = 8
    _: KW_ONLY
    early_stop: bool = True
    scorer: Scorer | None = None

    def __post_init__(self) -> None:
        check_counts(n=self.n)

    def __call__(self, search: Search) -> Node:
        if self.scorer is not None:
            return _weighted_winner(search, search.sample(self.n), self.scorer)
        samples: list[Node] = []
        groups: list[list[Node]] = []
        while left := self.n - len(samples):
            # Paths that were cut off are not counted, since any path that finishes later outranks
            # them.
            votes = [len(group) for group in groups if not search.is_cut(group[0])]
            wave = _fewest_to_settle(votes, left) if self.early_stop else left
            if wave == 0:
                break
            samples += search.sample(wave, first=len(samples))
            groups = search.group(samples)
        return max(groups, key=len, default=samples)[0]


def _weighted_winner(search: Search, samples: list[Node], scorer: Scorer) -> Node:
    """Returns the best sample of the answer with the most weight."""
    search.score(samples, scorer)
    groups = search.group(samples) or [samples]
    weights = {node: search.scores[node] for group in groups for node in group}
    if min(weights.values()) < 0:
        top = max(weights.values())
        weights = {node: 1 if one == top else math.exp(one - top) for node, one in weights.items()}
    return search.best(max(groups, key=lambda group: sum(map(weights.__getitem__, group))), scorer)


def _fewest_to_settle(votes: list[int], left: int) -> int:
    """Returns how many of the `left` votes the leader needs before nobody can overtake it."""
    lead = max(votes, default=0)
    leader = votes.index(lead) if votes else 0
    # An answer that appeared before the leader would win a tie. An answer that has not appeared yet
    # has 0 votes.
    rival = max([0, *(count + 1 for count in votes[:leader]), *votes[leader + 1 :]])
    return max(0, (rival + left - lead + 1) // 2)
