"""Best-of-N sampling."""

from dataclasses import KW_ONLY, dataclass

from reasoning_core import Node
from reasoning_core.search import Scorer, Search, check_counts, logprob


@dataclass(frozen=True)
class BestOfN:
    """Samples `n` whole answers, and takes the one with the best score."""

    n: int = 8
    _: KW_ONLY
    scorer: Scorer = logprob

    def __post_init__(self) -> None:
        check_counts(n=self.n)

    def __call__(self, search: Search) -> Node:
        return search.best(search.sample(self.n), self.scorer)
