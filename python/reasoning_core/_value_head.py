"""A trained value head, and its file.

Format 1 is a JSON object: "format" ("reasoning_core value head"), "version", "layer", "step",
"bias" and "weights". "trained_on" is only for people to read.
"""

from __future__ import annotations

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

FORMAT = {"format": "reasoning_core value head", "version": 1}
_MOST_THREADS = 64


class HasHiddenState(Protocol):
    """What a head needs from a node. Nodes take heads as options, so this file cannot name them."""

    def hidden(self, layer: int = -1) -> NDArray[numpy.float32]: ...


class ValueHead:
    """Estimates the probability that a path leads to the right answer, from its last hidden state.

    As a governor, at the end of each step, it lands at a value of at least `threshold` (0.9) or,
    with `action="prune"`, prunes below `threshold` (0.1). As a scorer, call it with a node.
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
        hidden = node.hidden(self._layer)
        if len(hidden) != len(self._weights):
            raise ArgumentError(
                f"the value head has {len(self._weights)} weights, but this model's hidden size "
                f"is {len(hidden)}. Train one for this model."
            )
        return (1 + math.tanh((float(hidden @ self._weights) + self._bias) / 2)) / 2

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
        if stored.get("version") != FORMAT["version"]:
            raise ValueError(f"it has version {stored.get('version')}. Upgrade reasoning_core.")
        weights = _checks.items("weights", stored.get("weights"), "a list of numbers")
        self._weights = [_checks.real("each weight", weight) for weight in weights]
        self._bias = _checks.real("bias", stored.get("bias"))
        self._layer = _checks.integer("layer", stored.get("layer"))
        self._step = _checks.text("step", stored.get("step"))
        if not all(map(math.isfinite, [self._bias, *self._weights])):
            raise ValueError("its weights must be finite")

    def _act(self, threshold: float | None, action: Action) -> None:
        usual = 0.1 if prunes(action) else 0.9
        self._threshold = usual if threshold is None else _checks.real("threshold", threshold)
        self._action = action

    def _for_core(self, model: Model) -> _core.ValueHead:
        return _core.ValueHead(
            self._weights,
            self._bias,
            self._layer,
            self._threshold,
            self._step,
            prunes(self._action),
        )

    def _to_json(self) -> dict[str, Any]:
        """Includes the weights, so that a saved tree does not need the head's file."""
        names = ("weights", "bias", "layer", "step", "threshold", "action")
        return FORMAT | {name: getattr(self, f"_{name}") for name in names}

    @classmethod
    def _from_json(cls, stored: Mapping[str, Any]) -> Self:
        head = cls.__new__(cls)
        head._read(stored)
        head._act(stored["threshold"], stored["action"])
        return head
