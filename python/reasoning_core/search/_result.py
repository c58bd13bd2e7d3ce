"""What a search gives."""

import dataclasses
import os
from collections.abc import Mapping

from reasoning_core import Node, Tree

from .. import _checks, _describe, _view


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ending:
    """How one path of a search ended."""

    node: Node
    answer: str | None
    is_landed: bool
    """Its thought was closed for it, by a budget, the room for its answer or a governor."""
    is_cut: bool
    """It was cut off before the model had finished, as by `max_tokens`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    answer: str | None
    """The final answer in `text`, if it has one."""
    text: str = dataclasses.field(repr=False)
    """What the best path says after its thinking."""
    path: list[Node] = dataclasses.field(repr=False)
    """The best path, from the root down."""
    tree: Tree = dataclasses.field(repr=False)
    """It is closed, and can be read and saved."""
    scores: Mapping[Node, float] = dataclasses.field(repr=False)
    votes: Mapping[str, int] = dataclasses.field(repr=False)
    """If the strategy counted answers, how many paths had each, the commonest first."""
    endings: list[Ending] = dataclasses.field(repr=False)
    """One for each path that went on to its end."""
    paths_landed: int
    """Of the endings, those whose thought was closed for them."""
    paths_cut: int
    """Of the endings, those that were cut off."""
    seed: int
    tokens_generated: int
    """In all branches and probes."""
    tokens_shared: int
    """What the paths would have held twice or more, had they been stored apart."""
    tokens_pruned: int
    """Those generated in branches that were pruned."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """The tree's page, with the search's answer, its scores and its best path."""
        _view.save(_checks.path("path", path), self._as_drawn())

    def _repr_html_(self) -> str:
        return _view.frame(self._as_drawn())

    def _as_drawn(self) -> dict[str, object]:
        outcome = {"status": "done", **_describe.outcome(self.answer, self.votes, self.endings)}
        return self.tree.describe(self.scores, self.path[-1]) | {"search": outcome}
