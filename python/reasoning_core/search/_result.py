"""The result of a search."""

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
    """This is true if a budget, the room for the answer or a governor closed the path's thought."""
    is_cut: bool
    """This is true if the path was cut off before the model had finished, as by `max_tokens`."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    """The best path of a search, with the whole tree and what it cost."""

    answer: str | None
    """The final answer in `text`, if it has one."""
    text: str = dataclasses.field(repr=False)
    """What the best path says after its thinking."""
    path: list[Node] = dataclasses.field(repr=False)
    """The best path, from the root down."""
    tree: Tree = dataclasses.field(repr=False)
    """The search's tree, which is closed but can still be read and saved."""
    scores: Mapping[Node, float] = dataclasses.field(repr=False)
    votes: Mapping[str, int] = dataclasses.field(repr=False)
    """The number of paths with each answer, commonest first, if the strategy counted answers."""
    endings: list[Ending] = dataclasses.field(repr=False)
    """How each path ended, for the paths that reached their end."""
    paths_landed: int
    """The number of endings whose thought was landed."""
    paths_cut: int
    """The number of endings that were cut off."""
    seed: int
    tokens_generated: int
    """The number of tokens generated in all branches and probes."""
    tokens_shared: int
    """The number of extra tokens that the paths would hold if each were stored separately."""
    tokens_pruned: int
    """The number of tokens generated in branches that were pruned."""

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Writes a page that draws the tree, with the search's answer, scores and best path."""
        _view.save(_checks.path("path", path), self._as_drawn())

    def _repr_html_(self) -> str:
        return _view.frame(self._as_drawn())

    def _as_drawn(self) -> dict[str, object]:
        outcome = {"status": "done", **_describe.outcome(self.answer, self.votes, self.endings)}
        return self.tree.describe(self.scores, self.path[-1]) | {"search": outcome}
