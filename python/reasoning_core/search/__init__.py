"""Search strategies. Each is a short module on the public tree API: copy one and change it."""

from .answers import extract_answer, same_answer
from .base import Result, Search, Strategy
from .beam import Beam
from .best_of_n import BestOfN
from .debate import Debate
from .deepconf import DeepConf
from .mcts import MCTS
from .scorers import Judge, Scorer, confidence, logprob
from .solving import solve, solve_as_completed, solve_many
from .vote import Vote

__all__ = [
    "MCTS",
    "Beam",
    "BestOfN",
    "Debate",
    "DeepConf",
    "Judge",
    "Result",
    "Scorer",
    "Search",
    "Strategy",
    "Vote",
    "confidence",
    "extract_answer",
    "logprob",
    "same_answer",
    "solve",
    "solve_as_completed",
    "solve_many",
]
