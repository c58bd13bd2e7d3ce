"""The options that limit how long a model thinks.

A "thought" is the text between the thinking markers, such as <think> and </think>. A "governor" is
a rule that ends a thought or prunes its run. To "land" is to close a thought for the model, by
feeding it a wrap-up sentence and the closing marker, so that an answer follows. These classes hold
only settings, and the governors themselves run in the C++ core.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from . import _checks, _core
from ._model import Model, Tokens

Action = Literal["land", "prune"]
_BOUNDS = (
    "entropy_below",
    "entropy_trend_below",
    "confidence_above",
    "confidence_below",
    "confidence_trend_below",
)


def prunes(action: object) -> bool:
    return _checks.choice("action", action, "land", "prune") == "prune"


def _tokens(name: str, value: object) -> str | tuple[int, ...]:
    if isinstance(value, str):
        return _checks.text(name, value)
    return tuple(_checks.token_ids(name, value, "text or token ids"))


def _settle(settings: object, **checks: Any) -> None:
    """Checks the named fields of a frozen dataclass, and stores each back as a plain type.

    A field that is None is left alone if its default is also None.
    """
    for name, check in checks.items():
        value = getattr(settings, name)
        if value is not None or getattr(type(settings), name, ...) is not None:
            object.__setattr__(settings, name, check(name, value))


@dataclass(frozen=True)
class Thinking:
    """Limits on how many tokens the model may think for in one turn.

    The tokens are counted over all the nodes of the turn, without the thinking markers. To "land" a
    thought is to close it for the model: the engine feeds `wrap_up` and the closing marker, and the
    model's answer follows.

    Args:
        budget: The thought is landed after exactly this many tokens. With None, there is no budget.
        minimum: Until the thought has this many tokens, a token that would end it is replaced by
            `wait`.
        answer_tokens: The thought is landed in time to leave this many of `max_tokens` for the
            answer. By default, a request whose budget does not fit reserves a quarter of its
            tokens, up to 1,024, and so does every path of a search. With 0, `max_tokens` simply
            cuts a thought off.
        open: `open` and `close` are the thinking markers. By default a run uses its parent's
            markers, which at a root are the model's. If `open` is "", every turn starts in
            thinking.
        lead_in: This text, such as "Final answer:", is fed after the closing marker when a thought
            is landed.
        wrap_up: This text is fed before the closing marker, because a model that is cut off without
            warning goes on thinking aloud in its answer. By default the engine feeds its own
            sentence, unless `open` or `close` is given. With "", or with a budget of 0, no wrap-up
            is fed.
    """

    budget: int | None = None
    _: KW_ONLY
    minimum: int = 0
    answer_tokens: int | None = None
    open: Tokens | None = None
    close: Tokens | None = None
    lead_in: Tokens = ""
    wait: Tokens = "Wait"
    wrap_up: Tokens | None = None

    def __post_init__(self) -> None:
        count = _checks.count
        _settle(self, budget=count, minimum=count, answer_tokens=count)
        _settle(self, open=_tokens, close=_tokens, lead_in=_tokens, wait=_tokens)
        _settle(self, wrap_up=_tokens)

    def _for_core(self, model: Model) -> _core.Thinking:
        ids = model.continuation_ids
        return _core.Thinking(
            self.budget,
            self.minimum,
            self.answer_tokens,
            _checks.optional(ids, "open", self.open),
            _checks.optional(ids, "close", self.close),
            ids("lead_in", self.lead_in),
            ids("wait", self.wait),
            _checks.optional(ids, "wrap_up", self.wrap_up),
        )


@dataclass(frozen=True, kw_only=True)
class LoopGovernor:
    """A rule that ends a thought which has started to repeat itself.

    The governor fires when, at a fraction `threshold` of the last `window` positions, the sequence
    of `ngram` tokens that ends there has occurred earlier in the thought. Data, such as a grid, is
    meant to repeat, so it counts only after it has repeated for eight windows.

    With the action "land", the governor closes the thought so that an answer follows, or stops the
    run if the model is not thinking. With "prune", it ends the run as pruned.
    """

    ngram: int = 16
    window: int = 1024
    threshold: float = 0.5
    action: Action = "land"

    def __post_init__(self) -> None:
        _settle(self, ngram=_checks.integer, window=_checks.integer, threshold=_checks.real)
        self.scan([])

    def scan(self, token_ids: Sequence[int]) -> int | None:
        """Returns the index of the token at which the governor would fire, or None if at none.

        The tokens are treated as one thought.
        """
        return self._for_core().scan(_checks.token_ids("token_ids", token_ids))

    def _for_core(self, model: Model | None = None) -> _core.LoopGovernor:
        return _core.LoopGovernor(self.ngram, self.window, self.threshold, prunes(self.action))


@dataclass(frozen=True, kw_only=True)
class ConfidenceGovernor:
    """A rule that ends a thought according to how confident the model is in its tokens.

    The governor fires at the end of a reasoning step, if every bound that is set holds for the mean
    over the last `window` tokens. `step` is the text that ends a reasoning step, and if it is "",
    every token ends one.

    Entropy is in nats, and confidence is minus the mean of the 20 largest log-probabilities. A
    trend is the mean over the last window minus the mean over the window before it. If no bound is
    set, the governor fires when the entropy is below 0.1 and falling.

    With the action "land", the governor closes the thought so that an answer follows. With "prune",
    it ends the run as pruned.
    """

    window: int = 256
    entropy_below: float | None = None
    entropy_trend_below: float | None = None
    confidence_above: float | None = None
    confidence_below: float | None = None
    confidence_trend_below: float | None = None
    step: str = "\n\n"
    action: Action = "land"

    def __post_init__(self) -> None:
        _settle(self, window=_checks.integer, step=_checks.text)
        _settle(self, **dict.fromkeys(_BOUNDS, _checks.real))
        prunes(self.action)

    def _for_core(self, model: Model) -> _core.ConfidenceGovernor:
        return _core.ConfidenceGovernor(self.window, self._bounds(), self.step, prunes(self.action))

    def _bounds(self) -> list[float | None]:
        bounds = [getattr(self, name) for name in _BOUNDS]
        if all(bound is None for bound in bounds):
            bounds[:2] = 0.1, 0.0
        return bounds


@dataclass(frozen=True, kw_only=True)
class AnswerProbe:
    """A rule that ends a thought once the model's answer has stopped changing.

    From time to time, a probe asks for the model's answer so far. The probe forks the path, closes
    the thought, feeds `cue`, and greedily decodes at most `max_tokens` tokens, up to the end of the
    line or an unmatched "}". The governor fires when `agree` probes in a row return the same
    answer, and the model gave it a probability of at least `certainty` each time.

    Probes are `every` tokens apart. By default that is 64 at first, and then grows with the
    thought: it is an eighth of the thought's length, rounded down to a multiple of 64.

    With the action "land", the governor closes the thought so that an answer follows. With "prune",
    it ends the run as pruned.
    """

    every: int | None = None
    agree: int = 2
    certainty: float = 0.95
    cue: Tokens = "\n\nThe final answer is \\boxed{"
    max_tokens: int = 20
    action: Action = "land"

    def __post_init__(self) -> None:
        integer = _checks.integer
        _settle(self, every=integer, agree=integer, max_tokens=integer, cue=_tokens)
        _settle(self, certainty=_checks.real)
        prunes(self.action)

    def _for_core(self, model: Model) -> _core.AnswerProbe:
        cue = model.continuation_ids("cue", self.cue)
        return _core.AnswerProbe(
            cue, self.every, self.agree, self.max_tokens, prunes(self.action), self.certainty
        )


@dataclass(frozen=True, kw_only=True)
class LoadPolicy:
    """A policy that shortens thinking while the engine is overloaded.

    The policy multiplies each thinking budget by the fraction of all runs that are running, as
    opposed to waiting or suspended, but shrinks no budget below `floor` tokens. If `runs` is set,
    at most that many runs count as running. With a policy, the output depends on the load. A result
    whose thinking the policy cut short has "load" as its `thinking_end`.
    """

    floor: int
    runs: int | None = None

    def __post_init__(self) -> None:
        _settle(self, floor=_checks.count, runs=_checks.integer)
