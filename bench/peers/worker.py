"""The workloads, written once over what each engine must provide, and the loop that serves them.

Except in `think` and `vote`, every engine decodes greedily and ignores end-of-sequence, so that all
do the same work. Branches are given different first tokens, so that none can be merged.
"""

import json
import os
import random
import sys
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

Tokens = list[int]

QUESTIONS = [
    "A tank fills in 6 hours through one pipe and in 9 through another, and a drain empties it in "
    "12. All three open at noon, and the drain is closed at 2 pm. When is the tank full?",
    "How many positive integers below 1,000 are divisible by 7 and have digits that add up to 16?",
    "A triangle has sides of 13, 14 and 15. How far is its incentre from its circumcentre?",
    "Write a Python function that merges overlapping intervals, and explain why it is correct.",
    "A fair die is rolled until two sixes come in a row. What is the expected number of rolls?",
]
THOUGHT_TOKENS = 1024
# Every vote makes room for a prompt of this length, so that all can use one context.
LONGEST_PROMPT = 512


class Engine(Protocol):
    def prepare(self, positions: int, branches: int) -> None:
        """Makes room for a workload, outside the timing."""

    def open(self, prompt: Tokens) -> Any:
        """Computes a prompt, until its first token. Returns a branch."""

    def grow(self, parents: list[Any], firsts: Tokens, tokens: int) -> tuple[list[Any], float]:
        """Under each parent, a branch for each of `firsts`, which then decodes `tokens` tokens.

        Returns the branches, and the seconds that those decoding steps took.
        """

    def retire(self, parents: list[Any]) -> None:
        """They get no more children, but those they have live on."""

    def drop(self, branches: list[Any]) -> None: ...


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _tokens(seed: object, count: int) -> Tokens:
    return random.Random(str(seed)).sample(range(100, 30_000), count)


class Workloads:
    """Each but `vote` returns tokens a second.

    An engine needs `think`, `logits`, `copy` and `sample` only if it is asked for those workloads.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._roots: dict[tuple[int, int], Any] = {}

    def prefill(self, seed: int, length: int) -> float:
        self._engine.prepare(length, 1)
        prompt = _tokens(("prefill", seed), length)
        opened: list[Any] = []
        seconds = seconds_of(lambda: opened.append(self._engine.open(prompt)))
        self._engine.drop(opened)
        return length / seconds

    def decode(self, seed: int, depth: int, branches: int, tokens: int) -> float:
        self._engine.prepare(depth + branches * (tokens + 2), branches)
        key = (depth, branches)
        if key not in self._roots:
            self._roots[key] = self._engine.open(_tokens(key, depth))
        grown, seconds = self._engine.grow([self._roots[key]], _tokens(seed, branches), tokens)
        self._engine.drop(grown)
        return branches * tokens / seconds

    def decode_apart(self, seed: int, depth: int, branches: int, tokens: int) -> float:
        """Decodes under a copy of the prompt for each branch, as samples that have long parted."""
        engine = self._engine
        engine.prepare((2 * branches + 1) * (depth + tokens + 2), 2 * branches)
        root = engine.open(_tokens(depth, depth))
        copies = [engine.copy(root) for _ in range(branches)]
        grown, seconds = engine.grow(copies, _tokens(seed, 1), tokens)
        engine.drop([root, *copies, *grown])
        return branches * tokens / seconds

    def vote(self, prompt: Tokens, count: int, **options: Any) -> dict[str, Any]:
        """Samples `count` replies to their ends, from a cold prompt."""
        self._engine.prepare((count + 1) * (LONGEST_PROMPT + options["max_tokens"]), count)
        start = time.perf_counter()
        replies, tokens = self._engine.sample(prompt, count, **options)
        return {"replies": replies, "tokens": tokens, "seconds": time.perf_counter() - start}

    def think(self, seed: int) -> float:
        return self._engine.think(QUESTIONS[seed % len(QUESTIONS)], seed, THOUGHT_TOKENS)

    def save_logits(self, tokens: Tokens, path: str) -> float:
        """Writes the logits after each token to a NumPy file."""
        return len(tokens) / seconds_of(lambda: np.save(path, self._engine.logits(tokens)))

    def beam(
        self, seed: int, length: int, width: int, children: int, steps: int, tokens: int
    ) -> float:
        """From the cold prompt on. A seeded draw picks the survivors, the same for each engine."""
        engine, choices = self._engine, random.Random(seed)
        engine.prepare(length + width * (steps + children) * (tokens + 2), width * (children + 1))
        start = time.perf_counter()
        beam = [engine.open(_tokens(("beam", seed), length))]
        for step in range(steps):
            firsts = _tokens((seed, step), width * children // len(beam))
            grown, _ = engine.grow(beam, firsts, tokens)
            engine.retire(beam)
            choices.shuffle(grown)
            engine.drop(grown[width:])
            beam = grown[:width]
        seconds = time.perf_counter() - start
        engine.drop(beam)
        return steps * width * children * tokens / seconds


def serve(make_engine: Callable[..., Engine]) -> None:
    """Answers each line of JSON on standard input with a line of JSON."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # What a library prints must not pass for an answer.
    workloads = Workloads(make_engine(**json.loads(sys.argv[1])))
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(getattr(workloads, request.pop("kind"))(**request)), file=answers)
