"""Search strategies. Each is a short module on the public tree API: copy one and change it."""

from ._advantages import Rollout, Segment, advantages
from ._answers import extract_answer
from ._base import Search, Strategy
from ._grading import same_answer
from ._result import Ending, Result
from ._scorers import Judge, Scorer, confidence, logprob
from ._settings import check_counts, check_range
from ._solving import solve, solve_as_completed, solve_many
from ._steps import grow_steps

# isort: split
from .beam import Beam  # The strategies come last, since they import the names above.
from .best_of_n import BestOfN
from .debate import Debate
from .deepconf import DeepConf
from .mcts import MCTS
from .particle_filter import ParticleFilter
from .tree_rollouts import TreeRollouts
from .vote import Vote

__all__ = [
    "MCTS",
    "Beam",
    "BestOfN",
    "Debate",
    "DeepConf",
    "Ending",
    "Judge",
    "ParticleFilter",
    "Result",
    "Rollout",
    "Scorer",
    "Search",
    "Segment",
    "Strategy",
    "TreeRollouts",
    "Vote",
    "advantages",
    "check_counts",
    "check_range",
    "confidence",
    "extract_answer",
    "grow_steps",
    "logprob",
    "same_answer",
    "solve",
    "solve_as_completed",
    "solve_many",
]
