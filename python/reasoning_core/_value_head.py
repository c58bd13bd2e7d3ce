"""A trained value head, and its file.

The file is a JSON object: "format" ("reasoning_core value head"), "version", "layer", "step", and
the "bias" and "weights" that estimate whether the path will end in the right answer. From version 2
on it may have "landing", an object with another "bias" and "weights". Those estimate whether the
answer would be right if the thought ended now. "trained_on" is only for people to read.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from . import _checks, _core
from ._errors import ArgumentError, StorageError, StorageNotFoundError
from ._files import read_user_file
from ._governors import Action, prunes
from ._model import Model

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

FORMAT = {"format": "reasoning_core value head", "version": 2}
_MOST_THREADS = 64
_SETTINGS = ("layer", "step", "threshold", "action")


class HasHiddenState(Protocol):
    """What a head needs from a node. Nodes take heads as options, so this file cannot name them."""

    def hidden(self, layer: int = -1) -> NDArray[numpy.float32]: ...


@dataclasses.dataclass(frozen=True)
class _Classifier:
    """A logistic regression on a hidden state."""

    weights: list[float]
    bias: float

    @classmethod
    def read(cls, stored: object) -> Self:
        if not isinstance(stored, dict):
            raise ValueError("it was not written by train-probe")
        listed = _checks.items("weights", stored.get("weights"), "a list of numbers")
        weights = [_checks.real("each weight", weight) for weight in listed]
        bias = _checks.real("bias", stored.get("bias"))
        if not all(map(math.isfinite, [bias, *weights])):
            raise ValueError("its weights must be finite")
        return cls(weights, bias)


class ValueHead:
    """Estimates the probability that a path leads to the right answer, from its last hidden state.

    As a scorer, call it with a node. As a governor, it acts at the end of each step. With
    `action="prune"`, it prunes a path whose value is below `threshold` (0.1). By default it lands a
    thought once the answer so far is right with a probability of at least `threshold` (0.95).
    `reasoning-core train-probe` writes its file.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        threshold: float | None = None,
        action: Action = "land",
    ) -> None:
        file = Path(os.fsdecode(_checks.path("path", path)))
        if not file.exists():
            raise StorageNotFoundError(f"there is no value head at {file}")
        try:
            self._read(json.loads(read_user_file(file)))
        except (ValueError, RecursionError) as error:
            raise StorageError(f"cannot load the value head {file}: {error}") from None
        self._act(threshold, action)

    def __call__(self, node: HasHiddenState) -> float:
        hidden, weights = node.hidden(self._layer), self._outcome.weights
        if len(hidden) != len(weights):
            raise ArgumentError(
                f"the value head has {len(weights)} weights, but this model's hidden size "
                f"is {len(hidden)}. Train one for this model."
            )
        return (1 + math.tanh((float(hidden @ weights) + self._outcome.bias) / 2)) / 2

    def many(self, nodes: Sequence[HasHiddenState]) -> list[float]:
        """Scores the nodes on many threads, so that their queries share a batch."""
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(_MOST_THREADS) as threads:
            return list(threads.map(self, nodes))

    def __repr__(self) -> str:
        return f"<ValueHead on layer {self._layer}, {self._action} at {self._threshold}>"

    def _read(self, stored: object) -> None:
        if not isinstance(stored, dict) or stored.get("format") != FORMAT["format"]:
            raise ValueError("it was not written by train-probe")
        if stored.get("version") not in (1, FORMAT["version"]):
            raise ValueError(f"it has version {stored.get('version')}. Upgrade reasoning_core.")
        self._outcome = _Classifier.read(stored)
        self._landing = _Classifier.read(stored.get("landing", stored))
        self._layer = _checks.integer("layer", stored.get("layer"))
        self._step = _checks.text("step", stored.get("step"))

    def _act(self, threshold: float | None, action: Action) -> None:
        usual = 0.1 if prunes(action) else 0.95
        self._threshold = usual if threshold is None else _checks.real("threshold", threshold)
        self._action = action

    def _for_core(self, model: Model) -> _core.ValueHead:
        # A strong model's outcome looks good from its first step on, long before it has found the
        # answer. So that estimate cannot say when to land.
        used = self._outcome if prunes(self._action) else self._landing
        return _core.ValueHead(
            used.weights, used.bias, self._layer, self._threshold, self._step, prunes(self._action)
        )

    def _to_json(self) -> dict[str, Any]:
        """Includes the weights, so that a saved tree does not need the head's file."""
        settings = {name: getattr(self, f"_{name}") for name in _SETTINGS}
        return FORMAT | vars(self._outcome) | {"landing": vars(self._landing)} | settings

    @classmethod
    def _from_json(cls, stored: Mapping[str, Any]) -> Self:
        head = cls.__new__(cls)
        head._read(stored)
        head._act(stored["threshold"], stored["action"])
        return head
