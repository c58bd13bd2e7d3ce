"""Works out where a governor would have ended a recorded thought.

A governor's decision depends only on the path so far, so a governed thought is the start of the
plain one. `evaluate.py` checks these twins of the core's rules against a real run.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from statistics import fmean

from records import Probe, Record

import reasoning_core as rc

FIRST_GAP = 64


@dataclasses.dataclass(frozen=True)
class Stop:
    at: int | None  # The thought is landed after this many tokens, or with None it is left alone.
    probes: Sequence[Probe] = ()

    @property
    def probe_tokens(self) -> int:
        """Counts the tokens that were fed to the probes too, since they take as long as others."""
        return sum(probe.fed + len(probe.logprobs) for probe in self.probes)


def earliest(*stops: Stop) -> Stop:
    at = min((stop.at for stop in stops if stop.at is not None), default=None)
    probes = [probe for stop in stops for probe in stop.probes]
    return Stop(at, [probe for probe in probes if at is None or probe.at <= at])


def budget(record: Record, tokens: int) -> Stop:
    at = record.thought_start + tokens
    return Stop(at if at < record.thought_end else None)


def loop(record: Record, governor: rc.LoopGovernor) -> Stop:
    index = governor.scan(record.token_ids[record.thought_start : record.thought_end])
    return Stop(None) if index is None else budget(record, index + 1)


def confidence(record: Record, governor: rc.ConfidenceGovernor) -> Stop:
    """Replays only the two bounds on entropy."""
    below, trend_below, *_ = governor._bounds()
    window = governor.window
    for at in record.step_ends:
        if at - record.thought_start < (window if trend_below is None else 2 * window):
            continue
        mean = fmean(record.entropies[at - window : at])
        if below is not None and mean >= below:
            continue
        before = record.entropies[at - 2 * window : at - window]
        if trend_below is None or mean - fmean(before) < trend_below:
            return Stop(at)
    return Stop(None)


def answer_probe(record: Record, governor: rc.AnswerProbe, ask: Callable[[int], Probe]) -> Stop:
    probes: list[Probe] = []
    thought = 0
    while True:
        thought += governor.every or FIRST_GAP * max(1, thought // 8 // FIRST_GAP)
        if (at := budget(record, thought).at) is None:
            return Stop(None, probes)
        probes.append(ask(at))
        answers = [_sure_answer(probe, governor.certainty) for probe in probes[-governor.agree :]]
        if answers[0] and answers == [answers[0]] * governor.agree:
            return Stop(at, probes)


def certainty_of(probe: Probe) -> float:
    """Leaves out the last token, which only ends the answer, unless there is no other."""
    return math.exp(sum(probe.logprobs[:-1] or probe.logprobs))


def _sure_answer(probe: Probe, certainty: float) -> str:
    return (
        "".join(probe.answer.split()).removesuffix(".") if certainty_of(probe) >= certainty else ""
    )


def value_head(record: Record, values: Sequence[float], threshold: float) -> Stop:
    high = (at for at, value in zip(record.step_ends, values, strict=True) if value >= threshold)
    return Stop(next(high, None))
