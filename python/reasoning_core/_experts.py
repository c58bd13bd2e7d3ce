"""Joins the experts that the positions of a path chose, for trainers of a mixture."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from . import _core, _waiting

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

# This is a node, and the experts that it recorded while it was sampled, if it did.
Recorded = tuple[_core.Node, "NDArray[Any] | None"]


class RoutedExperts:
    """Finds the experts of one tree's nodes, and computes those that a node did not record."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._kept: dict[int, NDArray[Any]] = {}

    def keep(self, nodes: Sequence[Recorded]) -> None:
        """Computes these nodes' experts now, since a closed tree can compute nothing."""
        self._kept.update(zip((node.id() for node, _ in nodes), self._flat(nodes), strict=True))

    def on_path(self, path: Sequence[Recorded], positions: int) -> NDArray[numpy.int16]:
        """Returns the shape [position, layer, choice]."""
        import numpy

        layers = self._engine.info()["layers"]
        joined = numpy.concatenate(self._flat(path)).astype(numpy.int16)
        return joined.reshape(positions, layers, joined.size // max(1, positions * layers))

    def _flat(self, nodes: Sequence[Recorded]) -> list[NDArray[Any]]:
        known = [self._kept.get(node.id(), own) for node, own in nodes]
        queries = {at: nodes[at][0].routed_experts() for at, one in enumerate(known) if one is None}
        _waiting.wait(list(queries.values()))
        return [
            _waiting.floats(queries[at]) if one is None else one.ravel()
            for at, one in enumerate(known)
        ]
