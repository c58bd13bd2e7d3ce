"""Trains a value head: logistic regression on the hidden states at the ends of steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

import numpy
from numpy.typing import NDArray

from .. import ArgumentError, Generator, Node, Options
from .._eval.problems import Problem
from ..search import Search, logprob, solve_as_completed

Floats = NDArray[numpy.floating[Any]]
_STEPS_IN_EXAMPLE = 8
_PENALTIES = (1e1, 1e2, 1e3, 1e4, 1e5)
_FOLDS = 3
_RESAMPLES = 500


@dataclasses.dataclass(frozen=True)
class Example:
    """One sampled answer, with its hidden states, its verdict and its mean log-probability."""

    hidden: Floats  # The shape is [step, hidden_size], and the last step is the answer's end.
    correct: bool
    logprob: float


Examples = Sequence[Sequence[Example]]  # [problem][sample]
Score = Callable[[Example], float]


@dataclasses.dataclass(frozen=True)
class Head:
    weights: Floats
    bias: float

    def logits(self, example: Example) -> Floats:
        return example.hidden @ self.weights + self.bias


def collect(
    gen: Generator,
    problems: Sequence[Problem],
    samples: int,
    layer: int,
    step: str,
    on_problem: Callable[[int], None],
    **options: Unpack[Options],
) -> Examples:
    """Samples answers to each problem, and returns their hidden states and their verdicts."""
    states: dict[Node, Floats] = {}
    answers: dict[Node, str | None] = {}

    def sample_and_read_states(search: Search) -> Node:
        nodes = search.sample(samples)
        with ThreadPoolExecutor(samples * _STEPS_IN_EXAMPLE) as threads:
            reads = [
                [threads.submit(node.at(end).hidden, layer) for end in _step_ends(gen, node, step)]
                for node in nodes
            ]
            for node, own in zip(nodes, reads, strict=True):
                states[node] = numpy.stack([read.result() for read in own])
        answers.update((node, search.answer(node)) for node in nodes)
        return nodes[0]

    examples: dict[int, list[Example]] = {}
    messages = [problem.messages for problem in problems]
    for index, result in solve_as_completed(gen, messages, sample_and_read_states, **options):
        examples[index] = [
            Example(
                states.pop(node),
                problems[index].accepts(answers.pop(node)),
                logprob(node),
            )
            for node in result.tree.root.children[:samples]
        ]
        on_problem(len(examples))
    return [examples[index] for index in range(len(problems))]


def _step_ends(gen: Generator, node: Node, step: str) -> list[int]:
    """Returns where steps end, as token counts.

    The result has the answer's end, and an evenly spread selection of the earlier ends.
    """
    ends, tail = [], ""
    for count, token in enumerate(node.token_ids[:-1], 1):
        tail = tail[len(tail) - min(len(tail), len(step) - 1) :] + gen.detokenize([token])
        if step in tail:
            ends.append(count)
    stride = max(1, math.ceil(len(ends) / (_STEPS_IN_EXAMPLE - 1)))
    return [*ends[::stride], len(node.token_ids)]


def train(examples: Examples) -> Head:
    """Fits a head, with the L2 penalty that does best in cross-validation over problems."""
    labels = [example.correct for problem in examples for example in problem]
    if min(sum(labels), len(labels) - sum(labels)) < _FOLDS or len(examples) < _FOLDS:
        raise ArgumentError(
            f"{sum(labels)} of {len(labels)} training answers were right, and a head needs several "
            "of both kinds. Use more problems or samples, or problems that suit the model."
        )

    def loss(penalty: float) -> float:
        total = 0.0
        for fold in range(_FOLDS):
            head = _fit([one for i, one in enumerate(examples) if i % _FOLDS != fold], penalty)
            for example in (one for problem in examples[fold::_FOLDS] for one in problem):
                logits = head.logits(example)
                total += float(numpy.logaddexp(0, -logits if example.correct else logits).mean())
        return total

    return _fit(examples, min(_PENALTIES, key=loss))


def _fit(examples: Examples, penalty: float) -> Head:
    """Fits a logistic regression by Newton's method on standardised features.

    Each answer has the same total weight, however many steps it has.
    """
    flat = [example for problem in examples for example in problem]
    steps = [len(example.hidden) for example in flat]
    labels = numpy.repeat([float(example.correct) for example in flat], steps)
    shares = numpy.repeat([1 / count for count in steps], steps)
    states = numpy.concatenate([example.hidden for example in flat]).astype(float)
    mean, spread = states.mean(0), states.std(0) + 1e-6
    features = numpy.column_stack([(states - mean) / spread, numpy.ones(len(states))])
    ridge = numpy.append(numpy.full(len(mean), penalty), 1e-3)
    weights = numpy.zeros(len(ridge))
    for _ in range(25):
        probabilities = (1 + numpy.tanh(features @ weights / 2)) / 2
        slope = features.T @ (shares * (probabilities - labels)) + ridge * weights
        scaled = features * numpy.sqrt(shares * probabilities * (1 - probabilities))[:, None]
        change = numpy.linalg.solve(scaled.T @ scaled + numpy.diag(ridge), slope)
        weights -= change
        if slope @ change < 1e-3:
            break
    plain = weights[:-1] / spread
    return Head(plain, float(weights[-1] - plain @ mean))


def auroc(examples: Examples, score: Score) -> tuple[float, float, float]:
    """Returns the AUROC, and the ends of its 95% bootstrap interval over problems.

    The AUROC is the probability that a right answer scores higher than a wrong one.
    """
    scored = [numpy.array([(score(one), one.correct) for one in problem]) for problem in examples]
    random = numpy.random.default_rng(0)
    resampled = [
        _auroc(
            numpy.concatenate([scored[i] for i in random.integers(len(scored), size=len(scored))])
        )
        for _ in range(_RESAMPLES)
    ]
    low, high = numpy.percentile(
        [one for one in resampled if not math.isnan(one)] or [math.nan], [2.5, 97.5]
    )
    return _auroc(numpy.concatenate(scored)), float(low), float(high)


def _auroc(scored: Floats) -> float:
    right, wrong = scored[scored[:, 1] == 1, 0], numpy.sort(scored[scored[:, 1] == 0, 0])
    if not (len(right) and len(wrong)):
        return math.nan
    below = numpy.searchsorted(wrong, right, "left") + numpy.searchsorted(wrong, right, "right")
    return float(below.mean() / 2 / len(wrong))
