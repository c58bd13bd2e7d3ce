"""Gives each segment of a tree of rollouts an advantage, from the rewards at its leaves."""

import dataclasses
import itertools
import math
import statistics
from collections.abc import Mapping

from reasoning_core import ArgumentError, Node, Trajectory

from .. import _checks


@dataclasses.dataclass(frozen=True)
class Segment:
    """The tokens from `start` up to `end` of a trajectory's `token_ids`, between two forks."""

    start: int
    end: int
    advantage: float
    """The mean reward of the rollouts that have this segment, less that of those at its start."""
    rollouts: int
    """This many rollouts have the segment. To count it once in a loss, divide by this."""


@dataclasses.dataclass(frozen=True)
class Rollout:
    """One path to a leaf, with its reward shared out along it."""

    node: Node
    reward: float
    trajectory: Trajectory = dataclasses.field(repr=False)
    segments: list[Segment]

    @property
    def advantages(self) -> list[float]:
        """The advantage of each of the trajectory's `token_ids`."""
        return [one.advantage for one in self.segments for _ in range(one.start, one.end)]


def advantages(rewards: Mapping[Node, float], *, routed_experts: bool = False) -> list[Rollout]:
    """Returns a Rollout for each leaf of one tree, in order, given the leaves' rewards.

    Paths fork wherever their tokens first differ, so it does not matter how they were cut into
    nodes. If no path is the start of another, a path's segments add up to its reward less the mean
    reward. A leaf with a reward of -inf, as a search gives a pruned one, is left out. So is a node
    above another, such as a step that a beam scored. `routed_experts` is as in `trajectory`.
    """
    if not isinstance(rewards, Mapping):
        _checks.wrong_type("rewards", "a dict from nodes to their rewards", rewards)
    _checks.instances("rewards", list(rewards), Node, "a dict", "a Node")
    if len({node._context for node in rewards}) > 1:
        raise ArgumentError(
            "the leaves must be of one tree, since they are compared with each other"
        )
    inner = {above for node in rewards for above in node._path()[:-1]}
    rollouts = [
        Rollout(node, _finite(reward), node.trajectory(routed_experts=routed_experts), [])
        for node, reward in rewards.items()
        if reward != -math.inf and node not in inner
    ]
    forks = [(rollouts, 0)] if rollouts else []
    while forks:
        forks += _branch(*forks.pop())
    return rollouts


def _branch(arrived: list[Rollout], start: int) -> list[tuple[list[Rollout], int]]:
    """Adds the segments that start at one fork, and returns the forks at which they end."""
    baseline = statistics.fmean(one.reward for one in arrived)
    branches: dict[int, list[Rollout]] = {}
    for one in arrived:
        if start < len(ids := one.trajectory.token_ids):
            branches.setdefault(ids[start], []).append(one)
    ends = []
    for branch in branches.values():
        end = _next_fork(branch, start)
        advantage = statistics.fmean(one.reward for one in branch) - baseline
        for one in branch:
            one.segments.append(Segment(start, end, advantage, len(branch)))
        ends.append((branch, end))
    return ends


def _next_fork(branch: list[Rollout], start: int) -> int:
    """Returns the first index from `start` on at which the rollouts differ, or one of them ends."""
    columns = zip(*(one.trajectory.token_ids[start:] for one in branch), strict=False)
    return start + sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))


def _finite(reward: object) -> float:
    if not math.isfinite(number := _checks.real("each reward", reward)):
        raise ArgumentError(f"each reward must be finite, got {number}")
    return number
