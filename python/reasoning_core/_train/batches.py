"""Cuts examples into pieces, and deals the pieces into batches.

A head has a row for each token of an example but the first and the last.
"""

import dataclasses
import random

import torch
from torch import Tensor

from .examples import Example


@dataclasses.dataclass(frozen=True)
class Piece:
    """Consecutive rows of an example, of which at least the last is in the answer."""

    example: Example
    first: int
    end: int

    def __len__(self) -> int:
        return self.end - self.first

    def rows(self) -> tuple[Tensor, ...]:
        """Returns the piece's training rows, as five tensors.

        Each row has a token, the features of the position before it, the model's top ids and top
        log-probabilities for the next token, and the number of rows from this one on that have such
        a target. That number is 0 in the prompt, whose top ids mean nothing.
        """
        example, prompt_rows = self.example, _prompt_rows(self.example)
        rows = torch.arange(self.first, self.end)
        targets = (rows - prompt_rows + 1).clamp(min=0)
        return (
            example["tokens"][rows + 1],
            example["features"][rows],
            example["top_ids"][targets],
            example["top_logprobs"][targets],
            (self.end - rows) * (rows >= prompt_rows),
        )


def _prompt_rows(example: Example) -> int:
    return len(example["tokens"]) - len(example["top_ids"]) - 1


def _cut(example: Example, most_rows: int, rng: random.Random) -> list[Piece]:
    """Cuts at a random offset, so that the head also learns to start in the middle of a text."""
    rows = len(example["tokens"]) - 2
    starts = range(-rng.randrange(most_rows), rows, most_rows)
    pieces = [Piece(example, max(0, start), min(rows, start + most_rows)) for start in starts]
    return [piece for piece in pieces if piece.end > _prompt_rows(example)]


def deal(examples: list[Example], piece_rows: int, batch_rows: int, seed: int) -> list[list[Piece]]:
    """Returns the batches of one epoch. Each but the last has at least `batch_rows` rows."""
    rng = random.Random(seed)
    pieces = [piece for example in examples for piece in _cut(example, piece_rows, rng)]
    rng.shuffle(pieces)
    batches: list[list[Piece]] = []
    rows = batch_rows
    for piece in pieces:
        if rows >= batch_rows:
            batches.append([])
            rows = 0
        batches[-1].append(piece)
        rows += len(piece)
    return batches
