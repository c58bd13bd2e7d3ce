"""Particle filtering over steps (arXiv 2502.01618)."""

import bisect
import itertools
import math
import random
from dataclasses import KW_ONLY, dataclass

from reasoning_core import Node
from reasoning_core.search import Scorer, Search, check_counts, check_range, grow_steps, logprob


@dataclass(frozen=True)
class ParticleFilter:
    """Keeps `n` paths. Each round gives each one a step, and then draws the paths anew.

    A path is drawn in proportion to exp(score / `softness`). So a good one multiplies, but unlike
    in a beam, one that the scorer underrates still has a chance. A path that finishes keeps its
    place, and the best one wins. `steps`, `step` and `step_tokens` are as in Beam.
    """

    n: int = 8
    _: KW_ONLY
    steps: int | None = None
    step: str = "\n\n"
    step_tokens: int | None = None
    softness: float = 0.2
    scorer: Scorer = logprob

    def __post_init__(self) -> None:
        limits = {"steps": self.steps, "step_tokens": self.step_tokens}
        check_counts(n=self.n, **{name: one for name, one in limits.items() if one is not None})
        check_range("softness", self.softness, 1e-6, 1e6)

    def __call__(self, search: Search) -> Node:
        chance = random.Random(search.seed)
        particles = [search.root] * self.n
        finished: list[Node] = []
        for _ in itertools.islice(itertools.count(), self.steps):
            grown = grow_steps(search, particles, self.step, self.step_tokens)
            search.score(grown, self.scorer)
            finished += filter(search.is_finished, grown)
            going = [node for node in grown if not search.is_finished(node)]
            scores = [search.scores[node] for node in going]
            particles = [
                going[place] for place in _resample(scores, self.softness, chance.random())
            ]
            search.drop([node for node in going if node not in particles])
            if not particles:
                break
        return search.best(finished + search.grow(particles), self.scorer)


def _resample(scores: list[float], softness: float, offset: float) -> list[int]:
    """Draws as many places as there are scores, by systematic resampling.

    The draws lie evenly along the summed weights, from one random `offset` below 1. So each place
    gets its expected number of copies, rounded up or down.
    """
    best = max(scores, default=0)
    weights = (1 if score == best else math.exp((score - best) / softness) for score in scores)
    sums = list(itertools.accumulate(weights))
    points = ((offset + draw) / len(sums) * sums[-1] for draw in range(len(sums)))
    return [min(bisect.bisect(sums, point), len(sums) - 1) for point in points]
