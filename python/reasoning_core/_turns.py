"""What a chat template needs to know of a turn that is already in a tree."""

from collections.abc import Sequence
from typing import NamedTuple

from ._results import ToolCall


class EarlierTurn(NamedTuple):
    """The model's last turn on a path, which appended messages continue."""

    calls: Sequence[ToolCall]
    path_text: str
    """The text of the whole path. It is needed only if the turn has calls."""
