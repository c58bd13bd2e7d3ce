"""The head of a reward model, which turns a hidden state into a score."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from .. import _checks, _core
from .._errors import ArgumentError, ModelError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

    Floats = NDArray[numpy.float32]

# A "sequence" model scores a whole text at its last token. A "token" model scores each step at the
# step's last token, and a "process" model at a marker that follows the step.
Kind = Literal["sequence", "token", "process"]
# Qwen's two classes have a head of two layers, and this many labels whatever their config says.
_QWEN_CLASSES: dict[str, tuple[Kind, int]] = {
    "Qwen2ForProcessRewardModel": ("process", 2),
    "Qwen2ForRewardModel": ("sequence", 1),
}
_ENDINGS: dict[str, Kind] = {
    "ForSequenceClassification": "sequence",
    "ForTokenClassification": "token",
}


class Head:
    """Reads a checkpoint's head, and applies it in float32."""

    def __init__(self, folder: Path, config: Mapping[str, Any], label: int | None) -> None:
        listed = config.get("architectures")
        architecture = str(listed[0]) if isinstance(listed, list) and listed else ""
        self.kind, labels = _QWEN_CLASSES.get(architecture) or (
            _kind_of(architecture, folder),
            _count_labels(config),
        )
        if label is None and labels > 2:
            raise ArgumentError(
                f"this model has {labels} labels, so say which is the reward: label="
            )
        self._label = (
            labels - 1 if label is None else _checks.integer("label", label, range(labels))
        )
        text_config = config.get("text_config") or config
        hidden = _checks.count("hidden_size", text_config.get("hidden_size"))
        if architecture in _QWEN_CLASSES:
            shapes = {"score.0": (hidden, hidden), "score.2": (labels, hidden)}
        else:
            shapes = {"score": (labels, hidden)}
        self._layers = [_read_layer(folder, name, *shape) for name, shape in shapes.items()]

    def __call__(self, hidden: Floats) -> float:
        """Returns the label's probability, or a sequence model's one output as it is.

        States are scored one at a time, so that a score does not depend on its batch.
        """
        for weight, bias in self._layers[:-1]:
            hidden = (weight @ hidden + bias).clip(min=0)
        weight, bias = self._layers[-1]
        logits: list[float] = (weight @ hidden + bias).tolist()
        if len(logits) == 1:
            return logits[0] if self.kind == "sequence" else (1 + math.tanh(logits[0] / 2)) / 2
        weights = [math.exp(logit - max(logits)) for logit in logits]
        return weights[self._label] / math.fsum(weights)


def _kind_of(architecture: str, folder: Path) -> Kind:
    for ending, kind in _ENDINGS.items():
        if architecture.endswith(ending):
            return kind
    raise ModelError(
        f"{folder / 'config.json'}: {architecture or 'the model'} is not a reward model. Its class "
        f"must end in {' or '.join(_ENDINGS)}, or be {' or '.join(_QWEN_CLASSES)}."
    )


def _count_labels(config: Mapping[str, Any]) -> int:
    """Returns the number of labels, which transformers leaves out of the file if it is 2."""
    names = config.get("id2label")
    count = len(names) if isinstance(names, dict) else config.get("num_labels", 2)
    return _checks.integer("num_labels", count, range(1, 2**16))


def _read_layer(folder: Path, name: str, outputs: int, inputs: int) -> tuple[Floats, Floats]:
    # numpy is imported only when it is needed, because importing it starts threads.
    import numpy

    def read(part: str, shape: list[int]) -> Floats | None:
        data = _core.read_floats(os.fsencode(folder), f"{name}.{part}", shape)
        if data is None:
            return None
        values = numpy.frombuffer(data, numpy.float32).reshape(shape)
        if not numpy.isfinite(values).all():
            raise ModelError(f"{folder}: the tensor {name}.{part} has a value that is not finite")
        return values

    weight, bias = read("weight", [outputs, inputs]), read("bias", [outputs])
    if weight is None:
        raise ModelError(f"{folder} has no tensor {name}.weight, which is the reward model's head")
    return weight, numpy.zeros(outputs, numpy.float32) if bias is None else bias
