"""Monte Carlo tree search over reasoning steps."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass, field

from reasoning_core import Node
from reasoning_core.search import Scorer, Search, check_counts, check_range, logprob

_STEP_TOKENS = 256
_MOST_STAGES = 8


@dataclass(eq=False)
class _State:
    """The statistics that MCTS keeps for one node of the tree."""

    node: Node
    parent: _State | None
    children: list[_State] = field(default_factory=list)
    # These are the scores of all evaluations at or below this state.
    values: list[float] = field(default_factory=list)
    leaves: int = 0  # This counts the leaves at or below this state that can be expanded.
    # This counts the leaves at or below this state that were chosen in this round. They count as
    # visits (a virtual loss), which spreads a batch over the tree.
    pending: int = 0

    def upwards(self) -> Iterator[_State]:
        state: _State | None = self
        while state:
            yield state
            state = state.parent

    def close(self) -> None:
        """Removes this leaf from those that can be chosen."""
        for state in self.upwards():
            state.leaves -= 1


@dataclass(frozen=True)
class MCTS:
    """Each of `rounds` picks `batch` leaves by UCT, and samples `children` steps below each.

    A step's value is the score of one rollout to its path's end or, without `rollouts`, its own
    score. The best finished path wins.

    A step ends at the text `step`, or after `step_tokens`. By default the rounds are spread over
    the whole thought, whose length is estimated from the finished paths. The rounds are divided
    into up to eight stages, and each stage has its share of that length. A step is then at least
    one stage long, and leaves that are more than a stage behind are given up.
    """

    rounds: int = 8
    _: KW_ONLY
    batch: int = 2
    children: int = 3
    exploration: float = 1.0
    rollouts: bool = True
    step: str = "\n\n"
    step_tokens: int | None = None
    scorer: Scorer = logprob

    def __post_init__(self) -> None:
        check_counts(rounds=self.rounds, batch=self.batch)
        check_counts(children=self.children)
        if self.step_tokens is not None:
            check_counts(step_tokens=self.step_tokens)
        check_range("exploration", self.exploration, 0, 1e6)

    def __call__(self, search: Search) -> Node:
        root = _State(search.root, None, leaves=1)
        finished: list[Node] = []
        if self.step_tokens is None and not self.rollouts:
            # Without rollouts, only this path shows how long a path is.
            finished += search.grow([search.root])
        stages = min(self.rounds, _MOST_STAGES)
        for done in range(self.rounds):
            stage_tokens = self._stage_tokens(search, finished, stages)
            _give_up_behind(search, root, (done * stages // self.rounds - 1) * stage_tokens)
            leaves = [
                self._select(root, self.exploration) for _ in range(min(self.batch, root.leaves))
            ]
            states = self._expand(search, leaves, stage_tokens)
            ends = self._ends(search, [state.node for state in states], self.rollouts)
            for state, value in zip(states, search.score(ends, self.scorer), strict=True):
                goes_on = not search.is_finished(state.node)
                for above in state.upwards():
                    above.values.append(value)
                    above.pending = 0
                    above.leaves += goes_on
            finished += filter(search.is_finished, ends)
        if root.leaves and (not self.rollouts or all(node.pruned for node in finished)):
            finished += self._ends(search, [self._select(root, 0).node], rollouts=True)
        return search.best(finished or [search.root], self.scorer)

    def _stage_tokens(self, search: Search, finished: list[Node], stages: int) -> int:
        """Returns the length of a stage, or 0 with a fixed `step_tokens`.

        The length is also 0 until a path has finished, so the first stage has only short steps.
        """
        if self.step_tokens is not None or not finished:
            return 0
        return statistics.median_low(map(search.length, finished)) // max(stages - 1, 2)

    @staticmethod
    def _select(root: _State, exploration: float) -> _State:
        """Chooses a leaf by UCT, and removes it from those that can be chosen.

        Values are normalised to the range of those seen so far.
        """
        finite = [value for value in root.values if math.isfinite(value)] or [0]
        low, high = min(finite), max(finite)

        def bound(state: _State) -> float:
            assert state.parent
            visits = len(state.values) + state.pending
            total = sum(min(max(value, low), high) - low for value in state.values)
            bonus = math.sqrt(math.log(len(state.parent.values)) / visits)
            return total / (high - low or 1) / visits + exploration * bonus

        leaf = root
        while leaf.children:
            leaf = max((child for child in leaf.children if child.leaves), key=bound)
        leaf.close()
        for state in leaf.upwards():
            state.pending += 1
        return leaf

    def _expand(self, search: Search, leaves: list[_State], least: int) -> list[_State]:
        """Samples the children of each leaf. If siblings are equal, only the first is kept."""
        parents = [leaf for leaf in leaves for _ in range(self.children)]
        most = self.step_tokens or least + _STEP_TOKENS
        nodes = [leaf.node for leaf in parents]
        steps = search.grow(nodes, self.step, most, min_step_tokens=least)
        for leaf, node in zip(parents, steps, strict=True):
            if any(node.token_ids == child.node.token_ids for child in leaf.children):
                node.prune()
            else:
                leaf.children.append(_State(node, leaf))
        return [child for leaf in leaves for child in leaf.children]

    @staticmethod
    def _ends(search: Search, nodes: list[Node], rollouts: bool) -> list[Node]:
        going = [node for node in nodes if rollouts and not search.is_finished(node)]
        ends = dict(zip(going, search.grow(going), strict=True))
        return [ends.get(node, node) for node in nodes]


def _give_up_behind(search: Search, root: _State, tokens: int) -> None:
    """Closes the leaves whose paths are shorter than `tokens`, except for the longest.

    It also closes those that have been pruned from outside.
    """
    states = [root]
    for state in states:
        states += (child for child in state.children if child.leaves)
    lengths = {one: search.length(one.node) for one in states if one.leaves and not one.children}
    least = min(tokens, max(lengths.values(), default=0))
    for leaf, length in lengths.items():
        if length < least or leaf.node.pruned:
            leaf.close()
