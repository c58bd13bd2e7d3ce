"""Rollouts for reinforcement learning that fork where the model was unsure (arXiv 2506.11902)."""

import heapq
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass

from reasoning_core import Node
from reasoning_core.search import Scorer, Search, check_counts, logprob


@dataclass(frozen=True)
class TreeRollouts:
    """Samples `n` whole answers, and then more that branch off them at their uncertain tokens.

    Each round takes the `n * forks` tokens with the highest entropy that have no fork yet, and
    samples `children` new endings in place of each. A branch shares the KV of all that came before.

    `scorer` gives each whole answer its reward, and the best one wins. Pass the result's `scores`
    to `advantages` for what a trainer needs.
    """

    n: int = 4
    _: KW_ONLY
    forks: int = 2
    children: int = 2
    rounds: int = 1
    scorer: Scorer = logprob

    def __post_init__(self) -> None:
        check_counts(n=self.n, forks=self.forks, children=self.children, rounds=self.rounds)

    def __call__(self, search: Search) -> Node:
        leaves = search.sample(self.n)
        forked: set[tuple[Node, int]] = set()
        for _ in range(self.rounds):
            entropies = {
                (leaf, index): entropy
                for leaf in leaves
                for index, entropy in _choices(leaf)
                if (leaf, index) not in forked
            }
            places = heapq.nlargest(self.n * self.forks, entropies, key=entropies.__getitem__)
            forked.update(places)
            stems = [leaf.at(index) for leaf, index in places]
            leaves += search.grow([stem for stem in stems for _ in range(self.children)])
        return search.best(leaves, self.scorer)


def _choices(leaf: Node) -> Iterator[tuple[int, float]]:
    """Yields the index and the entropy of each token that the model chose.

    The first is left out, since a leaf begins at a fork already.
    """
    forced = set(leaf.forced_indices)
    for index, entropy in enumerate([] if leaf.pruned else leaf.entropies):
        if index > 0 and index not in forced:
            yield index, entropy
