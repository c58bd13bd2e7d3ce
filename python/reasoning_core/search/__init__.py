"""Search strategies. Each is a short module on the public tree API: copy one and change it."""

from ._answers import extract_answer
from ._base import Search, Strategy
from ._grading import same_answer
from ._result import Ending, Result
from ._scorers import Judge, Scorer, confidence, logprob
from ._settings import check_counts, check_range
from ._solving import solve, solve_as_completed, solve_many

# isort: split
from .beam import Beam  # The strategies come last, since they import the names above.
from .best_of_n import BestOfN
from .debate import Debate
from .deepconf import DeepConf
from .mcts import MCTS
from .vote import Vote

__all__ = [
    "MCTS",
    "Beam",
    "BestOfN",
    "Debate",
    "DeepConf",
    "Ending",
    "Judge",
    "Result",
    "Scorer",
    "Search",
    "Strategy",
    "Vote",
    "check_counts",
    "check_range",
    "confidence",
    "extract_answer",
    "logprob",
    "same_answer",
    "solve",
    "solve_as_completed",
    "solve_many",
]
