"""What limits a branch's thinking. These are settings only: the governors run in the core."""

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
    """Checks fields of a frozen dataclass, and leaves them in plain types. None stays."""
    for name, check in checks.items():
        value = getattr(settings, name)
        if value is not None or getattr(type(settings), name, ...) is not None:
            object.__setattr__(settings, name, check(name, value))


@dataclass(frozen=True)
class Thinking:
    """Limits on the thinking tokens of a turn, counted along the path and without markers.

    Args:
        budget: After exactly this many, the thought lands: the wrap-up and the closing marker are
            fed, and the answer follows.
        minimum: Before this many, a token that would end the thinking is replaced by `wait`.
        answer_tokens: Thinking lands in time to leave this many of `max_tokens`. By default, a
            request whose budget does not fit keeps a quarter of its tokens, up to 1,024, and so
            does every path of a search. With 0, `max_tokens` simply cuts a thought off.
        open: With `close`, the markers. By default they are the parent's, and at a root the
            model's. With "", every turn starts in thinking.
        lead_in: Fed after the marker when thinking is cut short, such as "Final answer:".
        wrap_up: Fed before the marker, since a model that is cut off without warning goes on
            thinking aloud. By default it is a sentence of ours, unless `open` or `close` is given.
            With "", or a budget of 0, none is fed.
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
    """Fires when a thought has stopped saying anything new. Outside thinking it stops the run.

    That is when `threshold` of the last `window` positions end a sequence of `ngram` tokens that
    the thought has had before. Data, such as a grid, has to repeat itself for eight windows first.
    """

    ngram: int = 16
    window: int = 1024
    threshold: float = 0.5
    action: Action = "land"

    def __post_init__(self) -> None:
        _settle(self, ngram=_checks.integer, window=_checks.integer, threshold=_checks.real)
        self.scan([])

    def scan(self, token_ids: Sequence[int]) -> int | None:
        """The index of the token at which it would fire, were these one thought."""
        return self._for_core().scan(_checks.token_ids("token_ids", token_ids))

    def _for_core(self, model: Model | None = None) -> _core.LoopGovernor:
        return _core.LoopGovernor(self.ngram, self.window, self.threshold, prunes(self.action))


@dataclass(frozen=True, kw_only=True)
class ConfidenceGovernor:
    """Fires at the end of a step if every bound holds for the means over the last `window` tokens.

    Entropy is in nats, and confidence is minus the mean of the 20 largest log-probabilities. A
    trend is the mean less that of the window before. With no bound, it fires on an entropy that is
    below 0.1 and falling. `step` is the text that ends a step; with "", every token does.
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
        bounds = [getattr(self, name) for name in _BOUNDS]
        if all(bound is None for bound in bounds):
            bounds[:2] = 0.1, 0.0
        return _core.ConfidenceGovernor(self.window, bounds, self.step, prunes(self.action))


@dataclass(frozen=True, kw_only=True)
class AnswerProbe:
    """Asks for the answer so far after `every` thinking tokens, and fires when it has settled.

    A fork closes the thought, adds `cue`, and decodes up to `max_tokens` greedily, to the end of
    the line or an unmatched "}". It has settled when `agree` answers in a row are equal.
    """

    every: int = 256
    agree: int = 3
    cue: Tokens = "\n\nThe final answer is \\boxed{"
    max_tokens: int = 20
    action: Action = "land"

    def __post_init__(self) -> None:
        integer = _checks.integer
        _settle(self, every=integer, agree=integer, max_tokens=integer, cue=_tokens)
        prunes(self.action)

    def _for_core(self, model: Model) -> _core.AnswerProbe:
        cue = model.continuation_ids("cue", self.cue)
        return _core.AnswerProbe(cue, self.every, self.agree, self.max_tokens, prunes(self.action))


@dataclass(frozen=True, kw_only=True)
class LoadPolicy:
    """Multiplies thinking budgets by the share of all runs that are running, down to `floor`.

    At most `runs` count as running. Output then depends on the load, and a result that was cut
    short has the `thinking_end` "load".
    """

    floor: int
    runs: int | None = None

    def __post_init__(self) -> None:
        _settle(self, floor=_checks.count, runs=_checks.integer)
