"""Compares lists of token ids."""

import itertools
from collections.abc import Sequence


def common_length(lists: Sequence[Sequence[int]], start: int = 0) -> int:
    """Returns how many ids the lists share at their start. They must agree before `start`."""
    columns = zip(*(ids[start:] for ids in lists), strict=False)
    return start + sum(1 for _ in itertools.takewhile(lambda ids: len(set(ids)) == 1, columns))
