"""DeepConf (arXiv 2508.15260): a vote that ends unconfident samples early."""

import itertools
from dataclasses import KW_ONLY, dataclass

from reasoning_core import ConfidenceGovernor, Node
from reasoning_core.search import Search, check_counts, check_range


@dataclass(frozen=True)
class DeepConf:
    """A vote that is weighted by confidence, and that prunes samples with little of it.

    A sample's score is its lowest mean confidence over `window` tokens, and is also the weight of
    its vote. The best share `keep` of the first `warmup` samples sets a threshold. Later samples
    are drawn `batch` at a time, up to `n` in all, and are pruned when they fall below that
    threshold. The search ends once an answer has the share `consensus` of the weight.
    """

    n: int = 64
    _: KW_ONLY
    warmup: int = 16
    keep: float = 0.5
    window: int = 2048
    consensus: float = 0.95
    batch: int = 8

    def __post_init__(self) -> None:
        check_counts(n=self.n, warmup=self.warmup, window=self.window, batch=self.batch)
        check_range("keep", self.keep, 0, 1)
        check_range("consensus", self.consensus, 0, 1)

    def __call__(self, search: Search) -> Node:
        samples = search.sample(min(self.warmup, self.n))
        search.score(samples, self._score)
        # A path that runs on until it is cut off is often very confident, so it must not set the
        # threshold.
        whole = [one for one in samples if not search.is_cut(one)] or samples
        ranked = sorted((search.scores[one] for one in whole), reverse=True)
        threshold = ranked[max(1, round(self.keep * len(ranked))) - 1]
        governor = ConfidenceGovernor(
            window=self.window, confidence_below=threshold, step="", action="prune"
        )
        governors = [*(search.options.get("governors") or ()), governor]
        while True:
            groups = search.group([one for one in samples if search.scores[one] >= threshold])
            weights = [sum(search.scores[one] for one in group) for group in groups]
            is_whole = groups and not search.is_cut(groups[0][0])
            settled = is_whole and max(weights) >= self.consensus * sum(weights)
            if settled or len(samples) == self.n:
                break
            count = min(self.batch, self.n - len(samples))
            more = search.sample(count, first=len(samples), governors=governors)
            search.score(more, self._score)
            samples += more
        winners = groups[weights.index(max(weights))] if is_whole else samples
        return search.best(winners, self._score)

    def _score(self, node: Node) -> float:
        sums = [0.0, *itertools.accumulate(node.confidences)]
        window = min(self.window, len(sums) - 1)
        if window == 0:
            return 0.0
        return min(sums[end] - sums[end - window] for end in range(window, len(sums))) / window
