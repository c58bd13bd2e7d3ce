"""Generates the text that an EAGLE-3 head learns from, and stores it with its features.

Features are the target model's hidden states, which the head reads.
"""

import itertools
import os
import random
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from .. import Generator, _core
from .._errors import ArgumentError, CapacityError, Error
from .prompts import Chat

TOP_TOKENS = 8
_BATCH_POSITIONS = 65_536  # The engine keeps the features of this many positions.


class Example(TypedDict):
    tokens: Tensor  # This has the prompt and the answer, as [length].
    features: Tensor  # The shape is [length - 1, 3 * hidden_size], in bfloat16.
    # These are the model's likeliest tokens at each position of the answer, as [answer_length,
    # TOP_TOKENS].
    top_ids: Tensor
    top_logprobs: Tensor


def save_atomically(value: object, path: Path) -> None:
    """Saves the value atomically, so that a killed process leaves the old file or the new one."""
    partial = path.with_suffix(".partial")
    with partial.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def load_examples(folder: Path) -> list[Example]:
    """Loads the folder's examples through memory maps, so that they need not fit in memory."""
    shards = sorted(folder.glob("examples-*.pt"))
    return [one for shard in shards for one in torch.load(shard, mmap=True, weights_only=True)]


def _length(examples: list[Example]) -> int:
    return sum(len(example["tokens"]) for example in examples)


class Writer:
    """Has the model answer the prompts, and writes the answers to disk as examples."""

    def __init__(
        self, generator: Generator, prompts: list[Chat], max_tokens: int, temperature: float
    ) -> None:
        self._generator, self._max_tokens, self._temperature = generator, max_tokens, temperature
        self._prompts = [self._encode(chat, number) for number, chat in enumerate(prompts, 1)]
        random.Random(0).shuffle(self._prompts)
        self.shape: dict[str, Any] = _core.record_features(
            generator._model.engine, _BATCH_POSITIONS
        )

    def _encode(self, chat: Chat, number: int) -> list[int]:
        try:
            ids = self._generator._model.prompt_ids(chat, {})
        except Error as error:
            raise ArgumentError(f"prompt {number}: {error}") from None
        most = min(self._generator.info().context_length - 2, _BATCH_POSITIONS - self._max_tokens)
        if len(ids) > most:
            raise ArgumentError(
                f"prompt {number} has {len(ids):,} tokens, and with this model and --max-tokens "
                f"the most is {most:,}"
            )
        return ids

    def write(self, folder: Path, tokens: int, report: Callable[[int], None]) -> None:
        """Adds examples to the folder until it has `tokens` tokens in all, or a little more."""
        examples = load_examples(folder)
        count, done = len(examples), _length(examples)
        needed = (tokens - done) * 3 * self.shape["hidden_size"] * 2
        if needed > (free := shutil.disk_usage(folder).free):
            raise CapacityError(
                f"the features of {tokens:,} tokens need {needed / 1e9:.1f} GB in {folder}, and "
                f"{free / 1e9:.1f} GB is free. Lower --tokens."
            )
        report(done)
        while done < tokens:
            prompts = list(self._next_batch(count, tokens - done))
            batch = self._answer(prompts, seed=count, report=lambda n, d=done: report(d + n))  # type: ignore[misc]
            save_atomically(batch, folder / f"examples-{count:09}.pt")
            count, done = count + len(batch), done + _length(batch)

    def _next_batch(self, first: int, tokens_left: int) -> Iterator[list[int]]:
        positions = 0
        for number in itertools.count():
            ids = self._prompts[(first + number) % len(self._prompts)]
            if (
                positions >= tokens_left
                or positions + len(ids) + self._max_tokens > _BATCH_POSITIONS
            ):
                return
            positions += len(ids) + self._max_tokens
            yield ids

    def _answer(
        self, prompts: list[list[int]], seed: int, report: Callable[[int], None]
    ) -> list[Example]:
        # A cached position would not be computed, and so would have no features.
        self._generator.clear_cache()
        runs = [
            self._generator.stream(
                prompt,
                max_tokens=self._max_tokens,
                temperature=self._temperature,
                top_logprobs=TOP_TOKENS,
                seed=seed + number,
            )
            for number, prompt in enumerate(prompts)
        ]
        examples: list[Example] = []
        for prompt, run in zip(prompts, runs, strict=True):
            answer = run.result()
            tokens = prompt + list(answer.token_ids)
            features = _core.features_of(self._generator._model.engine, tokens[:-1])
            values = torch.frombuffer(features, dtype=torch.float32).view(len(tokens) - 1, -1)
            examples.append(
                {
                    "tokens": torch.tensor(tokens),
                    "features": values.bfloat16(),
                    "top_ids": torch.tensor([list(top) for top in answer.top_logprobs]),
                    "top_logprobs": torch.tensor([[*top.values()] for top in answer.top_logprobs]),
                }
            )
            report(_length(examples))
        return examples
