"""Takes a trainer's tensors through DLPack, which needs no import of the library that made them."""

from collections.abc import Iterable, Mapping
from typing import Any

from . import _checks
from ._errors import ArgumentError

Tensors = Iterable[tuple[str, Any]] | Mapping[str, Any]
_EXPECTED = "a folder, or (name, tensor) pairs such as model.named_parameters()"


def capsules_of(source: object) -> list[tuple[str, object]]:
    """Returns each name with a capsule that keeps its tensor's memory alive. Nothing is copied."""
    pairs = source.items() if isinstance(source, Mapping) else source
    capsules = []
    for pair in _checks.items("the source", pairs, _EXPECTED):
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            _checks.wrong_type("the source", _EXPECTED, source)
        name = _checks.text("each tensor's name", pair[0])
        capsules.append((name, _capsule_of(name, pair[1])))
    return capsules


def _capsule_of(name: str, tensor: Any) -> object:
    if not hasattr(tensor, "__dlpack__"):
        _checks.wrong_type(f"the tensor {name}", "one that supports DLPack", tensor)
    # PyTorch exports no tensor that needs gradients.
    plain = tensor.detach() if hasattr(tensor, "detach") else tensor
    try:
        try:
            return plain.__dlpack__(max_version=(1, 0))
        except TypeError:  # The protocol asks for this, for libraries from before its version 1.
            return plain.__dlpack__()
    except (BufferError, RuntimeError, ValueError) as error:
        raise ArgumentError(f"the tensor {name} cannot be shared: {error}") from error
