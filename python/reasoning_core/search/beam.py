"""Step-level beam search, with three ways to share out the next round's children."""

import itertools
import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from reasoning_core import ArgumentError, Node
from reasoning_core.search import Scorer, Search, check_counts, check_range, grow_steps, logprob


@dataclass(frozen=True)
class Beam:
    """Each round samples up to `width * children` steps, scores them, and prunes the worse ones.

    `allocation` says which go on:
        "top": the best `width`, with `children` each.
        "rebase": all, with children in proportion to exp(score / `softness`) (arXiv 2408.00724).
        "dvts": the best step in each of `width` independent subtrees.

    A step ends at the text `step`, or after `step_tokens`. By default steps grow with the path, so
    that a long thought is not judged after every short line: each has at least an eighth of the
    tokens before it, up to 128, and at most 256.

    A path that finishes keeps its place in the beam, and the best one wins. The rounds go on until
    all have finished. With `steps`, the paths that are left after so many run to their end.
    """

    width: int = 4
    children: int = 4
    _: KW_ONLY
    steps: int | None = None
    step: str = "\n\n"
    step_tokens: int | None = None
    allocation: Literal["top", "rebase", "dvts"] = "top"
    softness: float = 0.2
    scorer: Scorer = logprob

    def __post_init__(self) -> None:
        check_counts(width=self.width, children=self.children)
        limits = {"steps": self.steps, "step_tokens": self.step_tokens}
        check_counts(**{name: limit for name, limit in limits.items() if limit is not None})
        check_range("softness", self.softness, 1e-6, 1e6)
        if self.allocation not in ("top", "rebase", "dvts"):
            raise ArgumentError(f"allocation must be top, rebase or dvts, got {self.allocation!r}")

    def __call__(self, search: Search) -> Node:
        parents = [search.root] * (self.width * self.children)
        finished: list[Node] = []
        for _ in itertools.islice(itertools.count(), self.steps):
            grown = grow_steps(search, parents, self.step, self.step_tokens)
            search.score(grown, self.scorer)
            counts = self._allocate(search, grown, len(finished))
            search.drop([node for node in grown if node not in counts])
            finished += filter(search.is_finished, counts)
            going = [node for node in counts if not search.is_finished(node)]
            parents = [node for node in going for _ in range(counts[node])]
            if not parents:
                break
        return search.best(finished + search.grow(going) or grown, self.scorer)

    def _allocate(self, search: Search, grown: list[Node], finished: int) -> dict[Node, int]:
        """Returns the steps that are kept, each with the number of children that it gets."""
        score = search.scores.__getitem__

        def rank(node: Node) -> tuple[bool, float]:
            """Ranks a path that was cut off below every path that finished or can continue."""
            return not search.is_cut(node), score(node)

        if self.allocation == "dvts":
            subtrees = (grown[i : i + self.children] for i in range(0, len(grown), self.children))
            bests = (max(subtree, key=rank) for subtree in subtrees)
            return {node: self.children for node in bests if not node.pruned}
        distinct: dict[tuple[int, ...], Node] = {}
        for node in sorted(grown, key=rank, reverse=True):
            if not node.pruned:
                distinct.setdefault(tuple(node.path_ids), node)
        ranked = list(distinct.values())
        if self.allocation == "top":
            return dict.fromkeys(ranked[: self.width - finished], self.children)
        ended = [node for node in ranked if search.is_finished(node)]
        going = [node for node in ranked if not search.is_finished(node)]
        total = self.width * self.children - finished - len(ended)
        shares = _share_out(total, list(map(score, going)), self.softness)
        kept = {node: share for node, share in zip(going, shares, strict=True) if share}
        return dict.fromkeys(ended, 0) | kept


def _share_out(total: int, scores: list[float], softness: float) -> list[int]:
    """Divides `total` among scores, in proportion to their softmax.

    The scores must be in descending order. Rounding the running sum hands out exactly `total`.
    """
    weights = [1 if one == scores[0] else math.exp((one - scores[0]) / softness) for one in scores]
    ends = [round(total * sum(weights[: i + 1]) / sum(weights)) for i in range(len(weights))]
    return [end - start for start, end in zip([0, *ends], ends, strict=False)]
