"""The attempts that an evaluation makes, and how each is judged."""

import dataclasses
import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping

from ..search import Result
from .journal import Outcome, PathOutcome
from .problems import Problem


@dataclasses.dataclass(frozen=True)
class Attempt:
    """One search for a problem's answer. `repeat` numbers the attempts at one problem from 0."""

    problem: Problem
    repeat: int

    @property
    def key(self) -> str:
        return f"{self.problem.key}-{self.repeat}" if self.repeat else self.problem.key

    def seed(self, first: int) -> int:
        """Returns the attempt's seed, given the seed of the problem's first attempt.

        Repeats use a hash, so that the repeats under one seed differ from those under the next
        seed.
        """
        digest = hashlib.sha256(f"{first} {self.repeat}".encode()).digest()
        return int.from_bytes(digest[:6]) if self.repeat else first

    def outcome(self, result: Result, seconds: float) -> Outcome:
        paths = [
            PathOutcome(one.answer, False, one.node.finish_reason, one.is_landed, one.is_cut)
            for one in result.endings
        ]
        ungraded = Outcome(
            key=self.key,
            expected=self.problem.answer,
            answer=result.answer,
            correct=False,
            tokens=result.tokens_generated,
            tokens_pruned=result.tokens_pruned,
            seconds=round(seconds, 4),
            text=result.text,
            finish_reason=result.path[-1].finish_reason,
            paths=paths,
        )
        return self.graded(ungraded)

    def failure(self, error: Exception) -> Outcome:
        return Outcome(
            self.key, self.problem.answer, None, False, 0, 0, 0, f"error: {error}", None, []
        )

    def graded(self, outcome: Outcome) -> Outcome:
        accepts = self.problem.accepts
        paths = outcome.paths and [
            dataclasses.replace(path, correct=accepts(path.answer)) for path in outcome.paths
        ]
        return dataclasses.replace(outcome, correct=accepts(outcome.answer), paths=paths)


def attempts_at(problems: Iterable[Problem], samples: int) -> list[Attempt]:
    """Returns `samples` attempts for each problem. A problem that is listed again gets new ones."""
    listed: Counter[str] = Counter()
    attempts: list[Attempt] = []
    for problem in problems:
        attempts += (Attempt(problem, listed[problem.key] + one) for one in range(samples))
        listed[problem.key] += samples
    return attempts


def graded_again(outcome: Outcome, attempts: Mapping[str, Attempt]) -> Outcome:
    """Grades a recorded outcome with the current grader.

    If the outcome's problem is no longer listed, it is graded against the expected answer that the
    outcome itself records.
    """
    return attempts.get(outcome.key, Attempt(Problem([], outcome.expected), 0)).graded(outcome)
