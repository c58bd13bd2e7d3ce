"""Lets strategies that draw whole samples share them, so that each is generated only once."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from records import Record

import reasoning_core as rc
from reasoning_core.search._grading import Groups

Draw = Callable[[int, Sequence[rc.Governor]], Record]


class SharedSamples:
    """Offers what `Vote` and `DeepConf` use of a `search.Search`, with records for nodes."""

    def __init__(self, draw: Draw) -> None:
        self._draw = draw
        self._groups = Groups()
        self.options: dict[str, Any] = {}
        self.scores: dict[Record, float] = {}
        self.tokens = 0

    def sample(
        self, count: int, first: int = 0, governors: Sequence[rc.Governor] = ()
    ) -> list[Record]:
        with ThreadPoolExecutor(count) as threads:
            drawn = list(threads.map(self._draw, range(first, first + count), [governors] * count))
        self.tokens += sum(len(one.token_ids) for one in drawn)
        return drawn

    def is_cut(self, sample: Record) -> bool:
        return sample.finish_reason != "eos"

    def group(self, samples: Sequence[Record]) -> list[list[Record]]:
        groups: dict[int, list[Record]] = {}
        for sample in samples:
            if sample.answer is not None and not self.is_cut(sample):
                groups.setdefault(self._groups.number_of(sample.answer), []).append(sample)
        return list(groups.values())

    def score(self, samples: Sequence[Record], scorer: Callable[[Record], float]) -> None:
        self.scores |= {sample: scorer(sample) for sample in samples}

    def best(self, samples: Sequence[Record], scorer: Callable[[Record], float]) -> Record:
        return max(samples, key=lambda one: (not self.is_cut(one), scorer(one)))
