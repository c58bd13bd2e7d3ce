"""Trains a value head: logistic regression on the hidden states at the ends of steps."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Unpack

import numpy
from numpy.typing import NDArray

from .. import AnswerProbe, ArgumentError, Generator, Node, Options, Thinking
from .._eval.problems import Problem
from ..search import Search, extract_answer, logprob, solve_as_completed

Floats = NDArray[numpy.floating[Any]]
_STEPS_IN_EXAMPLE = 8
_PENALTIES = (1e1, 1e2, 1e3, 1e4, 1e5)
_FOLDS = 3
_RESAMPLES = 500
# This is enough tokens for a closing marker, the cue of a probe and a short answer.
_STOPPED_TOKENS = 48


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

    def to_json(self) -> dict[str, Any]:
        return {"bias": self.bias, "weights": self.weights.tolist()}


@dataclasses.dataclass(frozen=True)
class _Reading:
    """What the end of one step shows."""

    hidden: Floats
    stopped_text: str | None
    """What the model answers if its thought ends here. This is None outside a thought."""


def collect(
    gen: Generator,
    problems: Sequence[Problem],
    samples: int,
    layer: int,
    step: str,
    on_problem: Callable[[int], None],
    **options: Unpack[Options],
) -> tuple[Examples, Examples]:
    """Samples answers to each problem, and returns two sets of examples.

    The first has an example for each answer. The second has one for each step within a thought,
    whose verdict is on the answer that the model gives if it is stopped there.
    """
    readings: dict[Node, list[_Reading]] = {}
    answers: dict[Node, str | None] = {}

    def sample_and_read(search: Search) -> Node:
        nodes = search.sample(samples)
        with ThreadPoolExecutor(samples * _STEPS_IN_EXAMPLE) as threads:
            pending = [
                [threads.submit(_read, node.at(end), layer) for end in _step_ends(gen, node, step)]
                for node in nodes
            ]
        for node, own in zip(nodes, pending, strict=True):
            readings[node] = [one.result() for one in own]
            answers[node] = search.answer(node)
        return nodes[0]

    outcomes: list[list[Example]] = [[] for _ in problems]
    stops: list[list[Example]] = [[] for _ in problems]
    messages = [problem.messages for problem in problems]
    solved = solve_as_completed(gen, messages, sample_and_read, **options)
    for done, (index, result) in enumerate(solved, 1):
        accepts = problems[index].accepts
        for node in result.tree.root.children[:samples]:
            steps = readings.pop(node)
            hidden = numpy.stack([one.hidden for one in steps])
            outcomes[index].append(Example(hidden, accepts(answers.pop(node)), logprob(node)))
            stops[index] += [
                Example(one.hidden[None], accepts(extract_answer(one.stopped_text)), logprob(node))
                for one in steps
                if one.stopped_text is not None
            ]
        on_problem(done)
    return outcomes, stops


def _read(step: Node, layer: int) -> _Reading:
    # A landing's wrap-up may end a step too, but the thought is then being closed already.
    if not step.reasoning or step.thinking_end or step.forced_indices or step.text:
        return _Reading(step.hidden(layer), None)
    stop_now = Thinking(0, lead_in=AnswerProbe.cue)
    (stopped,) = step.expand(
        thinking=stop_now, temperature=0, stop="\n", stop_scope="answer", max_tokens=_STOPPED_TOKENS
    )
    return _Reading(step.hidden(layer), stopped.text)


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


def has_both_verdicts(examples: Examples) -> bool:
    """Returns whether there are enough right and wrong examples to train on."""
    labels = [example.correct for problem in examples for example in problem]
    return min(sum(labels), len(labels) - sum(labels), sum(map(bool, examples))) >= _FOLDS


def train(examples: Examples) -> Head:
    """Fits a head, with the L2 penalty that does best in cross-validation over problems."""
    examples = [problem for problem in examples if problem]
    if not has_both_verdicts(examples):
        labels = [example.correct for problem in examples for example in problem]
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
    scored = [
        numpy.array([(score(one), one.correct) for one in problem])
        for problem in examples
        if problem
    ]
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
